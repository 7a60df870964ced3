"""A sequence is its tokens. Everything else here can be rebuilt from them."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from kvrelay.cache.names import PageName
from kvrelay.media.layout import MediaLayout
from kvrelay.sampling.draws import Drafter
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
    generated: int = 0  # how many of `tokens` are output
    shaper: object = None  # for its draws
    drafter: Drafter | None = None
    # Without `sampling`: which logprobs to report of its own tokens, from `next_to_score` on.
    scoring: SamplingParams | None = None
    next_to_score: int = 0

    phase: Phase = Phase.WAITING
    names: list[PageName] = field(default_factory=list)  # of the full pages of `tokens`
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    filled: int = 0  # tokens whose KV is complete
    planned: int = 0  # `filled`, plus the rows of the steps in flight
    steps_in_flight: int = 0
    draw_index: int = 0  # its place among the draws of the last step that sampled for it
    finish: FinishReason | None = None
    overtaken: int = 0  # times that a later arrival was admitted first
    retractions: int = 0

    adapter: str = ""  # the content hash of a loaded LoRA adapter
    # float32 rows that replace the embeddings of its first tokens. `root` covers them.
    input_embeds: bytes = b""
    priority: int = 0  # higher goes first
    is_resumed: bool = False  # it lost its last worker, and must not be turned away
    # With `scoring`: its draws are for their hidden states alone, and its last row has one too.
    is_pooled: bool = False
    media: MediaLayout | None = None
    # The tower's float32 rows, by digest. No step takes a row whose item is not here yet.
    features: dict[bytes, memoryview] = field(default_factory=dict)

    @property
    def prefix_length(self) -> int:
        """Tokens whose KV can come from elsewhere. Sampling needs the last one run as a row."""
        return len(self.tokens) - (self.sampling is not None)

    @property
    def reusable_length(self) -> int:
        """Tokens whose KV can come from the cache. A logprob needs the row before its token."""
        return self.next_to_score - 1 if self.scoring else self.prefix_length

    @property
    def unplanned_prefix(self) -> int:
        return max(0, self.prefix_length - self.planned)

    @property
    def runnable_length(self) -> int:
        """Tokens before the first that still waits for the tower."""
        if self.media:
            for run in self.media.runs_within(self.planned, len(self.tokens)):
                if run.digest not in self.features:
                    return run.start
        return len(self.tokens)

    @property
    def lacks_media(self) -> bool:
        return bool(self.media and any(self.media.runs_within(self.planned, self.prefix_length)))

    @property
    def would_rather_pull(self) -> bool:
        """A few rows of an image cost a whole run of the tower, which is not for decode to do."""
        threshold = self.pull_threshold
        return threshold is not None and (self.unplanned_prefix >= threshold or self.lacks_media)

    def take(self, token: int) -> bool:
        """Take the token of its next draw. Returns whether it wants more."""
        sampling = self.sampling
        if sampling is None:
            self.next_to_score += 1
            return True
        self.tokens.append(token)
        self.generated += 1
        if token in sampling.stop_token_ids:
            self.finish = "stop"
        elif self.generated == sampling.max_new_tokens:
            self.finish = "length"
        return self.finish is None


def wanting_decode_rows(sequences: list[Sequence]) -> list[Sequence]:
    """Those whose next row samples. That row's token may still be being drawn itself."""
    running = Phase.RUNNING
    return [
        each
        for each in sequences
        if each.sampling is not None
        and each.phase is running
        # The middle is its draws in flight, and is negative while it is still in its prompt.
        and 0 <= each.planned + 1 - len(each.tokens) < each.sampling.max_new_tokens - each.generated
        and (each.media is None or each.runnable_length == len(each.tokens))
    ]
