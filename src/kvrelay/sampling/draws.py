"""What the scheduler hands the sampler. Plain Python."""

from dataclasses import dataclass
from typing import Protocol

from kvrelay.sampling.params import SamplingParams


@dataclass(slots=True)
class Draw:
    """One token to take from one row of logits."""

    sampling: SamplingParams
    position: int  # of that token in its sequence
    given: int | None = None  # a prompt's token: only its logprobs are wanted
    # A `shaping.Shaper`, if the logits need one. The scheduler only passes it on.
    shaper: object = None
    # Which draw of the step before gave the token ahead of this one, if that was not known yet.
    follows: int | None = None


class Drafter(Protocol):
    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """At most `limit` guesses at what follows `tokens`. Wrong ones cost time, and no more."""
