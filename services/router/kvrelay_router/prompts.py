"""Tokenizes prompts without holding up the event loop."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

from kvrelay.errors import InvalidRequest, Overloaded
from kvrelay.media.source import Source, interleaved
from kvrelay.text.chat import Chat
from kvrelay.text.tokenizer import Tokenizer
from kvrelay_router.cluster import Limits
from kvrelay_router.request import describe_length_limit, longest_sequence

# Real text has 3 to 5. Beyond this a prompt cannot fit, and is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_WAITING_PROMPTS = 1024

# About a millisecond of work: less than it would wait behind a long prompt in a thread.
_INLINE_CHARACTERS = 2000
_TEMPLATE_CHARACTERS_PER_MESSAGE = 32
_THREADS = 2


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tokenize")
        self._waiting = 0
        self._placeholder_ids = {
            kind: (text, {id for token, id in tokenizer.added_ids.items() if token in text})
            for kind, text in tokenizer.placeholders.items()
        }

    async def encode(
        self, prompt: str | Chat, field: str, limits: Limits, add_special_tokens: bool = True
    ) -> list[int]:
        """`field` is the caller's name for the prompt. A chat's template adds its own tokens."""
        if _is_short(prompt):
            return self._encode(prompt, field, limits, add_special_tokens)
        if self._waiting >= MAX_WAITING_PROMPTS:
            raise Overloaded("Too many long prompts are waiting to be tokenized. Try again later.")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, self._encode, prompt, field, limits, add_special_tokens
            )
        finally:
            self._waiting -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _encode(self, prompt: str | Chat, field: str, limits: Limits, adds: bool) -> list[int]:
        text = self._tokenizer.render(prompt) if isinstance(prompt, Chat) else prompt
        if len(text) > longest_sequence(limits) * MAX_CHARACTERS_PER_TOKEN:
            raise InvalidRequest(
                f"{field} has {len(text)} characters, too many for "
                f"{describe_length_limit(limits)}.",
                field,
            )
        adds = adds and (isinstance(prompt, str) or self._tokenizer.needs_special_tokens(text))
        return self._tokenizer.encode(text, add_special_tokens=adds)

    def with_placeholders(self, text: str, sources: Sequence[Source]) -> str:
        """For the sources that say where they lie. The text holds those of the others."""
        placed = sorted((each for each in sources if each.at is not None), key=attrgetter("at"))
        return "".join(
            piece if isinstance(piece, str) else self._tokenizer.placeholders[piece.kind]
            for piece in interleaved(text, placed)
        )

    def refuse_placeholders(self, token_ids: Sequence[int], field: str) -> None:
        """In a prompt that has no media."""
        for kind, (placeholder, ids) in self._placeholder_ids.items():
            if ids and ids.issubset(token_ids):
                raise InvalidRequest(
                    f"{field} holds the placeholder {placeholder}, and the request has no {kind}.",
                    field,
                )


def _is_short(prompt: str | Chat) -> bool:
    if isinstance(prompt, str):
        return len(prompt) <= _INLINE_CHARACTERS
    messages = prompt.messages
    # These can add any amount of text.
    if prompt.template_kwargs or prompt.tool_use.shown or any(each.tool_calls for each in messages):
        return False
    characters = sum(
        len(text or "")
        for each in messages
        for text in (each.content, each.name, each.reasoning, each.tool_call_id)
    )
    return characters + len(messages) * _TEMPLATE_CHARACTERS_PER_MESSAGE <= _INLINE_CHARACTERS
