"""The one request that every front builds, and the limits that it must keep."""

import secrets
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.errors import InvalidRequest
from kvrelay.sampling.params import SamplingParams
from kvrelay.text.chat import Chat
from kvrelay_router.cluster import Limits, TokenRequest

MAX_BODY_BYTES = 8 * 2**20
MAX_MESSAGES = 10_000
MAX_TEMPERATURE = 1000
MAX_TOP_K = 2**31 - 1
MAX_TOP_LOGPROBS = 64
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_ID_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1024

# Dividing logits by less than this would overflow float32, and is greedy in all but name.
_GREEDY_BELOW = 1e-5
# Keeps only the likeliest token, as any smaller top_p does, and is not 0 in float32.
_SMALLEST_TOP_P = 1e-9

Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True, slots=True)
class FieldNames:
    """What the caller's API calls the fields that APIs disagree on, for error messages."""

    prompt: str
    max_new_tokens: str
    top_logprobs: str
    id: str = "rid"


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    """Checks its own ranges when built. `None` asks for the default."""

    names: FieldNames
    prompt: Prompt
    id: str
    model: str | None = None
    cache_salt: str | None = None
    max_new_tokens: int | None = None
    default_max_new_tokens: int | None = None  # cut to what fits; None is all that fits
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None returns no logprobs, 0 only the chosen token's

    def __post_init__(self) -> None:
        names = self.names
        if not (self.prompt.messages if isinstance(self.prompt, Chat) else self.prompt):
            raise _invalid(names.prompt, "must not be empty")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise _invalid(names.max_new_tokens, "must be at least 1")
        _check_range("temperature", self.temperature, 0, MAX_TEMPERATURE)
        _check_range("top_k", self.top_k, -1, MAX_TOP_K)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise _invalid("top_p", "must be above 0 and at most 1")
        _check_range("min_p", self.min_p, 0, 1)
        _check_range(names.top_logprobs, self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        _check_size("stop", self.stop, MAX_STOP_STRINGS, "strings")
        if not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in self.stop):
            raise _invalid("stop", f"strings must have 1 to {MAX_STOP_CHARACTERS} characters")
        _check_size("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS, "ids")
        _check_size("cache_salt", self.cache_salt or "", MAX_SALT_CHARACTERS, "characters")
        _check_size(names.id, self.id, MAX_ID_CHARACTERS, "characters")
        if not self.id.isprintable():  # it goes into log lines
            raise _invalid(names.id, "must hold only printable characters")

    def for_cluster(
        self, prompt: Sequence[int], limits: Limits, eos_ids: frozenset[int]
    ) -> TokenRequest:
        """Fill in the defaults, and check what depends on the model. `prompt` is tokenized."""
        max_new_tokens = self._fit_answer(len(prompt), limits)
        _check_token_ids(self.names.prompt, prompt, limits.vocab_size)
        _check_token_ids("stop_token_ids", self.stop_token_ids, limits.vocab_size)
        _check_range(self.names.top_logprobs, self.top_logprobs, 0, limits.vocab_size)
        temperature = 1.0 if self.temperature is None else self.temperature
        top_k = self.top_k or 0
        sampling = SamplingParams(
            max_new_tokens=max_new_tokens,
            temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
            top_k=top_k if 0 < top_k < limits.vocab_size else 0,
            top_p=max(self.top_p or 1.0, _SMALLEST_TOP_P),
            min_p=self.min_p or 0.0,
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            stop_token_ids=frozenset(self.stop_token_ids).union(() if self.ignore_eos else eos_ids),
            top_logprobs=self.top_logprobs or 0,
        )
        return TokenRequest(self.id, list(prompt), sampling, self.cache_salt or "")

    def _fit_answer(self, prompt_tokens: int, limits: Limits) -> int:
        if prompt_tokens == 0:
            raise _invalid(self.names.prompt, "must hold at least one token")
        room = longest_sequence(limits) - prompt_tokens
        if room < 1:
            raise _invalid(
                self.names.prompt,
                f"has {prompt_tokens} tokens, which leaves no room for an answer in "
                f"{describe_length_limit(limits)}",
            )
        if self.max_new_tokens is None:
            return min(self.default_max_new_tokens or room, room)
        if self.max_new_tokens > room:
            raise _invalid(
                self.names.max_new_tokens,
                f"must be at most {room}: the prompt has {prompt_tokens} tokens, and with its "
                f"answer must fit {describe_length_limit(limits)}",
            )
        return self.max_new_tokens


def new_request_id(prefix: str = "") -> str:
    return prefix + uuid.uuid4().hex


def longest_sequence(limits: Limits) -> int:
    return min(limits.context_length, limits.pool_tokens)


def describe_length_limit(limits: Limits) -> str:
    if limits.context_length <= limits.pool_tokens:
        return f"the context length of {limits.context_length} tokens"
    return f"the KV pool of {limits.pool_tokens} tokens (--max-total-tokens)"


def _invalid(field: str, complaint: str) -> InvalidRequest:
    return InvalidRequest(f"{field} {complaint}.", field)


def _check_range(field: str, value: float | None, low: int, high: int) -> None:
    if value is not None and not low <= value <= high:  # NaN fails too
        raise _invalid(field, f"must be from {low} to {high}")


def _check_size(field: str, items: Sequence[object], most: int, unit: str) -> None:
    if len(items) > most:
        raise _invalid(field, f"may hold at most {most} {unit}, not {len(items)}")


def _check_token_ids(field: str, token_ids: Sequence[int], vocab_size: int) -> None:
    if token_ids and not (min(token_ids) >= 0 and max(token_ids) < vocab_size):
        raise _invalid(field, f"may hold only token ids from 0 to {vocab_size - 1}")
