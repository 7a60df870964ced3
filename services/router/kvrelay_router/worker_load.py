"""A worker's load: this router's own part exactly, and other routers' as last reported."""

import contextlib
from collections.abc import Iterator

from kvrelay.v1 import worker_pb2 as pb

# In prompt tokens to compute.
_QUEUED_TOKEN = 0.5  # below 1, so that waiting for a prefix beats computing it a second time
_SEQUENCE = 64
_WAITING_SEQUENCE = 256


class Load:
    """A placement reads every worker's `cost` and `waiting`, so each change works them out."""

    __slots__ = (
        *("cost", "waiting", "own_computing", "last_chosen", "_own_sequences", "_own_backlog"),
        *("_others_sequences", "_others_backlog", "_waiting_less_own"),
    )

    def __init__(self) -> None:
        self.cost = 0.0
        self.waiting = 0
        self.own_computing = 0  # those of `own_backlog` that a decode worker was left to compute
        self.last_chosen = 0  # the number of the choice
        self._own_sequences = self._own_backlog = 0
        self._others_sequences = self._others_backlog = 0
        self._waiting_less_own: int | None = None  # None while it has no queue

    @property
    def own_sequences(self) -> int:
        return self._own_sequences

    @own_sequences.setter
    def own_sequences(self, count: int) -> None:
        self._own_sequences = count
        self._reckon()

    @property
    def own_backlog(self) -> int:
        """Tokens whose KV this router waits for it to get."""
        return self._own_backlog

    @own_backlog.setter
    def own_backlog(self, tokens: int) -> None:
        self._own_backlog = tokens
        self._reckon()

    @property
    def sequences(self) -> int:
        return self._own_sequences + self._others_sequences

    @property
    def backlog(self) -> int:
        return self._own_backlog + self._others_backlog

    def report(self, status: pb.WorkerStatus) -> None:
        self._others_sequences = max(0, status.running + status.waiting - self.own_sequences)
        self._others_backlog = max(0, status.backlog_tokens - self.own_backlog)
        self._waiting_less_own = status.waiting - self.own_sequences if status.waiting else None
        self._reckon()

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

    def _reckon(self) -> None:
        # Once it has a queue, what this router sends joins it, and what ends makes room.
        less_own = self._waiting_less_own
        self.waiting = 0 if less_own is None else max(0, less_own + self._own_sequences)
        of_sequences = _SEQUENCE * self.sequences + _WAITING_SEQUENCE * self.waiting
        self.cost = _QUEUED_TOKEN * self.backlog + of_sequences
