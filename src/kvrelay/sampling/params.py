"""What a request asks of the sampler, and what it gets back. Shared with the router."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """Already validated. Filters apply in the order temperature, top-k, top-p, min-p."""

    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # unsigned, 64 bits
    stop_token_ids: frozenset[int] = frozenset()  # with the model's EOS ids, unless ignored
    top_logprobs: int = 0


class SampledToken(NamedTuple):
    """Logprobs are those of the model's own distribution, before temperature and filters."""

    id: int
    logprob: float
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (token id, logprob), likeliest first
