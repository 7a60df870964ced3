"""A `ServiceProcess` and the real `run_service`, around a service that does next to nothing."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kvrelay.engine import profiling
from kvrelay.process import child, heartbeat
from kvrelay.process.child import HANG_SECONDS, ServiceProcess
from tests.support.processes import free_ports, is_alive, wait_for

SERVICE = """
import asyncio, os, pathlib, sys, time
from kvrelay.process import service
from kvrelay.process.heartbeat import hang_check_paused

folder, draining = pathlib.Path(sys.argv[1]), asyncio.Event()
service.HEARTBEAT_SECONDS = 0.01

async def serve():
    service.start_heartbeats()
    (folder / str(os.getpid())).touch()
    while not (draining.is_set() and (folder / "finish").exists()):
        if draining.is_set():
            (folder / "draining").touch()
        if (folder / "pause").exists():
            with hang_check_paused():
                (folder / "paused").touch()
                while (folder / "pause").exists():
                    time.sleep(0.01)
        if (folder / "hang").exists():
            (folder / "hang").unlink()
            time.sleep(1000)
        until = time.process_time() + 0.02  # it is never idle
        while time.process_time() < until:
            pass
        await asyncio.sleep(0)

service.run_service("router", serve, draining)
"""
# A router's parent, with that service as its one process.
ROUTER_PARENT = """
import sys
from kvrelay.process import child
from kvrelay.config.settings import RouterSettings
from kvrelay_router.supervisor import run_supervisor

child.service_command = lambda _: [sys.executable, "-c", *sys.argv[3:]]
run_supervisor(RouterSettings(port=int(sys.argv[1]), grpc_port=int(sys.argv[2])))
"""


class Clock:
    """The supervisor's time, which passes only when a test says so."""

    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(heartbeat, "time", clock)
    monkeypatch.setattr(child, "time", clock)
    return clock


@pytest.fixture
def service(tmp_path, monkeypatch, clock):
    command = [sys.executable, "-c", SERVICE, str(tmp_path)]
    monkeypatch.setattr(child, "service_command", lambda _: command)
    service = ServiceProcess("router")
    yield service
    service.wait_or_kill(deadline=0)


def serving_process(folder):
    """Each run of the service leaves its id once."""
    (file,) = wait_for(lambda: list(folder.glob("[0-9]*")))
    file.unlink()
    return psutil.Process(int(file.name))


def let_work(process):
    """Until its loop has gone round a few times, or it has ended."""
    used = sum(process.cpu_times()[:2])
    wait_for(lambda: not is_alive(process) or sum(process.cpu_times()[:2]) > used + 0.15)


def poll_for(service, clock, seconds):
    """As a supervisor that has had no signal does."""
    for _ in range(int(seconds / 0.5)):
        clock.now += 0.5
        if ending := service.ending():
            return ending
        service.drain_if_requested()
    return None


@pytest.mark.parametrize("cause", ["blocked loop", "SIGSTOP"])
def test_a_service_that_hangs_is_killed_and_replaced(service, clock, tmp_path, cause):
    process = serving_process(tmp_path)
    if cause == "SIGSTOP":
        process.suspend()
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
    else:
        (tmp_path / "hang").touch()
        wait_for(lambda: not (tmp_path / "hang").exists())
    assert poll_for(service, clock, HANG_SECONDS - 1) is None
    ending = poll_for(service, clock, 2) or wait_for(service.ending)
    assert ending == "A router process hung for 30 s, and was killed."
    assert not is_alive(process)

    service.plan_restart()
    service.restart_if_due()
    assert poll_for(service, clock, 10 * HANG_SECONDS) is None  # it is loading
    assert is_alive(serving_process(tmp_path))


def test_a_service_that_is_only_busy_is_not_killed(service, clock, tmp_path):
    process = serving_process(tmp_path)
    for _ in range(3):
        assert poll_for(service, clock, HANG_SECONDS - 1) is None
        let_work(process)
    assert is_alive(process)


