"""Interrupts code on the event loop that has used up its CPU time.

A checkpoint's regexes can take any time, and transformers runs them with no timeout. The `regex`
module does check for signals as it matches.
"""

import gc
import math
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

_CHECK_SECONDS = 0.01

Result = TypeVar("Result")


class OutOfTime(BaseException):
    """Not an `Exception`, which the interrupted code might catch."""


class CpuAllowance:
    """Starts with `burst` seconds, and earns `each` back with every call. For the main thread."""

    def __init__(self, burst: float, each: float) -> None:
        self._burst = self._left = burst
        self._each = each
        self._deadline = math.inf

    def run(self, work: Callable[[], Result]) -> Result:
        was_collecting = gc.isenabled()
        gc.disable()  # a collection walks every caller's objects, and would be charged to this one
        try:
            return self._timed(work)
        finally:
            if was_collecting:
                gc.enable()

    def _timed(self, work: Callable[[], Result]) -> Result:
        signal.signal(signal.SIGVTALRM, self._check)
        self._deadline = deadline = time.thread_time() + self._left
        signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_SECONDS, _CHECK_SECONDS)
        try:
            result = work()
        finally:
            self._deadline = math.inf
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if (left := deadline - time.thread_time()) < 0:
            raise OutOfTime
        self._left = min(left + self._each, self._burst)
        return result

    def _check(self, _number: int, _frame: FrameType | None) -> None:
        if time.thread_time() > self._deadline:  # the timer counts other threads too
            self._deadline = math.inf
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise OutOfTime
