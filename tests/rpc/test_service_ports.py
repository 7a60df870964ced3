"""The bounds on connections and calls at a gRPC port, and at a worker's metrics port."""

import asyncio
import contextlib
import logging
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from prometheus_client import CollectorRegistry

from kvrelay.rpc import call_limit, connection_limits, idle_connections
from kvrelay.rpc import server as grpc_server
from kvrelay.rpc.connection_limits import MAX_HEADER_BYTES
from kvrelay.rpc.server import GrpcServer, PortSecurity
from kvrelay.worker import metrics_port
from tests.router.entrypoints.http.test_connections import keep_sending, rest_of
from tests.router.harness import until

CHECK = health_pb2.HealthCheckRequest()
# The client's preface, empty settings, and the acknowledgement of the server's.
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex(
    "000000040000000000000000040100000000"
)


class HeldService:
    def __init__(self):
        self.running = 0
        self.release = asyncio.Event()

    async def answer(self, request, context):
        self.running += 1
        await self.release.wait()
        return b"done"


@contextlib.asynccontextmanager
async def public_port():
    server, held = (
        GrpcServer("127.0.0.1", 0, [], security=PortSecurity(lambda *_: None, None)),
        HeldService(),
    )
    methods = {"Held": grpc.unary_unary_rpc_method_handler(held.answer)}
    server.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("T", methods)])
    await server.start(serving=True)
    try:
        async with asyncio.timeout(20):
            yield server, held
    finally:
        await server.stop()


def channel_to(server):
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
    ]
    return grpc.aio.insecure_channel(f"127.0.0.1:{server.port}", options)


@contextlib.asynccontextmanager
async def connection_to(port, data=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(data)
        yield reader, writer


async def ending_of(stream):
    with contextlib.suppress(grpc.aio.AioRpcError):
        while await stream.read() is not grpc.aio.EOF:
            pass
    return await stream.code()


async def test_grpc_metadata_has_one_exact_limit():
    async with public_port() as (server, _), channel_to(server) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for _ in range(10):
            await check(CHECK, metadata=[("large", "a" * (MAX_HEADER_BYTES - 1000))])
        call = check(CHECK, metadata=[("large", "a" * MAX_HEADER_BYTES)])
        assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("limit", "sent"), [("HEADER_SECONDS", b"PRI * HT"), ("IDLE_SECONDS", HTTP2_GREETING)]
)
async def test_a_stalled_or_idle_grpc_connection_is_sent_away(monkeypatch, limit, sent):
    monkeypatch.setattr(grpc_server, limit, 0.2)
    async with public_port() as (server, _), connection_to(server.port, sent) as (reader, _):
        goodbye = 7  # the type of a GOAWAY frame
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while (frame := await reader.readexactly(9))[3] != goodbye:
                await reader.readexactly(int.from_bytes(frame[:3]))


@pytest.mark.parametrize("sent", [b"", HTTP2_GREETING], ids=["nothing", "greeting"])
async def test_idle_grpc_connections_make_room_and_a_silent_call_stays(monkeypatch, caplog, sent):
    monkeypatch.setattr(connection_limits, "MAX_CONNECTIONS", 16)
    monkeypatch.setattr(idle_connections, "CHECK_SECONDS", 0.05)
    async with public_port() as (server, held), contextlib.AsyncExitStack() as stack:
        oldest = await stack.enter_async_context(channel_to(server))
        call = oldest.unary_unary("/T/Held")(b"")
        await until(lambda: held.running)
        idle = [
            await stack.enter_async_context(connection_to(server.port, sent)) for _ in range(40)
        ]
        closings = [asyncio.create_task(rest_of(reader)) for reader, _ in idle]
        await until(lambda: sum(not each.done() for each in closings) < 12)
        probe = await stack.enter_async_context(channel_to(server))
        await health_pb2_grpc.HealthStub(probe).Check(CHECK, wait_for_ready=True)
        held.release.set()
        assert await call == b"done"
    (warning,) = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert "gRPC port is near its limit of 16 connections" in warning


async def test_open_calls_are_bounded_and_never_keep_a_probe_out(monkeypatch):
    monkeypatch.setattr(call_limit, "MAX_CALLS", 4)
    monkeypatch.setattr(call_limit, "MAX_HEALTH_CALLS", 4)
    async with public_port() as (server, held), channel_to(server) as channel:
        health, method = health_pb2_grpc.HealthStub(channel), channel.unary_unary("/T/Held")
        calls = [method(b"") for _ in range(4)]
        await until(lambda: held.running == 4)
        assert await method(b"").code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        watches = []
        for _ in range(4):
            watches.append(health.Watch(CHECK))
            await watches[-1].read()
        await health.Check(CHECK)
        assert await ending_of(watches[0]) == grpc.StatusCode.UNAVAILABLE
        assert not watches[1].done()
        held.release.set()
        assert await asyncio.gather(*calls) == [b"done"] * 4
        assert await method(b"") == b"done"


async def test_finishing_waits_for_calls_and_not_for_health_watches():
    async with public_port() as (server, held), channel_to(server) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(CHECK)
        await watch.read()
        call = channel.unary_unary("/T/Held")(b"")
        await until(lambda: held.running)
        finishing = asyncio.create_task(server.finish_calls())
        assert await ending_of(watch) == grpc.StatusCode.UNAVAILABLE
        assert not finishing.done()
        held.release.set()
        assert await call == b"done"
        await finishing


async def test_finishing_does_not_wait_for_a_tool_that_keeps_reflection_open():
    async with public_port() as (server, _), channel_to(server) as channel:
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo()
        await call.write(reflection_pb2.ServerReflectionRequest(list_services=""))
        assert (await call.read()).list_services_response.service
        await asyncio.wait_for(server.finish_calls(), 20)
        assert await ending_of(call) == grpc.StatusCode.UNAVAILABLE


@pytest.fixture
def scraped():
    with metrics_port.MetricsPort("127.0.0.1", 0, CollectorRegistry(), lambda: True) as port:
        yield port.server_port
        port.shutdown()


@pytest.mark.parametrize(("lines", "status"), [(3, b"200"), (4, b"431")])
def test_the_metrics_port_limits_the_size_of_headers(scraped, lines, status):
    header = b"X-Large: " + b"a" * (MAX_HEADER_BYTES // 4) + b"\r\n"
    with socket.create_connection(("127.0.0.1", scraped), 20) as client:
        client.sendall(b"GET /health HTTP/1.1\r\n" + header * lines + b"\r\n")
        assert client.recv(100).split()[1] == status


async def test_the_metrics_port_closes_a_connection_that_drips(scraped, monkeypatch):
    monkeypatch.setattr(metrics_port, "HEADER_SECONDS", 0.1)
    async with asyncio.timeout(20), connection_to(scraped, b"GET /") as (reader, writer):
        await keep_sending(writer, b"a")
        assert await rest_of(reader) == b""
