"""The request that every front builds for each prompt, and the limits that it must keep."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar

from kvrelay.media.source import Source
from kvrelay.sampling.params import Grammar
from kvrelay.text.chat import Chat
from kvrelay_router.cluster import Limits
from kvrelay_router.constraints import Constraint
from kvrelay_router.field_checks import check_range, check_size, invalid
from kvrelay_router.float_rows import InputEmbeds
from kvrelay_router.options import (
    HiddenStates,
    Length,
    LogprobOptions,
    Sampling,
    Stops,
    TextOptions,
)

MAX_BODY_BYTES = 8 * 2**20
TOO_MUCH_TEXT = f"Without its images and videos, the request is over {MAX_BODY_BYTES} bytes."
MAX_MESSAGES = 10_000
MAX_EARLIER_CALLS = 10_000
MAX_SOURCES = 2048  # in one list; --max-media-items is the usual limit
MAX_N = 128
MAX_BATCH_PROMPTS = 1024
MAX_BATCH_ANSWERS = 4096
MAX_TOP_LOGPROBS = 64
MAX_LOGPROB_TOKEN_IDS = 1024
MAX_ID_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1024
PRIORITIES = (-(2**31), 2**31 - 1)

Prompt = str | Sequence[int] | Chat | InputEmbeds


@dataclass(frozen=True, slots=True)
class FieldNames:
    """What the caller's API calls the fields that APIs disagree on, for error messages."""

    prompt: str
    max_new_tokens: str = "max_new_tokens"
    min_new_tokens: str = "min_new_tokens"
    logprobs: str = "logprobs"
    top_logprobs: str = "top_logprobs"
    logprob_token_ids: str = "token_ids_logprob"
    prompt_start: str = "logprob_start_len"
    processor: str = "custom_logit_processor"
    id: str = "rid"
    adapter: str = "lora_path"
    hidden_states: str = "return_hidden_states"


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptRequest:
    """One prompt of a call. Checks, when built, what does not depend on the model."""

    may_be_empty: ClassVar[bool] = False

    names: FieldNames
    prompt: Prompt
    id: str
    model: str | None = None
    cache_salt: str | None = None
    adapter: str | None = None
    priority: int = 0
    batch_id: str | None = None  # what `id` was made from; aborting it aborts the whole batch
    media: Sequence[Source] = ()  # besides those in a chat's messages
    media_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = self.names
        content = self.prompt.messages if isinstance(self.prompt, Chat) else self.prompt
        if not (content or self.media or self.may_be_empty):
            raise invalid(names.prompt, "must not be empty")
        check_range("priority", self.priority, *PRIORITIES)
        check_size("cache_salt", self.cache_salt or "", MAX_SALT_CHARACTERS, "characters")
        check_size(names.id, self.id, MAX_ID_CHARACTERS, "characters")
        if not self.id.isprintable():  # it goes into log lines
            raise invalid(names.id, "must hold only printable characters")
        if self.media or self.media_options:
            self._check_media()

    @property
    def sources(self) -> Sequence[Source]:
        """Those of a kind are in the order of their placeholders."""
        if self.media or not isinstance(self.prompt, Chat):
            return self.media
        return [source for message in self.prompt.messages for source in message.media]

    def _check_media(self) -> None:
        name, prompt = self.media[0].field if self.media else "media_options", self.prompt
        if isinstance(prompt, InputEmbeds):
            raise invalid(name, "cannot go with input_embeds")
        if self.media and isinstance(prompt, Chat) and any(each.media for each in prompt.messages):
            raise invalid(name, "cannot go with messages that hold images or videos of their own")
        if not isinstance(prompt, str) and any(each.at is not None for each in self.media):
            raise invalid(name, "may have a text_offset only in a message or a prompt of text")
        for kind in {each.kind for each in self.media}:
            _check_order([each for each in self.media if each.kind == kind])


def _check_order(sources: Sequence[Source]) -> None:
    """Otherwise one would take another's placeholder."""
    for before, source in pairwise(sources):
        if (before.at is None) != (source.at is None):
            raise invalid(source.field, f"and {before.field} must both have a text_offset, or none")
        if (source.at or 0) < (before.at or 0):
            raise invalid(source.field, f"must not have a lower text_offset than {before.field}")


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenizeRequest(PromptRequest):
    may_be_empty: ClassVar[bool] = True

    id: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest(PromptRequest):
    """One prompt and its `n` answers."""

    n: int = 1
    length: Length
    sampling: Sampling
    stops: Stops
    text: TextOptions
    constraint: Constraint | None = None
    logprobs: LogprobOptions | None = None
    hidden_states: HiddenStates | None = None

    def __post_init__(self) -> None:
        PromptRequest.__post_init__(self)  # a bare super() fails in a dataclass with slots
        names = self.names
        check_range("n", self.n, 1, MAX_N)
        if (self.length.most or 0) < 0:
            raise invalid(names.max_new_tokens, "must be at least 0")
        if self.length.least < 0:
            raise invalid(names.min_new_tokens, "must be at least 0")
        if self.logprobs:
            check_range(names.top_logprobs, self.logprobs.top, 0, MAX_TOP_LOGPROBS)
            token_ids = self.logprobs.token_ids
            check_size(names.logprob_token_ids, token_ids, MAX_LOGPROB_TOKEN_IDS, "ids")
        if isinstance(self.prompt, InputEmbeds):
            reason = "needs the prompt's tokens, so it cannot go with input_embeds"
            if self.logprobs and self.logprobs.prompt_start:
                raise invalid(names.prompt_start, reason)
            if self.sampling.repetition_penalty not in (None, 1):
                raise invalid("repetition_penalty", reason)

    @property
    def grammar(self) -> Grammar | None:
        return self.constraint.grammar if self.constraint else None

    @property
    def field_that_needs_text(self) -> str | None:
        if self.constraint:
            return self.constraint.field
        return "stop" if self.stops.strings else None


def check_earlier_calls(field: str, calls_per_message: Iterable[int]) -> None:
    if (calls := sum(calls_per_message)) > MAX_EARLIER_CALLS:
        raise invalid(field, f"may hold at most {MAX_EARLIER_CALLS} tool calls, not {calls}")


def count_answers(requests: Sequence[GenerationRequest]) -> int:
    answers = sum(request.n for request in requests)
    if answers > MAX_BATCH_ANSWERS:
        raise invalid(
            "n", f"times the number of prompts may be at most {MAX_BATCH_ANSWERS}, not {answers}"
        )
    return answers


def new_request_id(prefix: str = "") -> str:
    return prefix + uuid.uuid4().hex


def longest_sequence(limits: Limits) -> int:
    return min(limits.context_length, limits.pool_tokens)


def describe_length_limit(limits: Limits, lead: int = 0) -> str:
    if lead:
        return f"{describe_length_limit(limits)}, of which its images take {lead}"
    if limits.context_length <= limits.pool_tokens:
        return f"the context length of {limits.context_length} tokens"
    return f"the KV pool of {limits.pool_tokens} tokens (--max-total-tokens)"
