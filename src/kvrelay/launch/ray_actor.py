"""What runs on a Ray node: an actor that keeps one worker process there.

The worker is the same program as anywhere else, so no request or page passes through Ray.
"""

import contextlib
import os
import time
from dataclasses import dataclass, field
from typing import Any

import ray

from kvrelay.config.settings import WorkerSettings
from kvrelay.core.addresses import bind_port, join_address
from kvrelay.process.child import ServiceProcess

_STOP_SECONDS = 3


@dataclass(frozen=True)
class ActorConfig:
    role: str
    settings: tuple[Any, ...]
    directory: str  # the launcher's, for relative paths
    variables: dict[str, str] = field(repr=False)  # set unless the node sets them
    home: str | None = None  # the user's HOME, which a private Ray replaces


@dataclass(frozen=True)
class ActorStatus:
    address: str
    ending: str | None  # why the worker process has ended, if it has since the last poll


class WorkerActor:
    def __init__(self, config: ActorConfig) -> None:
        with contextlib.suppress(OSError):  # only some clusters share their folders
            os.chdir(config.directory)
        for name, value in config.variables.items():
            os.environ.setdefault(name, value)
        if config.home:
            os.environ["HOME"] = config.home
        if not ray.get_gpu_ids():  # Ray then hides no GPU, and we would use another worker's
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        host = ray.util.get_node_ip_address()
        self._reserved = bind_port(host, 0)
        port = self._reserved.getsockname()[1]
        self._address = join_address(host, port)
        self._process = ServiceProcess(config.role, WorkerSettings(host, port), *config.settings)

    def poll(self, may_drain: bool) -> ActorStatus:
        """Also restarts a worker that has ended. `may_drain` is false during shutdown."""
        if ending := self._process.ending():
            self._process.plan_restart()
        self._process.restart_if_due()
        if may_drain:
            self._process.drain_if_requested()
        return ActorStatus(self._address, ending)

    def stop(self) -> None:
        self._process.ask_to_stop()
        self._process.wait_or_kill(time.monotonic() + _STOP_SECONDS)
