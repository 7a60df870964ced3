"""A router of several processes: this one reserves the ports, and restarts the others."""

import contextlib
import logging
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from kvrelay.config.settings import DrainSettings, LogSettings, RouterSettings, handed_over
from kvrelay.core.addresses import reserve_shared_port
from kvrelay.errors import SetupError
from kvrelay.process.child import ServiceProcess, report_failure
from kvrelay.process.heartbeat import send_heartbeat
from kvrelay.process.scratch import scratch_folder
from kvrelay.process.signals import StopRequest
from kvrelay.telemetry.logs import configure_logging
from kvrelay_router.runtime.siblings import SOCKET_VARIABLE

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SOCKET_PATH_BYTES = 107
_STOP_SECONDS = 4  # less than `kvrelay serve` gives this process


def run_supervisor(settings: RouterSettings) -> NoReturn:
    configure_logging("router", handed_over(LogSettings))
    try:
        _supervise(settings, StopRequest.listening())
    except SetupError as error:
        report_failure(error)
        sys.exit(1)
    sys.exit(0)


def _supervise(settings: RouterSettings, stop: StopRequest) -> None:
    with contextlib.ExitStack() as stack:
        for port, flag in ((settings.port, "--port"), (settings.rpc_port, "--grpc-port")):
            stack.enter_context(reserve_shared_port(settings.host, port, flag))
        folder = stack.enter_context(scratch_folder())
        if len(bytes(folder / str(settings.router_processes))) > _SOCKET_PATH_BYTES:
            raise SetupError(f"{folder} is too long a path for sockets: set a shorter TMPDIR.")
        processes: dict[Path, ServiceProcess] = {}
        stack.callback(_stop, processes)
        for number in range(settings.router_processes):
            socket_path = folder / str(number)
            environment = {**os.environ, SOCKET_VARIABLE: str(socket_path)}
            processes[socket_path] = ServiceProcess("router", environment=environment)
        _keep_running(processes, stop)
        _drain(list(processes.values()), stop)


def _keep_running(processes: dict[Path, ServiceProcess], stop: StopRequest) -> None:
    have_served: set[Path] = set()
    while not stop.is_made:
        for socket_path, process in processes.items():
            ending = process.ending()
            if socket_path.exists():
                have_served.add(socket_path)
            if ending and socket_path not in have_served:
                raise SetupError(ending)  # starting it again would only fail again
            if ending:
                log.warning("%s Restarting it.", ending)
                socket_path.unlink(missing_ok=True)
                process.plan_restart()
            process.restart_if_due()
            if not stop.is_signalled:
                process.drain_if_requested()
        send_heartbeat()
        time.sleep(_POLL_SECONDS)


def _drain(processes: list[ServiceProcess], stop: StopRequest) -> None:
    deadline = time.monotonic() + handed_over(DrainSettings).drain_timeout + _STOP_SECONDS
    for process in processes:
        process.ask_to_drain()
    while processes and not stop.is_urgent and time.monotonic() < deadline:
        processes = [each for each in processes if each.is_running and not each.ending()]
        send_heartbeat()
        time.sleep(_POLL_SECONDS)


def _stop(processes: dict[Path, ServiceProcess]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes.values():
        process.ask_to_stop()
    for process in processes.values():
        process.wait_or_kill(deadline)
