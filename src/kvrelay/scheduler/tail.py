"""The pages that a sequence holds outside the full group. See `core/cache_groups.py`."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from kvrelay.core.cache_groups import Window


def no_pages() -> "array[int]":
    return array("i")


@dataclass(slots=True)
class WindowTable:
    """A window's page table: `window.width` pages for each block, from block `first` on."""

    window: Window
    first: int = 0
    pages: "array[int]" = field(default_factory=no_pages)

    def between(self, first: int, stop: int) -> "array[int]":
        width = self.window.width
        return self.pages[(first - self.first) * width : (stop - self.first) * width]


class Snapshot(NamedTuple):
    """The recurrent state after `length` tokens."""

    length: int
    pages: "array[int]"


class TailHit(NamedTuple):
    """A prefix cache hit in every group, and what else the sequence's tail needs."""

    length: int = 0
    stored: int = 0  # the hit of the full group, which may be longer
    pages: tuple[int | None, ...] = ()  # as `TailHashes.of_tail` lists them; None if offloaded
    slots: tuple[int, ...] = ()  # where the host tier has those
    blank: int = 0  # how many pages it needs besides


@dataclass(eq=False, slots=True)
class Tail:
    hit: TailHit = field(default_factory=TailHit)
    # The full group has KV up to here. Earlier rows run only to fill the tail, and store none.
    stored: int = 0
    handoff: int = 0  # the length up to which a prefill worker would supply it
    resume_points: set[int] = field(default_factory=set)  # lengths whose tails are worth caching
    blank: list[int] = field(default_factory=list)  # reserved at admission, for any use below

    windows: list[WindowTable] = field(default_factory=list)
    blocks: int = 0  # where all of their tables end

    state: "array[int]" = field(default_factory=no_pages)  # the live one, updated in place
    state_length: int = 0  # the tokens in it, once the steps in flight have run
    origin: Snapshot | None = None  # what its first step reads in place of `state`
    unfinished: deque[Snapshot] = field(default_factory=deque)  # that steps in flight write
    # At the answer's last page edge. It is overwritten at each edge, and cached only in the end.
    latest: Snapshot | None = None

    def pages(self) -> list[int]:
        snapshots = filter(None, (self.origin, self.latest, *self.unfinished))
        tables = [each.pages for each in self.windows] + [each.pages for each in snapshots]
        return [*self.blank, *self.state, *chain.from_iterable(tables)]
