"""The pipe from a service to its supervisor: `kvrelay serve`, a router's parent or a Ray actor."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator

PIPE_VARIABLE = "KVRELAY_SUPERVISOR_PIPE_FD"

_HEARTBEAT = b"."
_DRAIN_REQUEST = b"d"
_PAUSE, _RESUME = b"(", b")"
_PIPE_BYTES = 1 << 16
# A longer gap between two polls means that the supervisor was paused, and perhaps the service too.
_MAX_POLL_GAP_SECONDS = 1.0


def is_supervised() -> bool:
    return _pipe() is not None


def send_heartbeat() -> None:
    _send(_HEARTBEAT)


def request_drain() -> None:
    _send(_DRAIN_REQUEST)


@contextlib.contextmanager
def hang_check_paused() -> Iterator[None]:
    """For a library call that always ends, but may hold the GIL for minutes. On any thread."""
    _send(_PAUSE)
    try:
        yield
    finally:
        _send(_RESUME)


def _send(message: bytes) -> None:
    if (pipe := _pipe()) is not None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):  # it is paused, or has ended
            os.write(pipe, message)


@functools.cache
def _pipe() -> int | None:
    number = os.environ.get(PIPE_VARIABLE)
    return int(number) if number else None


class HeartbeatMonitor:
    """The supervisor's end, for one run of one service."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._polled_at = time.monotonic()
        self._has_served = False
        self._open_pauses = 0
        self.silent_seconds = 0.0  # from its first heartbeat on: loading may take any time
        self.is_drain_requested = False

    def poll(self) -> None:
        try:
            messages = os.read(self._reader, _PIPE_BYTES)
        except BlockingIOError:
            messages = b""
        now = time.monotonic()
        self._open_pauses += messages.count(_PAUSE) - messages.count(_RESUME)
        if _HEARTBEAT in messages:
            self._has_served, self.silent_seconds = True, 0.0
        elif self._has_served and not self._open_pauses:
            self.silent_seconds += min(now - self._polled_at, _MAX_POLL_GAP_SECONDS)
        self._polled_at = now
        self.is_drain_requested |= _DRAIN_REQUEST in messages

    def close(self) -> None:
        os.close(self._reader)
        os.close(self.writer)
