"""What the scheduler asks of the sampler, in plain Python."""

from dataclasses import dataclass
from typing import Protocol

from kvrelay.core.sampling_params import SamplingParams

# What a draw gives if it does not count: its row follows a rejected draft token, or its logit
# processor was late. The sequence runs that position again.
NO_TOKEN = -1


class SequenceProcessor(Protocol):
    """A sequence's `LogitsProcessor`, as far as the scheduler knows it."""

    def forced_draft(self, first: int, limit: int) -> list[int]:
        """Jump-forward: what its grammar forces from position `first` on. It is never wrong."""

    def can_verify(self, position: int) -> bool:
        """Whether it can process the rows of a draft that begins at `position` and may be wrong."""


@dataclass(slots=True)
class Draw:
    """One token to sample, or to score, from one row of logits."""

    sampling: SamplingParams
    position: int  # of that token in its sequence, if no draft token in flight is rejected
    given: int | None = None  # a prompt's token: only its logprobs are wanted
    logits_processor: SequenceProcessor | None = None
    # With overlap: its sequence's last draw in the previous step, and that step's draft tokens.
    follows: int | None = None
    unverified: int = 0
    guesses: int = 0  # draft tokens before it, in its own step, that may be wrong
