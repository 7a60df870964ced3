"""`Engine`: a client that starts its own cluster, in a child that cannot outlive this process."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import IO, Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.client.blocking import Client
from kvrelay.client.calls import DEFAULT_TIMEOUT
from kvrelay.client.connection import Connection, Credentials
from kvrelay.config.settings import REPORT_VARIABLE, SecuritySettings
from kvrelay.core.addresses import bind_port, join_address
from kvrelay.errors import SetupError
from kvrelay.process.signals import stop_without_draining
from kvrelay.rpc.tls import service_tls

_TRUE_WORDS = ("1", "true", "t", "yes", "y", "on")  # as the CLI reads a variable
_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_PROBE_SECONDS = 1
_SPAWN_SECONDS = 60
_STOP_SECONDS = 15


class Engine(Client):
    """Runs `kvrelay serve` on free ports, until it is closed, collected, or the program ends.

    `flags` are those of `serve`, as in `tp_size=2`. A bad one or a failed start raises
    `SetupError`. Other clients can reach the cluster at `target` (gRPC) and `url` (HTTP).
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        start_timeout: float = 1800,
        **flags: Any,
    ) -> None:
        if model is not None and "model_path" in flags:
            raise SetupError("model_path is another name for model: pass only one of them.")
        cluster = _LocalCluster({"model": model, **flags}, start_timeout)
        self._stop_cluster = weakref.finalize(self, cluster.stop)
        self.url = cluster.url
        super().__init__(cluster.target, timeout=timeout, **cluster.credentials)

    def close(self) -> None:
        """Cancels the calls in progress, and stops the cluster."""
        super().close()
        self._stop_cluster()

    def shutdown(self) -> None:
        """SGLang's name for `close`."""
        self.close()


class _LocalCluster:
    """A `kvrelay serve` process. It is ready to generate once this is constructed."""

    def __init__(self, flags: Mapping[str, Any], start_timeout: float) -> None:
        self._owner = os.getpid()
        host = str(flags.get("host") or _LOOPBACK)
        self.credentials = _credentials(flags)
        scheme = "https" if self.credentials.get("tls_ca") else "http"
        with contextlib.ExitStack() as starting:
            ports = {
                name: _reserve_port(host, flags, name, starting) for name in ("port", "grpc_port")
            }
            reachable = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host)
            self.url = f"{scheme}://{join_address(reachable, ports['port'])}"
            self.target = join_address(reachable, ports["grpc_port"])
            report = starting.enter_context(tempfile.TemporaryFile())
            self._launcher = _spawn({**flags, "host": host, **ports}, report)
            try:
                self._wait_until_ready(report, start_timeout)
            except BaseException:  # Ctrl-C too
                self.stop()
                raise

    def stop(self) -> None:
        if os.getpid() != self._owner:  # a forked copy of the program is exiting
            return
        stop_without_draining(self._launcher)
        try:
            self._launcher.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._launcher.kill()
            self._launcher.wait(_STOP_SECONDS)

    def _wait_until_ready(self, report: IO[bytes], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with Connection(self.target, self.credentials).blocking_channel() as channel:
            while not _is_serving(channel):
                if (status := self._launcher.poll()) is not None:
                    report.seek(0)
                    reason = report.read().decode(errors="replace")
                    raise SetupError(reason or f"The launcher ended with exit status {status}.")
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"The cluster was not ready within {seconds:g} s: raise start_timeout."
                    )
                time.sleep(_POLL_SECONDS)


def _credentials(flags: Mapping[str, Any]) -> Credentials:
    """The keys and TLS files for a cluster that starts with `flags` and this environment."""
    keys = flags.get("api_key")
    key = next(iter(keys), None) if isinstance(keys, list | tuple) else keys
    credentials = Credentials(api_key=key, admin_api_key=flags.get("admin_api_key"))
    internal_only = flags.get("tls_internal_only") or os.environ.get("KVRELAY_TLS_INTERNAL_ONLY")
    if str(internal_only).lower() in _TRUE_WORDS:
        return credentials
    files = {
        name: flags.get(name) or os.environ.get(f"KVRELAY_{name.upper()}")
        for name in ("tls_cert", "tls_key", "tls_ca")
    }
    given: dict[str, Any] = {name: str(path) for name, path in files.items() if path}
    settings = SecuritySettings(**given)
    if tls := service_tls(settings):
        credentials["tls_ca"] = settings.tls_ca or settings.tls_cert
        credentials["tls_cert"], credentials["tls_key"] = settings.tls_cert, settings.tls_key
        credentials["tls_server_name"] = tls.own_name
    return credentials


def _reserve_port(
    host: str, flags: Mapping[str, Any], name: str, stack: contextlib.ExitStack
) -> int:
    """Binds without listening: the router can take the port, and the OS gives it to nobody else.

    An explicit port is bound too, or a server already on it would be mistaken for ours.
    """
    flag = "--" + name.replace("_", "-")
    wanted = flags.get(name) or 0
    if not isinstance(wanted, int) or not 0 <= wanted <= 65535:
        raise SetupError(f"{flag} takes a number up to 65535, not {wanted!r}.")
    port: int = stack.enter_context(bind_port(host, wanted, flag)).getsockname()[1]
    return port


def _spawn(flags: Mapping[str, Any], report: IO[bytes]) -> subprocess.Popen[bytes]:
    """The kernel kills the launcher when the thread that started it ends, so that thread waits."""
    started: Future[subprocess.Popen[bytes]] = Future()

    def start_and_wait(flags_file: IO[str]) -> None:
        try:
            launcher = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvrelay.cli.engine_launcher", str(os.getpid())],
                env={
                    "KVRELAY_LOG_LEVEL": "warning",
                    **os.environ,
                    REPORT_VARIABLE: str(report.fileno()),
                },
                stdin=flags_file,
                pass_fds=[report.fileno()],
                process_group=0,  # Ctrl-C at a Python prompt must not stop the cluster
            )
        except OSError as error:
            started.set_exception(SetupError(f"The launcher cannot start: {error}."))
        else:
            started.set_result(launcher)
            launcher.wait()

    with tempfile.TemporaryFile("w+") as flags_file:
        json.dump(flags, flags_file, default=str)
        flags_file.seek(0)
        threading.Thread(target=start_and_wait, args=[flags_file], daemon=True).start()
        return started.result(_SPAWN_SECONDS)


def _is_serving(channel: grpc.Channel) -> bool:
    try:
        health = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS
        )
    except grpc.RpcError:
        return False
    return bool(health.status == health.SERVING)
