"""The waiting sequences, and the order in which they are offered pages."""

from collections.abc import Callable
from typing import Literal

from kvrelay.scheduler.sequence import Sequence

Policy = Literal["fcfs", "lpm"]

MAX_OVERTAKEN = 16  # after this many, a sequence goes first whatever it has cached
_WINDOW = 64  # how far down the queue one admission looks


class WaitingQueue:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._sequences: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def append(self, sequence: Sequence) -> None:
        self._sequences.append(sequence)

    def put_first(self, sequence: Sequence) -> None:
        sequence.overtaken = MAX_OVERTAKEN
        self._sequences.insert(0, sequence)

    def remove(self, sequence: Sequence) -> None:
        self._sequences.remove(sequence)

    def in_order(self, cached_pages: Callable[[Sequence], int]) -> list[Sequence]:
        """The front of the queue, best first. Ask again after each `take`."""
        front = self._sequences[:_WINDOW]
        if self._policy == "fcfs":
            return front
        starved = [sequence for sequence in front if sequence.overtaken >= MAX_OVERTAKEN]
        others = [sequence for sequence in front if sequence.overtaken < MAX_OVERTAKEN]
        return starved + sorted(others, key=cached_pages, reverse=True)

    def take(self, sequence: Sequence) -> None:
        place = self._sequences.index(sequence)
        del self._sequences[place]
        for earlier in self._sequences[:place]:
            earlier.overtaken += 1
