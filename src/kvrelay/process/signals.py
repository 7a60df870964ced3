"""What signals mean to every kvrelay program.

SIGTERM or SIGHUP drains it, and SIGINT or a second SIGTERM stops it at once. A supervised service
does not drain by itself, because its signal may be one of those that systemd sends to every
process, and a draining router still needs its workers. It asks its supervisor, which answers with
`DRAIN_COMMAND` unless it is stopping too, and then stops its services in order.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterable, Iterator
from typing import Any

from kvrelay.process.heartbeat import is_supervised, request_drain

DRAIN_COMMAND = signal.SIGUSR1
DRAIN_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
STOP_SIGNALS = (signal.SIGINT, *DRAIN_SIGNALS)

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when the thread that started it ends, however it does."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it has ended already
        os._exit(1)


class StopRequest:
    """Notes this process's signals, to be polled: an exception could cut a clean-up short."""

    def __init__(self) -> None:
        self.is_signalled = False
        self.is_made = False
        self.is_urgent = False
        self._has_had_sigterm = False

    @classmethod
    def listening(cls) -> "StopRequest":
        stop = cls()
        for number in handled_signals():
            signal.signal(number, lambda number, _: stop.note(number))
        return stop

    def note(self, number: int) -> None:
        if number == signal.SIGINT or (number == signal.SIGTERM and self._has_had_sigterm):
            self.is_urgent = True
        self._has_had_sigterm |= number == signal.SIGTERM
        self.is_signalled = True
        if self.is_urgent or number == DRAIN_COMMAND or not is_supervised():
            self.is_made = True
        else:
            request_drain()


def handled_signals() -> list[signal.Signals]:
    numbers = [*STOP_SIGNALS, DRAIN_COMMAND]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    return numbers


@contextlib.contextmanager
def stop_signals_blocked(numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """A child that this thread starts in the block never receives them, nor do its own children.

    For helper processes, which must work until their parent has drained. End them with SIGKILL.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def stop_without_draining(process: subprocess.Popen[Any]) -> None:
    # SIGINT alone would cause a traceback, or be ignored, in a program that is still importing.
    process.terminate()
    process.send_signal(signal.SIGINT)
