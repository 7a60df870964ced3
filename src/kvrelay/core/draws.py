"""What the scheduler asks of the sampler and of a drafter, in plain Python."""

from dataclasses import dataclass
from typing import Protocol

from kvrelay.core.sampling_params import SamplingParams

# What a draw gives if its custom logit processor was late. The sequence runs that row again.
NO_TOKEN = -1


@dataclass(slots=True)
class Draw:
    """One token to sample, or to score, from one row of logits."""

    sampling: SamplingParams
    position: int  # of that token in its sequence
    given: int | None = None  # a prompt's token: only its logprobs are wanted
    logits_processor: object = None  # a `LogitsProcessor`, which the scheduler only passes on
    # With overlap: the draw of the previous step that gives the token before this one.
    follows: int | None = None


class Drafter(Protocol):
    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """At most `limit` draft tokens to follow `tokens`. Wrong ones only cost time."""
