"""Where images and videos lie in a sequence. Its KV depends on this as well as on its tokens."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

AXES = 3  # of a position under M-RoPE: time, height and width
# A cross-attention prefix, and each view of it, starts a page of any size that divides this.
CROSS_PREFIX_ALIGNMENT = 128
_POSITION_BYTES = 4 * AXES


def media_digest(tensors: bytes) -> bytes:
    return sha256(tensors).digest()


def on_all_axes(positions: range) -> bytes:
    """Those of text, in the form of `MediaLayout.positions`."""
    return array("i", [at for at in positions for _ in range(AXES)]).tobytes()


class Run(NamedTuple):
    """Tokens `start` to `stop` take, in place of their embeddings, an item's rows from `row` on."""

    start: int
    stop: int
    digest: bytes  # of the item's tensors, and so of its content, shape and preprocessing
    row: int = 0


class View(NamedTuple):
    """From `token` to the next view, cross-attention sees its prefix from `first` to `stop`."""

    token: int
    first: int
    stop: int
    is_ahead: bool = False  # of every image: these rows skip the MLPs of cross-attention layers


def view_of(views: tuple[View, ...], token: int) -> View:
    return views[bisect_right(views, token, key=lambda view: view.token) - 1]


@dataclass(frozen=True)
class MediaLayout:
    runs: tuple[Run, ...] = ()  # in order, and disjoint
    # Tokens before `first_placed` are at their index. Those that follow are at `positions`, which
    # is int32 [token, AXES] and may reach into the output. The rest count on from `next_position`.
    first_placed: int = 0
    positions: bytes = b""
    next_position: int = 0
    # Under cross-attention, this many leading tokens are placeholders that hold the media's KV.
    cross_prefix: int = 0
    views: tuple[View, ...] = ()  # in order, from token `cross_prefix` on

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

    def run_across(self, length: int) -> Run | None:
        """The one that a cut after `length` tokens would divide."""
        index = bisect_right(self._stops, length)
        return next((run for run in self.runs[index : index + 1] if run.start < length), None)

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
        """What a page hash covers of those tokens besides their ids. Empty before any item."""
        runs, moved = [*self.runs_within(start, stop)], self._moved(start, stop)
        views = [view for view in self.views if start <= view.token < stop]
        if not (runs or moved or self.cross_prefix):
            return b""
        numbers = [self.cross_prefix, len(moved), len(views), len(runs)]
        numbers += [number for view in views for number in view]
        numbers += [number for run in runs for number in (run.start, run.stop, run.row)]
        return b"".join([array("q", numbers), moved, *(run.digest for run in runs)])

    def _moved(self, start: int, stop: int) -> bytes:
        """Their positions, or nothing if those are their indexes.

        It is the same whether they are listed or counted, so a later image changes no hash.
        """
        if stop <= self.first_placed or (not self.positions and self.position(stop) == stop):
            return b""
        before = range(start, min(stop, self.first_placed))
        after = range(self.position(max(start, self.placed_stop)), self.position(stop))
        if stop <= self.placed_stop:
            after = range(0)
        positions = on_all_axes(before) + self.placed(start, stop) + on_all_axes(after)
        return b"" if positions == on_all_axes(range(start, stop)) else positions

    @cached_property
    def _stops(self) -> list[int]:
        return [run.stop for run in self.runs]
