"""The one request type, which every entrypoint builds for each prompt, and its limits."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

from kvrelay.core.sampling_params import SAMPLING_OPTIONS, Grammar, ProcessorCall
from kvrelay_router.core.chat import Chat
from kvrelay_router.core.constraints import Constraint
from kvrelay_router.core.field_checks import check_range, check_size, invalid
from kvrelay_router.core.media import MediaSource
from kvrelay_router.core.request_state import RequestKind
from kvrelay_router.core.rerank import RerankQuery
from kvrelay_router.core.truncation import ALL_THAT_FIT, Truncation
from kvrelay_router.core.vectors import PromptEmbeds

MAX_BODY_BYTES = 8 * 2**20
MAX_UPLOAD_SECONDS = 120.0
TOO_MUCH_TEXT = f"Without its images and videos, the request is over {MAX_BODY_BYTES} bytes."
MAX_MESSAGES = 10_000
MAX_EARLIER_CALLS = 10_000
MAX_SOURCES = 2048  # in one list; --max-media-items is the usual limit
MAX_N = 128
MAX_BATCH_PROMPTS = 1024
MAX_BATCH_ANSWERS = 4096
MAX_TOP_LOGPROBS = 64
MAX_LOGPROB_TOKEN_IDS = 1024
MAX_BIAS = 100
MAX_BIASED_TOKENS = 4096
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_STOP_PATTERNS = 32
MAX_PATTERN_CHARACTERS = 256
MAX_ALLOWED_TOKENS = 16_384
MAX_BAD_WORDS = 512
MAX_WORD_CHARACTERS = 256
MAX_ID_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1024
PRIORITIES = (-(2**31), 2**31 - 1)
# Keeps only the likeliest token, as any smaller top_p does, and is not 0 in float32.
_SMALLEST_TOP_P = 1e-9

Prompt = str | Sequence[int] | Chat | PromptEmbeds

# Who made the call that the current task serves. The tenant stands for the caller's API key without
# revealing it, and is empty where no key is needed.
current_tenant: ContextVar[str] = ContextVar("tenant", default="")
has_admin_key: ContextVar[bool] = ContextVar("has_admin_key", default=False)

# The state behind an answer's last token, behind each of its tokens, or the prompt's as well.
HiddenStates = Literal["last", "output", "all"]
# The fields of `SamplingParams` that a caller has set, by name. The rest take their defaults.
SamplingOverrides = Mapping[str, Any]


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
class LogprobOptions:
    top: int = 0
    token_ids: Sequence[int] = ()
    prompt_start: int | None = None  # the first prompt position to score; at least 1
    temperature_scaled: bool = False
    top_p_normalized: bool = False

    @property
    def entries_per_position(self) -> int:
        return 1 + self.top + len(self.token_ids)


@dataclass(frozen=True, slots=True, kw_only=True)
class InferenceRequest:
    """What a caller asked of one prompt. Checks, when built, what does not depend on the model."""

    kind: RequestKind
    names: FieldNames
    prompt: Prompt
    id: str = ""
    batch_id: str | None = None  # what `id` was made from; aborting it aborts the whole batch
    model: str | None = None
    adapter: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    media: Sequence[MediaSource] = ()  # besides those in a chat's messages
    media_options: Mapping[str, Any] = field(default_factory=dict)
    truncation: Truncation | None = None

    # GENERATE
    n: int = 1
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # the API's, cut to what fits; None is all that fits
    min_tokens: int = 0
    sampling: SamplingOverrides = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_regex: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    ignore_eos: bool = False
    keep_stop: bool = False
    keep_special_tokens: bool = False
    spaces_between_special_tokens: bool = False
    echo: bool = False
    return_token_ids: bool = False
    constraint: Constraint | None = None
    logprobs: LogprobOptions | None = None
    prompt_logprobs: int | None = None  # scores the whole prompt, with this many alternatives
    hidden_states: HiddenStates | None = None

    # POOL, and SCORE, which gives the `logprobs.token_ids` that follow the prompt
    query: RerankQuery | None = None  # the prompt is then a document's text
    classify: bool = False  # the score head's outputs, not an embedding
    dimensions: int | None = None

    # TOKENIZE
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        names = self.names
        content = self.prompt.messages if isinstance(self.prompt, Chat) else self.prompt
        if not (content or self.media or self.query or self.kind is RequestKind.TOKENIZE):
            raise invalid(names.prompt, "must not be empty")
        check_range("priority", self.priority, *PRIORITIES)
        check_size("cache_salt", self.cache_salt or "", MAX_SALT_CHARACTERS, "characters")
        check_size(names.id, self.id, MAX_ID_CHARACTERS, "characters")
        if not self.id.isprintable():  # it goes into log lines
            raise invalid(names.id, "must hold only printable characters")
        if self.media or self.media_options:
            self._check_media()
        if self.kind is RequestKind.GENERATE:
            self._check_generation()

    @property
    def sources(self) -> Sequence[MediaSource]:
        """Its images and videos. Those of a kind are in the order of their placeholders."""
        if self.media or not isinstance(self.prompt, Chat):
            return self.media
        return [source for message in self.prompt.messages for source in message.media]

    @property
    def has_media(self) -> bool:
        return bool(self.media_options or self.sources)

    @property
    def grammar(self) -> Grammar | None:
        return self.constraint.grammar if self.constraint else None

    @property
    def field_that_needs_text(self) -> str | None:
        if self.constraint:
            return self.constraint.field
        texts = {"stop": self.stop, "stop_regex": self.stop_regex, "bad_words": self.bad_words}
        return next((name for name, given in texts.items() if given), None)

    @property
    def logprobs_of_prompt(self) -> LogprobOptions | None:
        """What covers both `logprobs` and `prompt_logprobs`."""
        if self.prompt_logprobs is None:
            return self.logprobs
        options = self.logprobs or LogprobOptions()
        return replace(options, top=max(options.top, self.prompt_logprobs), prompt_start=1)

    def truncation_within(self, max_length: int) -> Truncation | None:
        """With the number of tokens to keep, where prompt and answer have `max_length`."""
        if not self.truncation:
            return None
        answer = {RequestKind.POOL: 0, RequestKind.SCORE: 1}.get(self.kind, self.max_tokens)
        if self.truncation.tokens != ALL_THAT_FIT:
            if self.truncation.tokens > (room := max_length - (answer or 0)):
                raise invalid(
                    "truncate_prompt_tokens",
                    f"must be at most {max(room, 0)}, to fit {max_length} tokens with the answer",
                )
            return self.truncation
        if answer is None:  # a default gives way to the prompt
            answer = max(min(self.default_max_tokens or 1, max_length // 2), self.min_tokens)
        return replace(self.truncation, tokens=max(max_length - answer, 1))

    def scored_from(self, prompt_tokens: int) -> int:
        """The caller wants the logprobs of the prompt's tokens from this position on."""
        options = self.logprobs_of_prompt
        return (options.prompt_start if options else None) or prompt_tokens

    def count_logprobs(self, prompt_positions: int, output_positions: int) -> int:
        """How many one answer lists, with their alternatives."""
        count = output_positions * self.logprobs.entries_per_position if self.logprobs else 0
        if prompt_positions and (of_prompt := self.logprobs_of_prompt):
            count += prompt_positions * of_prompt.entries_per_position
        return count

    def _check_media(self) -> None:
        name, prompt = self.media[0].field if self.media else "media_options", self.prompt
        if isinstance(prompt, PromptEmbeds):
            raise invalid(name, "cannot go with input_embeds")
        if self.media and isinstance(prompt, Chat) and any(each.media for each in prompt.messages):
            raise invalid(name, "cannot go with messages that hold images or videos of their own")
        if not isinstance(prompt, str) and any(each.at is not None for each in self.media):
            raise invalid(name, "may have a text_offset only in a message or a prompt of text")
        for kind in {each.kind for each in self.media}:
            _check_order([each for each in self.media if each.kind == kind])

    def _check_generation(self) -> None:
        names = self.names
        check_range("n", self.n, 1, MAX_N)
        if (self.max_tokens or 0) < 0:
            raise invalid(names.max_new_tokens, "must be at least 0")
        if self.min_tokens < 0:
            raise invalid(names.min_new_tokens, "must be at least 0")
        _check_strings("stop", self.stop, MAX_STOP_STRINGS, MAX_STOP_CHARACTERS)
        _check_strings("stop_regex", self.stop_regex, MAX_STOP_PATTERNS, MAX_PATTERN_CHARACTERS)
        _check_strings("bad_words", self.bad_words, MAX_BAD_WORDS, MAX_WORD_CHARACTERS)
        if self.allowed_token_ids is not None:
            if not self.allowed_token_ids:
                raise invalid("allowed_token_ids", "must not be empty")
            check_size("allowed_token_ids", self.allowed_token_ids, MAX_ALLOWED_TOKENS, "ids")
        check_size("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS, "ids")
        check_range("prompt_logprobs", self.prompt_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.logprobs:
            check_range(names.top_logprobs, self.logprobs.top, 0, MAX_TOP_LOGPROBS)
            token_ids = self.logprobs.token_ids
            check_size(names.logprob_token_ids, token_ids, MAX_LOGPROB_TOKEN_IDS, "ids")
        if isinstance(self.prompt, PromptEmbeds):
            reason = "needs the prompt's tokens, so it cannot go with input_embeds"
            if self.logprobs and self.logprobs.prompt_start:
                raise invalid(names.prompt_start, reason)
            if self.sampling.get("repetition_penalty", 1) != 1:
                raise invalid("repetition_penalty", reason)


def sampling_overrides(
    options: Mapping[str, float],
    seed: int | None,
    logit_bias: Mapping[int, float],
    processor: ProcessorCall | None,
) -> SamplingOverrides:
    """Checks what a caller sent. `options` are those of `SAMPLING_OPTIONS` that it set."""
    overrides: dict[str, Any] = {**check_sampling_options(options), "processor": processor}
    if seed is not None:
        overrides["seed"] = seed % 2**64
    if logit_bias:
        check_size("logit_bias", logit_bias, MAX_BIASED_TOKENS, "tokens")
        for bias in logit_bias.values():
            check_range("logit_bias", bias, -MAX_BIAS, MAX_BIAS)
        overrides["logit_bias"] = logit_bias
    return overrides


def check_sampling_options(options: Mapping[str, float]) -> dict[str, float]:
    for name, value in options.items():
        option = SAMPLING_OPTIONS[name]
        check_range(name, value, option.low, option.high)
    if options.get("top_p", 1) < _SMALLEST_TOP_P:
        return {**options, "top_p": _SMALLEST_TOP_P}
    return dict(options)


def _check_strings(field: str, strings: Sequence[str], most: int, max_characters: int) -> None:
    check_size(field, strings, most, "strings")
    if not all(0 < len(each) <= max_characters for each in strings):
        raise invalid(field, f"strings must have 1 to {max_characters} characters")


def _check_order(sources: Sequence[MediaSource]) -> None:
    """Otherwise one would take another's placeholder."""
    for before, source in pairwise(sources):
        if (before.at is None) != (source.at is None):
            raise invalid(source.field, f"and {before.field} must both have a text_offset, or none")
        if (source.at or 0) < (before.at or 0):
            raise invalid(source.field, f"must not have a lower text_offset than {before.field}")


def check_earlier_calls(field: str, calls_per_message: Iterable[int]) -> None:
    if (calls := sum(calls_per_message)) > MAX_EARLIER_CALLS:
        raise invalid(field, f"may hold at most {MAX_EARLIER_CALLS} tool calls, not {calls}")


def count_answers(requests: Sequence[InferenceRequest]) -> int:
    answers = sum(request.n for request in requests)
    if answers > MAX_BATCH_ANSWERS:
        raise invalid(
            "n", f"times the number of prompts may be at most {MAX_BATCH_ANSWERS}, not {answers}"
        )
    return answers


def new_request_id(prefix: str = "") -> str:
    return prefix + uuid.uuid4().hex


def salt_of(request: InferenceRequest) -> str:
    """Callers with different keys never share pages, so none can time another's prompts."""
    salt, tenant = request.cache_salt or "", current_tenant.get()
    return hashlib.sha256(json.dumps([tenant, salt]).encode()).hexdigest() if tenant else salt
