"""What every service process does alike: a gRPC server, channels to peers, start and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.addresses import bind_port, is_loopback, join_address
from kvrelay.channels import KEEPALIVE, MAX_MESSAGE_BYTES
from kvrelay.errors import SetupError
from kvrelay.launch.processes import report_failure
from kvrelay.logs import configure_logging
from kvrelay.partial_downloads import discard_partial_downloads
from kvrelay.security.grpc_guard import Admission, GrpcGuard, cluster_admission
from kvrelay.security.tls import PortTls, service_tls
from kvrelay.settings import (
    DrainSettings,
    LogSettings,
    SecuritySettings,
    handed_over,
)
from kvrelay.telemetry.collector import start_tracing
from kvrelay.telemetry.spans import tracer

log = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 0.5
_HEALTH_POLL_SECONDS = 0.2
# A step makes a few objects for each stream, which the next step frees. At Python's own threshold
# of 700 they are collected in between, and soon set off full collections.
_COLLECTOR_THRESHOLDS = (10_000, 3, 3)


@dataclass(frozen=True)
class Door:
    """Who gets into a gRPC server."""

    admit: Admission
    tls: PortTls | None


def cluster_door(host: str) -> Door:
    settings = handed_over(SecuritySettings)
    if not (is_loopback(host) or settings.cluster_token or settings.tls_ca):
        log.warning(
            "NO CLUSTER TOKEN: anyone who can reach %s can use this worker, read its cache and "
            "replace its weights. Set --cluster-token.",
            host or "this host",
        )
    tls = service_tls(settings)
    return Door(cluster_admission(settings.cluster_token), tls.internal_port() if tls else None)


class GrpcServer:
    """Listens at once, with standard health and reflection. Add servicers to `server`, then start.

    `services` are full names, such as "kvrelay.v1.Inference". Without a `door`, it is for the
    cluster's own services.
    """

    def __init__(
        self,
        host: str,
        port: int,
        services: Iterable[str],
        flag: str = "--port",
        max_request_bytes: int = MAX_MESSAGE_BYTES,
        door: Door | None = None,
        shares_port: bool = False,
        interceptors: Iterable[grpc.aio.ServerInterceptor] = (),
    ) -> None:
        keepalive = [] if door else KEEPALIVE
        door = door or cluster_door(host)
        self.server = grpc.aio.server(
            interceptors=[GrpcGuard(door.admit), *interceptors],
            options=[
                ("grpc.so_reuseport", int(shares_port)),  # by default any two servers silently do
                ("grpc.max_receive_message_length", max_request_bytes),
                *keepalive,
            ],
        )
        with bind_port(host, port, flag, shares_port) as reserved:
            self.port: int = reserved.getsockname()[1]
            address = join_address(host, self.port)
            if door.tls:
                self.server.add_secure_port(address, door.tls.for_grpc())
            else:
                self.server.add_insecure_port(address)
        self._services = list(services)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server
        )

    async def start(self, serving: bool) -> None:
        await self.set_serving(serving)
        await self.server.start()

    async def set_serving(self, serving: bool) -> None:
        for service in ("", *self._services):
            await self._set_health(service, serving)

    async def report_health(self, name: str, is_serving: Callable[[], bool]) -> None:
        """Keeps one more name of the health service up to date, until cancelled."""
        told = None
        while True:
            if (serving := is_serving()) != told:
                await self._set_health(name, serving)
                told = serving
            await asyncio.sleep(_HEALTH_POLL_SECONDS)

    async def _set_health(self, name: str, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        await self._health.set(name, states.SERVING if serving else states.NOT_SERVING)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self.server.stop(_STOP_GRACE_SECONDS)


def run_service(
    name: str,
    serve: Callable[[], Any],
    draining: asyncio.Event | None = None,
    hears_twice: bool = False,
) -> NoReturn:
    """The life of a service process: run the coroutine `serve()` until it ends or a signal comes.

    A first SIGTERM only sets `draining`, and gives `serve()` --drain-timeout to return.
    A second ends it, unless it `hears_twice`: from its parent, and from whoever signals them both.
    """
    configure_logging(name, handed_over(LogSettings))
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)

    async def traced() -> None:
        start_tracing(name, handed_over(LogSettings))
        await serve()

    async def run_and_exit() -> NoReturn:
        task = asyncio.create_task(traced())
        loop = asyncio.get_running_loop()

        def drain() -> None:
            if draining is None or (draining.is_set() and not hears_twice):
                task.cancel()
            elif not draining.is_set():
                draining.set()
                loop.call_later(handed_over(DrainSettings).drain_timeout, task.cancel)

        loop.add_signal_handler(signal.SIGTERM, drain)
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        status = 1
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await task
            status = 0
        except SetupError as error:
            report_failure(error)
        except Exception:
            log.exception("Stopping after an unexpected error.")
        tracer().close()
        discard_partial_downloads()
        # A thread may be inside a kernel, a download or a transfer, which cannot be interrupted.
        os._exit(status)

    uvloop.run(run_and_exit())
    raise AssertionError("run_and_exit returned")
