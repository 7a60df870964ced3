"""Builds an answer's text from the cluster's tokens, and decides where it ends."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple, TypeVar

from kvrelay.sampling.params import FinishReason, SampledToken
from kvrelay.text.detokenizer import Detokenizer
from kvrelay.text.reply.parser import ReplyParser
from kvrelay.text.reply.parts import CallPart, ReplyParts, join_calls, join_parts
from kvrelay.text.reply.plan import ReplyPlan
from kvrelay.text.stops import StopStrings
from kvrelay.text.vocabulary import Vocabulary
from kvrelay_router.cluster import Route, TokenUpdate
from kvrelay_router.echo import Echo
from kvrelay_router.options import TextOptions
from kvrelay_router.request import GenerationRequest

# A few milliseconds of wording.
_INLINE_ENTRIES = 2000
ENTRIES_PER_VECTOR = 100

Wording = TypeVar("Wording")


class Finish(NamedTuple):
    reason: FinishReason | Literal["tool_calls", "abort"]
    matched: str | int | None = None  # the stop string or stop token


class PromptReport(NamedTuple):
    """What a reply may say about the prompt."""

    token_ids: list[int]
    scored_from: int
    scores: list[SampledToken]  # of `token_ids[scored_from:]`
    echo: Echo | None
    # Those asked for. The last token's is here only if the answer's length is 0.
    hidden_states: Sequence[bytes] = ()

    @property
    def normalized_logprob(self) -> float | None:
        return fmean(token.logprob for token in self.scores) if self.scores else None


class Delta(NamedTuple):
    """What is new in an answer, and its totals so far."""

    request: GenerationRequest
    answer_index: int  # among the answers of the call: prompt by prompt, then choice by choice
    choice: int  # among the answers to its prompt
    prompt: PromptReport | None  # in an answer's first delta only
    text: str  # of a chat reply, only the content
    reasoning: str
    calls: tuple[CallPart, ...]
    tokens: list[SampledToken]
    text_offsets: list[int]  # for each token, the characters before it, with those of an echo
    finish: Finish | None
    prompt_tokens: int
    completion_tokens: int
    route: Route
    hidden_states: Sequence[bytes] = ()  # one for each token or, if "last", one with the finish

    @property
    def is_plain(self) -> bool:
        """Whether it only adds text to the middle of an answer, as nearly all do."""
        return not (
            self.finish
            or self.prompt
            or self.reasoning
            or self.calls
            or self.hidden_states
            or self.request.logprobs
        )


class Answer:
    """Goes token by token, so the result does not depend on how tokens were grouped."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        request: GenerationRequest,
        prompt: PromptReport,
        reply: ReplyPlan | None,
        answer_index: int,
        choice: int,
    ) -> None:
        self._request = request
        self._answer_index = answer_index
        self._choice = choice
        self._unreported_prompt: PromptReport | None = prompt
        self._detokenizer = detokenizer_for(
            request.text, vocabulary, prompt.token_ids, reply.marker_ids if reply else ()
        )
        self._parser = ReplyParser(reply.shape) if reply and reply.shape.markers else None
        self._stops = StopStrings(request.stops.strings, keep_match=request.text.keep_stop)
        self._prompt_tokens = len(prompt.token_ids)
        self._completion_tokens = 0
        self._characters = len(prompt.echo.text) if prompt.echo else 0
        self._last_state = prompt.hidden_states[-1:]
        self._is_only_text = not (self._parser or request.stops.strings or request.hidden_states)

    def extend(self, update: TokenUpdate) -> Delta:
        if self._is_only_text and not (update.finish or self._unreported_prompt):
            return self._extend_text(update)
        parser, stops = self._parser, self._stops
        pieces: list[str] = []  # without a parser
        parts: list[ReplyParts] = []  # with one
        ending = ""
        offsets: list[int] = []
        finish = Finish(update.finish) if update.finish else None
        unstoppable = self._request.length.least - self._completion_tokens
        for count, token in enumerate(update.tokens, 1):
            offsets.append(self._characters)
            if update.finish == "stop" and count == len(update.tokens):
                finish = Finish("stop", token.id)
                if self._request.text.keep_stop:
                    ending = self._detokenizer.add(token.id)
                break
            piece = self._detokenizer.add(token.id)
            self._characters += len(piece)
            piece = stops.feed(piece, may_stop=count > unstoppable)
            if parser:
                parts.append(parser.feed(piece))
            else:
                pieces.append(piece)
            if stops.matched is not None or (parser and parser.is_complete):
                finish = Finish("stop", stops.matched)
                break
        if finish and parser:
            parts.append(parser.feed(stops.release() + ending, is_last=True))
            if finish.reason == "stop" and parser.made_whole_calls:
                finish = finish._replace(reason="tool_calls")
        elif finish:
            pieces.append(stops.release() + ending)
        self._completion_tokens += len(offsets)
        prompt, self._unreported_prompt = self._unreported_prompt, None
        tokens = update.tokens[: len(offsets)]
        states: Sequence[bytes] = ()
        if self._request.hidden_states:
            states = [token.hidden_state for token in tokens]
            tokens = [token._replace(hidden_state=b"") for token in tokens]
        if self._request.hidden_states == "last":
            self._last_state = states[-1:] or self._last_state
            states = self._last_state if finish else ()
        return Delta(
            self._request,
            self._answer_index,
            self._choice,
            prompt,
            *(join_parts(parts) if parser else ReplyParts("".join(pieces))),
            tokens,
            offsets,
            finish,
            self._prompt_tokens,
            self._completion_tokens,
            update.route,
            states,
        )

    def _extend_text(self, update: TokenUpdate) -> Delta:
        """The usual case, in which nothing can end the answer or hold its text back."""
        text, offsets = "", []
        for token in update.tokens:
            offsets.append(self._characters + len(text))
            text += self._detokenizer.add(token.id)
        self._characters += len(text)
        self._completion_tokens += len(offsets)
        return Delta(
            self._request,
            self._answer_index,
            self._choice,
            None,
            text,
            "",
            (),
            update.tokens,
            offsets,
            None,
            self._prompt_tokens,
            self._completion_tokens,
            update.route,
        )


