"""Runs checks in other processes. A bad memory access spoils a CUDA context for good and a bad
kernel may never return, so a process is replaced after any failure. Side by side, the processes
also compile their kernels at the same time."""

import multiprocessing
import queue
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

Status = Literal["ok", "FAILED", "skipped"]


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], Any]  # fails by raising
    skip: str | None = None  # why it cannot run here
    spoils_process: bool = False


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Status
    detail: Any  # what the check returned, why it failed, or why it was skipped
    seconds: float = 0.0


def run_checks(
    checks: Sequence[Check], processes: int, seconds: float, prepare: Callable[[], object]
) -> Iterator[Outcome]:
    """Outcomes as they come. A check that has not ended `seconds` from now fails."""
    deadline = time.monotonic() + seconds
    waiting = deque(checks)
    outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()

    def work() -> None:
        process = _Process(prepare)
        try:
            while True:
                try:
                    check = waiting.popleft()
                except IndexError:
                    return
                outcomes.put(process.run(check, deadline))
        finally:
            process.end()

    with ThreadPoolExecutor(processes) as threads:
        for _ in range(processes):
            threads.submit(work)
        try:
            for _ in checks:
                yield outcomes.get()
        finally:
            waiting.clear()


class _Process:
    """Started when a check needs it."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self._prepare = prepare
        self._running: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def run(self, check: Check, deadline: float) -> Outcome:
        started = time.monotonic()
        if check.skip:
            return Outcome(check.name, "skipped", check.skip)
        if started >= deadline:
            return Outcome(check.name, "FAILED", "No time was left for it: raise --minutes.")
        status: Status = "FAILED"
        try:
            _, pipe = self._running = self._running or self._start()
            pipe.send(check.run)
            if pipe.poll(deadline - started):
                status, detail = pipe.recv()
            else:
                detail = "It had not ended when the time ran out: raise --minutes, or it hangs."
        except (EOFError, ConnectionError):
            detail = f"Its process ended with status {self.end()}."
        except Exception:
            detail = traceback.format_exc()
        if status == "FAILED" or check.spoils_process:
            self.end()
        return Outcome(check.name, status, detail, time.monotonic() - started)

    def end(self) -> int | None:
        if self._running is None:
            return None
        (process, pipe), self._running = self._running, None
        process.kill()
        process.join()
        pipe.close()
        return process.exitcode

    def _start(self) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._prepare))
        process.start()
        theirs.close()
        return process, ours


def _serve(pipe: Connection, prepare: Callable[[], object]) -> None:
    prepare()
    while True:
        run = pipe.recv()
        try:
            pipe.send(("ok", run()))
        except Exception:
            pipe.send(("FAILED", traceback.format_exc()))