def test_the_hang_check_pauses_only_for_its_block(service, clock, tmp_path):
    process = serving_process(tmp_path)
    (tmp_path / "pause").touch()
    wait_for((tmp_path / "paused").exists)
    assert poll_for(service, clock, 10 * HANG_SECONDS) is None
    (tmp_path / "hang").touch()
    (tmp_path / "pause").unlink()
    wait_for(lambda: not (tmp_path / "hang").exists() or not is_alive(process))
    assert not (tmp_path / "hang").exists()
    assert "hung" in (poll_for(service, clock, HANG_SECONDS + 1) or wait_for(service.ending))


async def test_a_worker_is_not_taken_for_hung_while_torch_finishes_a_profile(
    clock, tmp_path, monkeypatch
):
    monitor, silences = heartbeat.HeartbeatMonitor(), []
    monkeypatch.setattr(heartbeat, "_pipe", lambda: monitor.writer)
    heartbeat.send_heartbeat()
    monitor.poll()

    def slowly(method):
        def call(*arguments):
            clock.now += 1
            monitor.poll()
            silences.append(monitor.silent_seconds)
            return method(*arguments)

        return call

    for name in ("stop", "export_chrome_trace"):
        monkeypatch.setattr(profiling.profile, name, slowly(getattr(profiling.profile, name)))
    with contextlib.closing(monitor), ThreadPoolExecutor(1) as thread:
        profiler = profiling.StepProfiler(thread, torch.device("cpu"))
        await profiler.start(tmp_path / "trace.json.gz", steps=1, record_shapes=False)
        assert (await profiler.stop()).exists()
    assert silences == [0, 0]


def test_a_machine_that_was_suspended_as_a_whole_loses_no_service(service, clock, tmp_path):
    process = serving_process(tmp_path)
    process.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
    service.ending()
    clock.now += 3600
    assert poll_for(service, clock, 5) is None  # the supervisor wakes first
    process.resume()
    service.ask_to_drain()
    wait_for((tmp_path / "draining").exists)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signalled_service_drains_only_when_its_supervisor_says(service, clock, tmp_path, number):
    process = serving_process(tmp_path)
    process.send_signal(number)
    let_work(process)
    assert poll_for(service, clock, child.SIGNAL_SPREAD_SECONDS) is None
    let_work(process)
    assert not (tmp_path / "draining").exists()

    assert poll_for(service, clock, 1) is None
    wait_for((tmp_path / "draining").exists)
    (tmp_path / "finish").touch()
    assert wait_for(service.ending) == "A router process ended (exit status 0)."


def test_a_second_sigterm_stops_a_draining_service_at_once(service, clock, tmp_path):
    process = serving_process(tmp_path)
    service.ask_to_drain()
    wait_for((tmp_path / "draining").exists)
    for _ in range(2):
        assert is_alive(process)
        process.terminate()
        let_work(process)
    wait_for(lambda: not is_alive(process), seconds=20)  # --drain-timeout is longer


def test_a_routers_parent_is_not_taken_for_hung_while_it_drains(clock, tmp_path, monkeypatch):
    with free_ports(2) as ports:
        command = [sys.executable, "-c", ROUTER_PARENT, *map(str, ports), SERVICE, str(tmp_path)]
    monkeypatch.setattr(child, "service_command", lambda _: command)
    parent = ServiceProcess("router")
    try:
        serving_process(tmp_path)
        parent.ask_to_drain()
        wait_for((tmp_path / "draining").exists)
        for _ in range(3):
            assert poll_for(parent, clock, HANG_SECONDS - 1) is None
            wait_for(lambda: parent.ending() or not parent._monitor.silent_seconds, seconds=20)
        (tmp_path / "finish").touch()
        assert wait_for(parent.ending) == "A router process ended (exit status 0)."
    finally:
        parent.wait_or_kill(deadline=0)
