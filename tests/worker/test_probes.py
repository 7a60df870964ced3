"""What a worker tells an orchestrator: that it lives, and whether it can serve the fleet."""

import asyncio
import contextlib
import socket

import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import CollectorRegistry

from kvrelay.config.settings import (
    EngineSettings,
    GpuSettings,
    ModelSettings,
    TransferSettings,
    WorkerSettings,
)
from kvrelay.errors import InvalidRequest
from kvrelay.rpc.channels import open_channel
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.worker import metrics
from kvrelay.worker.main import listening_worker
from kvrelay.worker.metrics_port import MetricsPort
from kvrelay_decode.service import DECODE
from tests.support.in_process import in_background, routed, until
from tests.support.processes import free_ports


def status_of(port, path):
    url = f"http://127.0.0.1:{port}{path}"
    return httpx.get(url, trust_env=False, timeout=30, verify=False).status_code


@contextlib.asynccontextmanager
async def probed_worker(model, draining=None):
    engine = EngineSettings(max_total_tokens=4096)
    groups = ModelSettings(str(model)), engine, GpuSettings(), TransferSettings("grpc")
    with free_ports(1) as (port,):
        settings = WorkerSettings("127.0.0.1", metrics_port=port)
        async with (
            listening_worker(DECODE, *groups, settings, draining) as worker,
            in_background(worker.run()),
        ):
            yield worker, port


async def test_a_worker_is_ready_only_with_the_fleets_weights(tiny_model, newer_model):
    async def becomes(ready):
        wanted = health_pb2.HealthCheckResponse.ServingStatus.Value(
            "SERVING" if ready else "NOT_SERVING"
        )
        async with open_channel(worker.address) as channel, asyncio.timeout(60):
            health = health_pb2_grpc.HealthStub(channel)
            async for response in health.Watch(health_pb2.HealthCheckRequest(service="readiness")):
                if response.status == wanted:
                    break
            alive = await health.Check(health_pb2.HealthCheckRequest())
        assert alive.status == alive.SERVING
        statuses = [await asyncio.to_thread(status_of, port, x) for x in ("/health", "/ready")]
        assert statuses == [200, 200 if ready else 503]

    async def fail(*arguments):
        raise InvalidRequest("Its files are missing.")

    draining = asyncio.Event()
    async with probed_worker(tiny_model, draining) as (worker, port):
        await becomes(ready=False)
        async with routed(None, worker):
            await becomes(ready=True)

            weights = worker.engine.weights
            newer = pb.WeightsSource(
                path=str(newer_model), replaces=[worker.description.startup_weights]
            )
            newer.id = await weights.check(newer.path, "")
            swap, weights.swap = weights.swap, fail
            worker.reconciler.adopt(pb.DesiredState(epoch=1, weights=newer))
            await until(lambda: worker.reconciler.problem)
            await becomes(ready=False)
            weights.swap = swap
            await becomes(ready=True)

            draining.set()
            await becomes(ready=False)


async def test_a_stuck_event_loop_fails_the_liveness_probe(tiny_model, monkeypatch):
    monkeypatch.setattr(metrics, "SILENCE_SECONDS", 0.05)
    async with probed_worker(tiny_model) as (_, port):
        assert status_of(port, "/health") == 503  # this very call blocks the loop


def test_idle_connections_do_not_keep_a_probe_out():
    port = MetricsPort("127.0.0.1", 0, CollectorRegistry(), lambda: True)
    with port, contextlib.ExitStack() as stack:
        stack.callback(port.shutdown)
        address = ("127.0.0.1", port.server_port)
        idle = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(40)]
        assert status_of(port.server_port, "/health") == 200
        assert idle[0].recv(1) == b""
