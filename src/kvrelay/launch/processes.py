"""A service as a child process that cannot outlive its launcher."""

import functools
import logging
import os
import signal
import subprocess
import sys
import time
from typing import Any, Protocol

from kvrelay.errors import SetupError
from kvrelay.launch.lifetime import die_with_parent
from kvrelay.launch.signals import stop_without_draining
from kvrelay.settings import REPORT_VARIABLE, environment_with

log = logging.getLogger(__name__)

_REPORT_BYTES = 4096
_STEADY_SECONDS = 30  # a process that lived this long is restarted at once
_LONGEST_DELAY_SECONDS = 8


def service_command(service: str) -> list[str]:
    # -P: a folder named like one of our imports, in the user's directory, must not shadow it.
    return [sys.executable, "-P", "-m", f"kvrelay_{service}"]


def report_failure(error: SetupError) -> None:
    """For a service that cannot start: to its launcher if it has one, else to the log."""
    if report := os.environ.get(REPORT_VARIABLE):
        os.write(int(report), str(error).encode())
    else:
        log.error("%s", error)


class Supervised(Protocol):
    """A service that a launcher polls: a `ServiceProcess`, or a worker on Ray."""

    service: str

    def ending(self) -> str | None: ...
    def plan_restart(self) -> None: ...
    def restart_if_due(self) -> None: ...
    def ask_to_stop(self) -> None: ...
    def wait_or_kill(self, deadline: float) -> None: ...


class ServiceProcess:
    def __init__(
        self, service: str, *settings: Any, environment: dict[str, str] | None = None
    ) -> None:
        """An `environment` that already holds the service's settings takes their place."""
        self.service = service
        self._report = os.memfd_create("report")
        self._environment = environment or environment_with(*settings)
        self._environment[REPORT_VARIABLE] = str(self._report)
        self._delay = 0.0
        self._restart_at: float | None = None
        self._start()

    def ending(self) -> str | None:
        """A sentence on why it ended, if it has and no restart is planned yet."""
        status = self._process.poll()
        if status is None or self._restart_at is not None:
            return None
        if report := os.pread(self._report, _REPORT_BYTES, 0):
            return report.decode(errors="replace")
        if status == -signal.SIGKILL:
            return f"A {self.service} process was killed, perhaps for lack of memory."
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"A {self.service} process ended ({cause})."

    def plan_restart(self) -> None:
        """At once, and then ever later while it keeps dying young."""
        now = time.monotonic()
        if now - self._started_at > _STEADY_SECONDS:
            self._delay = 0
        self._restart_at = now + self._delay
        self._delay = min(max(0.5, 2 * self._delay), _LONGEST_DELAY_SECONDS)

    def restart_if_due(self) -> None:
        if self._restart_at is not None and time.monotonic() >= self._restart_at:
            self._restart_at = None
            self._start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask_to_drain(self) -> None:
        self._process.terminate()

    def ask_to_stop(self) -> None:
        stop_without_draining(self._process)

    def wait_or_kill(self, deadline: float) -> None:
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        os.ftruncate(self._report, 0)
        os.lseek(self._report, 0, os.SEEK_SET)
        self._started_at = time.monotonic()
        self._process = subprocess.Popen(
            service_command(self.service),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[self._report],
            process_group=0,  # Ctrl-C reaches only the launcher, which stops us in order
            preexec_fn=functools.partial(die_with_parent, os.getpid()),
        )
