"""Closes a gRPC port's longest idle connections when it is near its limit.

At its limit, gRPC turns every new connection away, a probe's too. It does not show its sockets,
so they are found among the process's descriptors.
"""

import asyncio
import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from kvrelay.rpc.connection_limits import EVICTION_GRACE_SECONDS, ConnectionLimit

CHECK_SECONDS = 1.0

_KEPT_SHARE = 0.75  # of the limit; the rest is room for the connections that come between checks
_MAX_CPU_SHARE = 0.05
_LAST_DATA_RECEIVED = struct.Struct("52xI")  # in Linux's tcp_info, as milliseconds ago


class _Connection(NamedTuple):
    silent_seconds: float
    descriptor: int
    peer: tuple[str, int]


class IdleConnectionCloser:
    def __init__(
        self, port: int, limit: ConnectionLimit, has_call_from: Callable[[int], bool]
    ) -> None:
        self._port = port
        self._limit = limit
        self._has_call_from = has_call_from

    async def run(self) -> None:
        """Until cancelled."""
        cpu_seconds = 0.0
        while True:
            await asyncio.sleep(max(CHECK_SECONDS, cpu_seconds / _MAX_CPU_SHARE))
            with contextlib.suppress(OSError):  # no descriptor is left even to list them
                cpu_seconds = await asyncio.to_thread(self._timed_check)

    def _timed_check(self) -> float:
        started = time.thread_time()
        self._check()
        return time.thread_time() - started

    def _check(self) -> None:
        kept = int(self._limit.connections * _KEPT_SHARE)
        descriptors = os.listdir("/proc/self/fd")
        if len(descriptors) <= kept:
            return
        connections = [found for each in descriptors if (found := self._inspect(int(each)))]
        if len(connections) <= kept:
            return
        self._limit.warn("closing the longest idle ones")
        idle = [each for each in connections if self._is_idle(each)]
        for connection in sorted(idle, reverse=True)[: len(connections) - kept]:
            self._close(connection)

    def _is_idle(self, connection: _Connection) -> bool:
        is_silent = connection.silent_seconds >= EVICTION_GRACE_SECONDS
        return is_silent and not self._has_call_from(connection.peer[1])

    def _inspect(self, descriptor: int) -> _Connection | None:
        """None for whatever is no connection to the port."""
        with contextlib.suppress(OSError):
            borrowed = socket.socket(fileno=descriptor)
            try:
                is_inet = borrowed.family in (socket.AF_INET, socket.AF_INET6)
                if is_inet and borrowed.getsockname()[1] == self._port:
                    size = _LAST_DATA_RECEIVED.size
                    info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, size)
                    (milliseconds,) = _LAST_DATA_RECEIVED.unpack(info)
                    return _Connection(milliseconds / 1000, descriptor, borrowed.getpeername()[:2])
            finally:
                borrowed.detach()
        return None

    def _close(self, connection: _Connection) -> None:
        """Through a copy, since gRPC may close the descriptor, and its number be used again."""
        with (
            contextlib.suppress(OSError),
            socket.fromfd(connection.descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy,
        ):
            current = self._inspect(copy.fileno())
            if current and current.peer == connection.peer and self._is_idle(current):
                copy.shutdown(socket.SHUT_RDWR)
