"""A router of several processes: this one holds the ports, and keeps the others running."""

import contextlib
import logging
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from kvrelay.addresses import reserve_shared_port
from kvrelay.errors import SetupError
from kvrelay.launch.processes import ServiceProcess, report_failure
from kvrelay.launch.signals import StopRequest
from kvrelay.logs import configure_logging
from kvrelay.settings import DrainSettings, LogSettings, RouterSettings, handed_over
from kvrelay_router.siblings import PLACE_VARIABLE

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SOCKET_PATH_BYTES = 107
_STOP_SECONDS = 4  # less than `kvrelay serve` gives this process


def run_supervisor(settings: RouterSettings) -> NoReturn:
    configure_logging("router", handed_over(LogSettings))
    try:
        _supervise(settings, StopRequest())
    except SetupError as error:
        report_failure(error)
        sys.exit(1)
    sys.exit(0)


def _supervise(settings: RouterSettings, stop: StopRequest) -> None:
    with contextlib.ExitStack() as stack:
        for port, flag in ((settings.port, "--port"), (settings.rpc_port, "--grpc-port")):
            stack.enter_context(reserve_shared_port(settings.host, port, flag))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvrelay-")))
        if len(bytes(folder / str(settings.router_processes))) > _SOCKET_PATH_BYTES:
            raise SetupError(f"{folder} is too long a path for sockets: set a shorter TMPDIR.")
        processes: dict[Path, ServiceProcess] = {}
        stack.callback(_stop, processes)
        for number in range(settings.router_processes):
            place = folder / str(number)
            environment = {**os.environ, PLACE_VARIABLE: str(place)}
            processes[place] = ServiceProcess("router", environment=environment)
        _keep_running(processes, stop)
        _drain(list(processes.values()), stop)


def _keep_running(processes: dict[Path, ServiceProcess], stop: StopRequest) -> None:
    have_served: set[Path] = set()
    while not stop.is_made:
        for place, process in processes.items():
            ending = process.ending()
            if place.exists():
                have_served.add(place)
            if ending and place not in have_served:
                raise SetupError(ending)  # starting it again would only fail again
            if ending:
                log.warning("%s Restarting it.", ending)
                place.unlink(missing_ok=True)
                process.plan_restart()
            process.restart_if_due()
        time.sleep(_POLL_SECONDS)


def _drain(processes: list[ServiceProcess], stop: StopRequest) -> None:
    deadline = time.monotonic() + handed_over(DrainSettings).drain_timeout + _STOP_SECONDS
    for process in processes:
        process.ask_to_drain()
    while any(each.is_running for each in processes):
        if stop.is_urgent or time.monotonic() > deadline:
            return
        time.sleep(_POLL_SECONDS)


def _stop(processes: dict[Path, ServiceProcess]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes.values():
        process.ask_to_stop()
    for process in processes.values():
        process.wait_or_kill(deadline)