def detokenizer_for(
    options: TextOptions,
    vocabulary: Vocabulary,
    before: Sequence[int],
    marker_ids: Collection[int] = (),
) -> Detokenizer:
    return Detokenizer(
        vocabulary,
        before,
        keep_special_tokens=options.keep_special_tokens,
        spaces_between_special_tokens=options.spaces_between_special_tokens,
        marker_ids=marker_ids,
    )


def whole_answers(deltas: Iterable[Delta]) -> list[Delta]:
    """Each answer as one delta, in the order of their indices."""
    by_index: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.answer_index, []).append(delta)
    return [
        parts[-1]._replace(
            prompt=parts[0].prompt,
            text="".join(part.text for part in parts),
            reasoning="".join(part.reasoning for part in parts),
            calls=join_calls(call for part in parts for call in part.calls),
            tokens=[token for part in parts for token in part.tokens],
            text_offsets=[offset for part in parts for offset in part.text_offsets],
            hidden_states=[state for part in parts for state in part.hidden_states],
        )
        for _, parts in sorted(by_index.items())
    ]


def count_entries(delta: Delta) -> int:
    """How much a reply has to say about a delta."""
    positions = len(delta.tokens) + (len(delta.prompt.scores) + 1 if delta.prompt else 0)
    logprobs = delta.request.logprobs
    states = len(delta.hidden_states) + (len(delta.prompt.hidden_states) if delta.prompt else 0)
    entries = positions * logprobs.entries_per_position if logprobs else positions
    return entries + states * ENTRIES_PER_VECTOR


async def word_without_stalling(entries: int, word: Callable[[], Wording]) -> Wording:
    """A large reply is worded in a thread, where other streams can take turns with it."""
    return word() if entries <= _INLINE_ENTRIES else await asyncio.to_thread(word)
