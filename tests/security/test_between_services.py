"""The cluster token and TLS, on real workers in this process."""

import asyncio
import dataclasses
import re
import ssl

import grpc
import httpx
import pytest
from prometheus_client import CollectorRegistry, ProcessCollector

from kvrelay.client.connection import Connection
from kvrelay.config.settings import FleetSettings, RouterSettings, SecuritySettings
from kvrelay.rpc.channels import open_channel
from kvrelay.rpc.server import GrpcServer
from kvrelay.worker.metrics_port import MetricsPort
from kvrelay_decode.service import DECODE
from kvrelay_prefill.service import PREFILL
from kvrelay_router.dispatch.dispatcher import Dispatcher
from kvrelay_router.workers.registry import WorkerRegistry
from tests.support.in_process import in_background, in_process_cluster, running_worker
from tests.support.security import REFLECTION, every_method, handing_over, status_of
from tests.support.tiny_models import random_tokens

TOKEN = "the-cluster-token"
HEALTH = "/grpc.health.v1.Health/Check"
NAME = "workers.example"


def with_tls(files, **more):
    return SecuritySettings(**{**dataclasses.asdict(files), "tls_server_name": NAME, **more})


async def health_status(address, settings):
    with handing_over(settings):
        async with open_channel(address) as channel:
            return await status_of(channel, HEALTH, message=b"")


@pytest.mark.parametrize("role", [PREFILL, DECODE], ids=["prefill", "decode"])
async def test_a_worker_refuses_every_call_without_the_token(tiny_model, role):
    with handing_over(SecuritySettings(TOKEN, metrics_key="scraper")):
        async with (
            running_worker(role, tiny_model) as worker,
            grpc.aio.insecure_channel(worker.address, [("grpc.enable_http_proxy", 0)]) as channel,
        ):
            assert "/kvrelay.v1.KvTransfer/ReadPages" in every_method()
            for method in (*every_method(), REFLECTION):
                for secret in (None, TOKEN[:-1], "scraper"):
                    code = await status_of(channel, method, secret)
                    assert code == grpc.StatusCode.UNAUTHENTICATED, method
            assert await status_of(channel, HEALTH, message=b"") == grpc.StatusCode.OK
            status = "/kvrelay.v1.Worker/GetStatus"
            assert await status_of(channel, status, TOKEN, b"") == grpc.StatusCode.OK


async def test_pages_travel_under_a_token_and_mutual_tls(tiny_model, authority):
    with handing_over(with_tls(authority.issue(NAME), cluster_token=TOKEN)):
        async with in_process_cluster(tiny_model) as cluster:
            answer = await cluster.generate(random_tokens(50, seed=0))
    assert (answer.route.transferred_tokens, len(answer.tokens)) == (49, 8)


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"cluster_token": "other"}, "token is wrong: give every service the same --cluster-token"),
        ({"cluster_token": None}, "token is missing"),
        ({"tls_server_name": None}, "(?i)hostname|peer name"),
    ],
)
async def test_a_router_says_why_it_cannot_use_a_worker(tiny_model, authority, mistake, reason):
    right = with_tls(authority.issue(NAME), cluster_token=TOKEN)
    with handing_over(right):
        async with running_worker(DECODE, tiny_model) as worker:
            with handing_over(dataclasses.replace(right, **mistake)):
                fleet = WorkerRegistry(FleetSettings("", worker.address))
                core = Dispatcher(fleet, RouterSettings())
                async with in_background(fleet.follow()), asyncio.timeout(30):
                    while not any(re.search(reason, each.reason) for each in await core.workers()):  # noqa: ASYNC110
                        await asyncio.sleep(0.01)
                    assert not core.is_ready


@pytest.mark.parametrize("mutual", [True, False])
async def test_who_can_connect_under_tls(authority, stranger, mutual):
    own = authority.issue(NAME)
    settings = with_tls(own) if mutual else with_tls(own, tls_ca=None)
    with handing_over(settings):
        server = GrpcServer("127.0.0.1", 0, [])
    await server.start(serving=True)
    address, ok = f"127.0.0.1:{server.port}", grpc.StatusCode.OK
    try:
        assert await health_status(address, settings) == ok
        assert await health_status(address, with_tls(authority.issue("router.example"))) == ok
        assert await health_status(address, SecuritySettings()) != ok
        foreign = stranger.issue(NAME)
        assert await health_status(address, with_tls(foreign)) != ok  # it distrusts the server
        for files in ({}, {"tls_cert": foreign.tls_cert, "tls_key": foreign.tls_key}):
            trusting = Connection(address, {"tls_ca": own.tls_ca, "tls_server_name": NAME, **files})
            async with trusting.asyncio_channel() as channel:
                assert (await status_of(channel, HEALTH, message=b"") == ok) != mutual
    finally:
        await server.stop()


def test_a_workers_metrics_take_the_metrics_key_or_the_token(authority):
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    with handing_over(with_tls(authority.issue("127.0.0.1"), cluster_token=TOKEN, metrics_key="m")):
        port = MetricsPort("127.0.0.1", 0, registry, lambda: True)
    trust = ssl.create_default_context(cafile=authority.path)
    with port, httpx.Client(verify=trust, trust_env=False, timeout=30) as http:
        url = f"https://127.0.0.1:{port.server_port}/metrics"
        with pytest.raises(httpx.TransportError):
            http.get(url.replace("https", "http"))
        assert http.get(url).status_code == 401
        health = http.get(url.replace("/metrics", "/health"))
        assert (health.status_code, health.text) == (200, "")
        for key, allowed in ((TOKEN, True), ("m", True), ("wrong", False)):
            answer = http.get(url, headers={"Authorization": f"Bearer {key}"})
            assert ("process_cpu_seconds_total" in answer.text) == allowed
        port.shutdown()
