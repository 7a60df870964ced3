"""Where media lie in a sequence. With the tokens, this is all that its KV depends on."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

AXES = 3  # of a position under M-RoPE: time, height and width
_POSITION_BYTES = 4 * AXES


def media_digest(tensors: bytes) -> bytes:
    return sha256(tensors).digest()


class Run(NamedTuple):
    """Tokens `start` to `stop` take, in place of their embeddings, an item's rows from `row` on."""

    start: int
    stop: int
    digest: bytes  # of the item's tensors, and so of its content, shape and preprocessing
    row: int = 0


@dataclass(frozen=True)
class MediaLayout:
    runs: tuple[Run, ...] = ()  # in order, and disjoint
    # Tokens before `first_placed` are at their index. Those that follow are at `positions`, which
    # is int32 [token, AXES] and may reach into the output. The rest count on from `next_position`.
    first_placed: int = 0
    positions: bytes = b""
    next_position: int = 0
    # Under cross-attention, the first `lead` tokens are not the caller's: they hold the media's KV.
    lead: int = 0

    @cached_property
    def placed_stop(self) -> int:
        return self.first_placed + len(self.positions) // _POSITION_BYTES

    def runs_within(self, start: int, stop: int) -> Iterator[Run]:
        """Cut to those tokens."""
        for index in range(bisect_right(self._stops, start), len(self.runs)):
            run = self.runs[index]
            if run.start >= stop:
                return
            first = max(start, run.start)
            yield Run(first, min(stop, run.stop), run.digest, run.row + first - run.start)

    def placed(self, start: int, stop: int) -> bytes:
        """The part of `positions` for those tokens."""
        first, last = (max(0, at - self.first_placed) * _POSITION_BYTES for at in (start, stop))
        return self.positions[first:last]

    def position(self, index: int) -> int:
        """On the first axis."""
        if index >= self.placed_stop:
            return self.next_position + index - self.placed_stop
        return index if index < self.first_placed else array("i", self.placed(index, index + 1))[0]

    def mark(self, start: int, stop: int) -> bytes:
        """What a name must cover of those tokens besides their ids. Empty before the first item."""
        runs, placed = [*self.runs_within(start, stop)], self.placed(start, stop)
        shift = self.position(stop - 1) - (stop - 1)
        if not (runs or placed or shift or self.lead):
            return b""
        numbers = [self.lead, shift, len(placed), self.first_placed if placed else 0, len(runs)]
        numbers += [number for run in runs for number in (run.start, run.stop, run.row)]
        return b"".join([array("q", numbers), placed, *(run.digest for run in runs)])

    @cached_property
    def _stops(self) -> list[int]:
        return [run.stop for run in self.runs]
