"""A worker's load: this router's own part exactly, and other routers' as last reported."""

import contextlib
from collections.abc import Iterator

from kvrelay.v1 import worker_pb2 as pb


class Load:
    __slots__ = (
        *("own_sequences", "own_backlog", "own_computing", "last_chosen"),
        *("_others_sequences", "_others_backlog", "_waiting_less_own"),
    )

    def __init__(self) -> None:
        self.own_sequences = 0
        self.own_backlog = 0  # tokens whose KV this router waits for it to get
        self.own_computing = 0  # those of them that a decode worker was left to compute
        self.last_chosen = 0  # the number of the choice
        self._others_sequences = self._others_backlog = 0
        self._waiting_less_own: int | None = None  # None while it has no queue

    @property
    def sequences(self) -> int:
        return self.own_sequences + self._others_sequences

    @property
    def backlog(self) -> int:
        return self.own_backlog + self._others_backlog

    @property
    def waiting(self) -> int:
        """Once it has a queue, what this router sends joins it, and what ends makes room."""
        if self._waiting_less_own is None:
            return 0
        return max(0, self._waiting_less_own + self.own_sequences)

    def weighed(self, token: float, sequence: float, waiting: float) -> float:
        """Its backlog, sequences and waiting ones, each at a price. Asked of every worker."""
        total = token * (self.own_backlog + self._others_backlog)
        total += sequence * (self.own_sequences + self._others_sequences)
        return total if self._waiting_less_own is None else total + waiting * self.waiting

    def report(self, status: pb.WorkerStatus) -> None:
        self._others_sequences = max(0, status.running + status.waiting - self.own_sequences)
        self._others_backlog = max(0, status.backlog_tokens - self.own_backlog)
        self._waiting_less_own = status.waiting - self.own_sequences if status.waiting else None

    @contextlib.contextmanager
    def sequence(self) -> Iterator[None]:
        self.own_sequences += 1
        try:
            yield
        finally:
            self.own_sequences -= 1

    @contextlib.contextmanager
    def tokens(self, count: int) -> Iterator[None]:
        self.own_backlog += count
        try:
            yield
        finally:
            self.own_backlog -= count

    @contextlib.contextmanager
    def computing(self, count: int) -> Iterator[None]:
        self.own_computing += count
        try:
            yield
        finally:
            self.own_computing -= count
