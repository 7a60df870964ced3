"""The worker's end of its grammar processes, and the limits on their time and their memory."""

import asyncio
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvrelay.errors import InvalidRequest, Overloaded, RequestError
from kvrelay.process.machine import usable_cores
from kvrelay.process.signals import stop_signals_blocked
from kvrelay.sampling.grammar import messages

MAX_CPU_SECONDS = 10.0  # for one request to a process: a compile, or a mask
MAX_WAIT_SECONDS = 60.0  # likewise, including the time that it was paused
ALLOWANCE_BYTES = 16 << 20  # what each process may grow by, whatever the others do
SHARED_BYTES = 1 << 30  # what they may grow by beyond that, in all
_SLOW_CPU_SECONDS = 0.03  # past this, a process is time-sliced with the other slow ones
_TIME_SLICE_SECONDS = 0.05
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class ProcessDied(RequestError):
    def __init__(self) -> None:
        super().__init__("The process that ran the grammar has died.")


class GrammarProcess:
    """Takes one request at a time. If a call is cancelled, the process must be closed."""

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self, supervisor: "GrammarSupervisor", channel: socket.socket, group: int) -> None:
        self.pid = 0
        self.busy_since = 0.0
        self.request_cpu_seconds = 0.0  # of the request in progress, when last measured
        self.excess_bytes = 0  # growth beyond its allowance
        self._supervisor = supervisor
        self._channel = channel
        self._group = group
        self._forking = asyncio.Lock()
        self._cpu_seconds = 0.0  # at its last reply
        self._first_bytes = 0
        self._is_paused = False
        self._end: RequestError | None = None

    @property
    def is_alive(self) -> bool:
        return not (self._end or self._reader.at_eof())

    async def connect(self) -> None:
        try:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=self._channel)
        except BaseException:
            self._channel.close()
            raise
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                greeting = await self._receive()
        except BaseException as error:
            self._writer.close()
            if isinstance(error, TimeoutError):
                raise ProcessDied from None
            raise
        assert isinstance(greeting.result, int)
        self.pid, self._first_bytes = greeting.result, greeting.resident_bytes
        self._supervisor.processes.add(self)

    async def call(self, request: messages.Request) -> Any:
        if self._end:
            raise self._end
        self._writer.write(messages.encode_request(request))
        self._supervisor.note_busy(self)
        try:
            reply = await self._receive()
        except BaseException:
            self.close()
            raise
        self._cpu_seconds = reply.cpu_seconds
        self._supervisor.note_idle(self)
        self._note_memory(reply.resident_bytes)
        if error := reply.error or self._end:
            raise error
        return reply.result

    async def fork(self) -> "GrammarProcess":
        async with self._forking:  # so that the socket never fills
            ours, theirs = socket.socketpair()
            with theirs, suppress(OSError):  # if it has died, nobody holds the other end
                socket.send_fds(
                    self._channel, [messages.encode_request(messages.Fork())], [theirs.fileno()]
                )
            child = GrammarProcess(self._supervisor, ours, self._group)
            try:
                await child.connect()
            except ProcessDied:
                self.close()
                raise
            return child

    def close(self, reason: RequestError | None = None) -> None:
        """A call in progress raises `reason`, and so does any later one."""
        if self._end:
            return
        self._end = reason or ProcessDied()
        if self in self._supervisor.busy:  # an idle one exits when its socket closes
            self._signal(signal.SIGKILL)
        self._writer.transport.abort()
        self._supervisor.processes.discard(self)
        self._supervisor.note_idle(self)

    def measure(self) -> None:
        try:
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:  # it has died, as its caller is about to see
            return
        ticks = int(fields[11]) + int(fields[12])
        self.request_cpu_seconds = ticks / _TICKS_PER_SECOND - self._cpu_seconds
        self._note_memory(int(fields[21]) * resource.getpagesize())

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._signal(signal.SIGSTOP if is_paused else signal.SIGCONT)

    async def _receive(self) -> messages.GrammarReply:
        try:
            (length,) = messages.LENGTH.unpack(await self._reader.readexactly(messages.LENGTH.size))
            return messages.decode_reply(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise self._end or ProcessDied() from None

    def _note_memory(self, resident_bytes: int) -> None:
        excess = resident_bytes - self._first_bytes - ALLOWANCE_BYTES
        if excess > self.excess_bytes and self.pid != self._group:  # no caller sizes the first
            self.excess_bytes = excess
            self._supervisor.limit_memory()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if os.getpgid(self.pid) == self._group:  # or it has died, and the id is another's
                os.kill(self.pid, number)


class GrammarSupervisor:
    """Quick requests run at once. Slow ones share a few cores, the least served first."""

    def __init__(self, drop_a_cached_process: Callable[[], bool]) -> None:
        self.processes: set[GrammarProcess] = set()
        self.busy: set[GrammarProcess] = set()
        self._drop_a_cached_process = drop_a_cached_process
        self._slow: set[GrammarProcess] = set()
        self._slow_cores = max(1, usable_cores() // 4)
        self._timer: asyncio.TimerHandle | None = None
        self._reapers: set[asyncio.Task[None]] = set()

    async def spawn(self) -> GrammarProcess:
        """A first process, from which the others are forked."""
        ours, theirs = socket.socketpair()
        with theirs:
            program = await asyncio.to_thread(_start_program, theirs)
        process = GrammarProcess(self, ours, program.pid)
        reaper = asyncio.create_task(self._reap(program))
        self._reapers.add(reaper)
        reaper.add_done_callback(self._reapers.discard)
        await process.connect()
        return process

    def note_busy(self, process: GrammarProcess) -> None:
        process.busy_since, process.request_cpu_seconds = time.monotonic(), 0.0
        self.busy.add(process)
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_TIME_SLICE_SECONDS, self._inspect)

    def note_idle(self, process: GrammarProcess) -> None:
        self.busy.discard(process)
        if process in self._slow:
            self._slow.remove(process)
            process.set_paused(False)  # its reply may have been on its way when it was paused
            self._share_cores()

    def limit_memory(self) -> None:
        while sum(process.excess_bytes for process in self.processes) > SHARED_BYTES:
            if self._drop_a_cached_process():
                continue
            largest = max(self.processes, key=lambda process: process.excess_bytes)
            if largest.excess_bytes > SHARED_BYTES // 2:
                limit = f"{SHARED_BYTES >> 21} MiB"
                largest.close(InvalidRequest(f"The grammar needs more than {limit} of memory."))
            else:
                reason = "Grammars are out of memory, and this one used the most."
                largest.close(Overloaded(reason, "grammar"))

    def _inspect(self) -> None:
        now = time.monotonic()
        for process in list(self.busy):
            if process not in self.busy or now - process.busy_since < _SLOW_CPU_SECONDS:
                continue
            process.measure()
            if process.request_cpu_seconds > MAX_CPU_SECONDS:
                limit = f"{MAX_CPU_SECONDS:g} s"
                process.close(InvalidRequest(f"The grammar took over {limit} to compile or apply."))
            elif now - process.busy_since > MAX_WAIT_SECONDS:
                reason = "Too many slow grammars are being compiled or applied."
                process.close(Overloaded(reason, "grammar"))
            elif process.request_cpu_seconds > _SLOW_CPU_SECONDS and process in self.busy:
                self._slow.add(process)
        self._share_cores()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_TIME_SLICE_SECONDS, self._inspect) if self.busy else None

    def _share_cores(self) -> None:
        by_service = sorted(self._slow, key=lambda process: process.request_cpu_seconds)
        for place, process in enumerate(by_service):
            process.set_paused(place >= self._slow_cores)

    async def _reap(self, program: "subprocess.Popen[bytes]") -> None:
        """Reaps it when it exits, and ends it and its forks with the event loop."""
        try:
            while program.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(1)
        except asyncio.CancelledError:
            for process in list(self.processes):
                process.close()
            with suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)
            program.wait()
            raise


def _start_program(channel: socket.socket) -> "subprocess.Popen[bytes]":
    with stop_signals_blocked():  # a worker that drains still has answers to finish
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "kvrelay.sampling.grammar.server", str(channel.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[channel.fileno()],
            env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},  # threads do not survive a fork
            process_group=0,
        )
