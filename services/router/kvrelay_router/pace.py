"""Whether a worker, as loaded as it is, would answer a request before its deadline.

Requests that run together slow each other down. Without this, a worker with many seats begins far
more than it can finish in time, and under overload every answer is late.
"""

import math
from collections import deque
from statistics import median

_CROWD = 4  # sequences; with fewer, nothing is refused, and the pace says little about batches
_REMEMBERED, _ENOUGH = 64, 8  # requests
_SAFE_SHARE = 0.75  # of a request's time
# An estimate can be wrong, so it is acted on only this long after a sign that time is short.
_ALERT_SECONDS = 30.0


class Pace:
    __slots__ = ("_lengths", "_seconds", "alert_until")

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_REMEMBERED)  # for each token and sequence
        self._lengths: deque[int] = deque(maxlen=_REMEMBERED)  # of whole answers
        self.alert_until = -math.inf

    def record(
        self, started: float, now: float, deadline: float, tokens: int, sequences: float
    ) -> None:
        """Of a request that has ended, and had about `sequences` around it."""
        if sequences < _CROWD:
            return
        if tokens:
            self._seconds.append((now - started) / (tokens * sequences))
        if now - started > _SAFE_SHARE * (deadline - started):
            self.alert_until = now + _ALERT_SECONDS

    def record_length(self, tokens: int) -> None:
        self._lengths.append(tokens)

    def would_be_late(self, now: float, deadline: float, most_tokens: int, sequences: int) -> bool:
        if now > self.alert_until or sequences < _CROWD or len(self._seconds) < _ENOUGH:
            return False
        tokens = min(most_tokens, median(self._lengths or [most_tokens]))
        if median(self._seconds) * tokens * (sequences + 1) <= _SAFE_SHARE * (deadline - now):
            return False
        self.alert_until = now + _ALERT_SECONDS
        return True
