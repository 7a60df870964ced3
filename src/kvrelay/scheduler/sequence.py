"""A sequence is its tokens. Everything else here can be rebuilt from them."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from kvrelay.cache.names import PageName
from kvrelay.sampling.params import FinishReason, SamplingParams


class Phase(Enum):
    WAITING = auto()  # holds no page
    PULLING = auto()  # holds all its pages, which a peer's KV is filling
    RUNNING = auto()  # holds all its pages, which steps are filling
    ENDED = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    root: PageName
    # None only fills the KV of `tokens`, and then keeps the pages until it is ended.
    sampling: SamplingParams | None
    # When admitted with at least this many tokens missing, pull them instead of computing them.
    pull_threshold: int | None = None

    phase: Phase = Phase.WAITING
    names: list[PageName] = field(default_factory=list)  # of the full pages of `tokens`
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    filled: int = 0  # tokens whose KV is complete
    planned: int = 0  # `filled`, plus the rows of the steps in flight
    steps_in_flight: int = 0
    draw_index: int = 0  # its place among the draws of the last step that sampled for it
    generated: int = 0
    finish: FinishReason | None = None
    overtaken: int = 0  # times that a later arrival was admitted first
    retractions: int = 0

    @property
    def prefix_length(self) -> int:
        """Tokens whose KV can come from elsewhere. Sampling needs the last one run as a row."""
        return len(self.tokens) - (self.sampling is not None)

    @property
    def unplanned_prefix(self) -> int:
        return max(0, self.prefix_length - self.planned)

    @property
    def wants_decode_row(self) -> bool:
        """Whether its next row samples. That row's token may still be being sampled itself."""
        if self.sampling is None or self.phase is not Phase.RUNNING:
            return False
        draws_in_flight = self.planned + 1 - len(self.tokens)
        return 0 <= draws_in_flight < self.sampling.max_new_tokens - self.generated

    def accept(self, token: int) -> None:
        assert self.sampling is not None
        self.tokens.append(token)
        self.generated += 1
        if token in self.sampling.stop_token_ids:
            self.finish = "stop"
        elif self.generated == self.sampling.max_new_tokens:
            self.finish = "length"
