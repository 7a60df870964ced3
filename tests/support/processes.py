"""`kvrelay` commands as real processes."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from kvrelay.core.addresses import bind_port
from kvrelay.process.signals import stop_without_draining

KVRELAY = str(Path(sys.executable).with_name("kvrelay"))


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(0.02)
    return result


def is_alive(process):
    """A process shows as a zombie once its first thread ends, but listens until its last does."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def free_ports(count):
    """Ports that a server can listen on, and that the system gives nobody else meanwhile."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(bind_port("127.0.0.1", 0)) for _ in range(count)]
        yield [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def running(log_path, *arguments, env=None):
    with log_path.open("a") as log:
        command = [KVRELAY, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
    try:
        yield process
    finally:
        stop_without_draining(process)
        try:
            process.wait(20)
        finally:
            process.kill()
            print(log_path.read_text())  # pytest shows it on failure


class Served:
    def __init__(self, process, port, grpc_port, log_path):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.grpc_target = f"127.0.0.1:{grpc_port}"
        self.log_path = log_path
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def is_ready(self):
        assert self.process.poll() is None, self.log_path.read_text()
        try:
            return self.http.get("/ready").status_code == 200
        except httpx.TransportError:
            return False

    def workers(self):
        return self.http.get("/workers").json()["workers"]

    def worker(self, role):
        return next(worker for worker in self.workers() if worker["role"] == role)

    def wait_until_idle(self):
        """Fails unless every worker ends up with no request and no page in use."""

        def is_idle(worker):
            held = worker["pages"]["in_use"] + worker["pages"]["quarantined"]
            return worker["state"] == "ready" and not worker["running"] + worker["waiting"] + held

        wait_for(lambda: all(map(is_idle, self.workers())), seconds=60)


@contextlib.contextmanager
def serving(folder, *flags, command="serve", env=None):
    log_path = folder / f"{command}.log"
    with (
        free_ports(2) as (port, grpc_port),
        running(
            log_path, command, "--port", port, "--grpc-port", grpc_port, *flags, env=env
        ) as process,
    ):
        served = Served(process, port, grpc_port, log_path)
        with served.http:
            wait_for(served.is_ready, seconds=180)
            yield served
