"""The bounds on one HTTP connection and on their number, with raw sockets on a service's loop."""

import asyncio
import contextlib
import json
import logging
import socket
import ssl
import tracemalloc
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
import pytest
import trustme
import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from kvrelay.rpc import connection_limits
from kvrelay.rpc.connection_limits import MAX_HEADER_BYTES
from kvrelay_router.entrypoints.http import connection
from kvrelay_router.entrypoints.http.server import serve_http
from tests.router.harness import until

GET = b"GET /health HTTP/1.1\r\nHost: x\r\n"
CHUNKED = b"POST /echo HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
LARGE_REPLY = bytes(32 * 2**20)  # more than the kernel's buffers take


@dataclass
class Server:
    port: int = 0
    client_tls: ssl.SSLContext | None = None
    release: asyncio.Event = field(default_factory=asyncio.Event)
    finish_replies: Callable | None = None
    started: int = 0
    hung_up: int = 0
    writers: list[asyncio.StreamWriter] = field(default_factory=list)

    async def app(self, scope, receive, send):
        self.started += 1
        request, reply = Request(scope, receive), {"path": scope["path"]}
        if scope["path"] == "/echo":
            try:
                reply["body"] = (await request.body()).decode()
            except ClientDisconnect:
                self.hung_up += 1
                return
            reply["headers"] = [name.decode() for name, _ in scope["headers"]]
        elif scope["path"] == "/held":
            await self.release.wait()
        elif scope["path"] == "/until-hang-up":
            while (await receive())["type"] != "http.disconnect":
                pass
            self.hung_up += 1
        elif scope["path"] == "/refused":
            headers = {"Connection": "close"} if scope["query_string"] else None
            await JSONResponse(reply, 413, headers)(scope, receive, send)
            return
        response = Response(LARGE_REPLY) if scope["path"] == "/large" else JSONResponse(reply)
        await response(scope, receive, send)

    async def connect(self, data=b"", shakes_hands=True):
        tls = self.client_tls if shakes_hands else None
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=tls)
        self.writers.append(writer)
        writer.write(data)
        return reader, writer

    def url(self, path):
        return f"{'https' if self.client_tls else 'http'}://127.0.0.1:{self.port}{path}"

    async def get(self, path):
        reader, _ = await self.connect(request_for(path))
        return (await reply_from(reader))[0]


def request_for(path):
    return f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode()


async def reply_from(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.partition(b"content-length: ")[2].split()[0])
    return int(head.split()[1]), json.loads(await reader.readexactly(length))


async def rest_of(reader):
    """What comes before the server closes the connection."""
    received = bytearray()
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(2**20):
            received += data
    return received


async def keep_sending(writer, data):
    with contextlib.suppress(ConnectionError):
        while not writer.is_closing():
            writer.write(data)
            await writer.drain()
            await asyncio.sleep(0.01)


@pytest.fixture(params=["http", "https"])
def run(request):
    """Runs a coroutine function with a `Server`."""
    server, server_tls = Server(), None
    if request.param == "https":
        authority, server_tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(server_tls)
        server.client_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(server.client_tls)

    async def serve(scenario):
        failures = []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: failures.append(error))
        listening = socket.create_server(("127.0.0.1", 0))
        server.port = listening.getsockname()[1]
        serving = serve_http(server.app, listening, server_tls)
        async with serving as server.finish_replies, asyncio.timeout(30):
            try:
                await scenario(server)
            finally:
                server.release.set()
                for writer in server.writers:
                    writer.transport.abort()
        assert not failures

    return lambda scenario: uvloop.run(serve(scenario))


@pytest.fixture
def at_most_16_connections(monkeypatch):
    monkeypatch.setattr(connection_limits, "MAX_CONNECTIONS", 16)
    monkeypatch.setattr(connection, "EVICTION_GRACE_SECONDS", 0.05)


@pytest.mark.parametrize(
    ("start", "piece", "status"),
    [
        (GET + b"X-Large: ", b"a", 431),
        (GET, b"a:b\r\n", 431),
        (GET + b"X-Padded:", b" ", 431),
        (b"", b"\r\n", 431),
        (b"GET /", b"a", 414),
        (CHUNKED + b"1;", b"a", 431),
        (CHUNKED + b"1\r\na\r\n0\r\nX-Trailer: ", b"a", 431),
        (CHUNKED + b"1\r\na\r\n0\r\n", b"a:b\r\n", 431),
    ],
    ids=["value", "fields", "spaces", "blank", "url", "extension", "trailer", "trailers"],
)
def test_endless_headers_are_refused_in_bounded_memory(run, start, piece, status):
    async def scenario(server):
        reader, writer = await server.connect(start)
        block = piece * (2**16 // len(piece))
        tracemalloc.start()
        try:
            for _ in range(256):  # all of it before reading, as most clients do
                writer.write(block)
                await writer.drain()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        code, body = await reply_from(reader)
        assert (code, body["error"]["code"]) == (status, status)
        assert str(MAX_HEADER_BYTES) in body["error"]["message"]
        assert peak < 4 * 2**20
        assert await server.get("/health") == 200

    run(scenario)


def test_the_limit_on_headers_is_for_each_request(run):
    async def scenario(server):
        reader, writer = await server.connect()
        for spare, status in ((100, 200), (100, 200), (100, 200), (0, 431)):
            writer.write(GET + b"Cookie: " + b"a" * (MAX_HEADER_BYTES - spare) + b"\r\n\r\n")
            assert (await reply_from(reader))[0] == status

    run(scenario)


def test_unfinished_headers_are_closed_after_their_time(run, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.5)

    async def scenario(server):
        silent, _ = await server.connect(shakes_hands=False)
        half, _ = await server.connect(GET)
        dripping, writer = await server.connect(GET + b"\r\n" + GET + b"X-Slow: ")
        await keep_sending(writer, b"a")
        assert await rest_of(silent) == b""
        assert (await reply_from(half))[0] == 408
        assert await rest_of(half) == b""
        await rest_of(dripping)

    run(scenario)


def test_blank_lines_do_not_keep_an_idle_connection_open(run, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.3)

    async def scenario(server):
        reader, writer = await server.connect(GET + b"\r\n")
        assert (await reply_from(reader))[0] == 200
        await keep_sending(writer, b"\r\n")
        assert await rest_of(reader) == b""

    run(scenario)


def test_a_slow_answer_outlives_the_limits_on_its_client(run, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.5)
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.3)

    async def scenario(server):
        waiting, _ = await server.connect(request_for("/held"))
        later, _ = await server.connect()
        assert await rest_of(later) == b""
        server.release.set()
        assert (await reply_from(waiting))[0] == 200

    run(scenario)


def test_a_body_that_no_route_reads_is_dropped_for_a_limited_time(run, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.5)

    async def scenario(server):
        reader, writer = await server.connect(GET + b"Content-Length: 300000\r\n\r\n")
        writer.write(bytes(300_000) + GET + b"Content-Length: 1000000000000\r\n\r\n")
        assert [(await reply_from(reader))[0] for _ in range(2)] == [200, 200]
        await keep_sending(writer, bytes(1000))

    run(scenario)


@pytest.mark.parametrize(
    "start",
    [
        b"POST /refused HTTP/1.1\r\nConnection: close",
        b"POST /refused HTTP/1.0",
        b"POST /refused?and-close HTTP/1.1",
    ],
    ids=["client-closes", "http-1.0", "server-closes"],
)
def test_a_refused_body_is_discarded_for_a_limited_time_before_closing(run, monkeypatch, start):
    async def scenario(server):
        head = start + b"\r\nContent-Length: 1000000000000\r\n\r\n"
        reader, writer = await server.connect(head)
        for _ in range(32):  # more than the kernel's buffers take, and all of it before reading
            writer.write(bytes(2**20))
            await writer.drain()
        assert (await reply_from(reader))[0] == 413

        monkeypatch.setattr(connection, "HEADER_SECONDS", 0.3)
        _, writer = await server.connect(head)
        await keep_sending(writer, GET + b"\r\n")
        assert server.started == 2

    run(scenario)


def test_clients_that_are_still_uploading_get_their_refusal(run):
    async def chunks():
        for _ in range(32):
            yield bytes(2**20)

    async def scenario(server):
        url, tls = server.url("/refused"), server.client_tls

        async def with_aiohttp():
            connector = aiohttp.TCPConnector(force_close=True, ssl=tls or True)
            length = {"Content-Length": str(32 * 2**20)}
            async with (
                aiohttp.ClientSession(connector=connector) as session,
                session.post(url, data=chunks(), headers=length) as response,
            ):
                await response.read()
                return response.status

        def with_urllib():
            handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
            with pytest.raises(urllib.error.HTTPError) as refusal:
                urllib.request.build_opener(*handlers).open(url, LARGE_REPLY, timeout=20)
            with refusal.value as response:
                return response.status

        uploads = [asyncio.to_thread(with_urllib), *(with_aiohttp() for _ in range(8))]
        assert await asyncio.gather(*uploads) == [413] * 9

    run(scenario)


@pytest.mark.parametrize("requests", [1, 50])
def test_a_client_that_never_reads_is_dropped(run, monkeypatch, requests):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.3)
    lost, forget = [], connection.HttpConnection.connection_lost
    monkeypatch.setattr(
        connection.HttpConnection, "connection_lost", lambda *both: lost.append(forget(*both))
    )

    async def scenario(server):
        _, writer = await server.connect(request_for("/large") * requests)
        writer.transport.pause_reading()
        await until(lambda: lost)
        assert server.started <= 3

    run(scenario)


def test_pipelined_requests_are_parsed_as_they_are_answered(run, monkeypatch):
    parsed, begin = [], connection.HttpConnection.on_message_begin
    monkeypatch.setattr(
        connection.HttpConnection, "on_message_begin", lambda self: parsed.append(begin(self))
    )

    async def scenario(server):
        paths = ["/held", *(f"/{number}" for number in range(2000))]
        reader, _ = await server.connect(b"".join(map(request_for, paths)) + b"no request")
        await until(lambda: server.started)
        assert await server.get("/health") == 200
        assert len(parsed) < 200
        server.release.set()
        assert [(await reply_from(reader))[1]["path"] for _ in paths] == paths
        assert await rest_of(reader) == b""

    run(scenario)


def test_a_disconnect_reaches_the_running_one_of_pipelined_requests(run):
    async def scenario(server):
        _, writer = await server.connect(request_for("/until-hang-up") + GET + b"\r\n")
        await until(lambda: server.started)
        writer.transport.abort()
        await until(lambda: server.hung_up)

    run(scenario)


def test_a_body_in_tiny_chunks_is_parsed_over_many_passes_of_the_loop(run, monkeypatch):
    chunks, on_body = [0], connection.HttpConnection.on_body

    def counted(self, body):
        chunks[-1] += 1
        on_body(self, body)

    monkeypatch.setattr(connection.HttpConnection, "on_body", counted)

    async def scenario(server):
        reader, _ = await server.connect(
            CHUNKED + b"1\r\na\r\n" * 100_000 + b"0\r\nLate: 1\r\n\r\n"
        )
        reply = asyncio.create_task(reply_from(reader))
        while not reply.done():
            chunks.append(0)
            await asyncio.sleep(0)
        _, echoed = reply.result()
        assert echoed["body"] == "a" * 100_000
        assert "late" not in echoed["headers"]
        assert max(chunks) < 5000

    run(scenario)


def test_a_request_that_offers_an_upgrade_keeps_its_body(run):
    async def scenario(server):
        head = b"POST /echo HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 9000"
        reader, writer = await server.connect()
        for _ in range(2):
            writer.write(head + b"\r\n\r\n" + b"a" * 9000)
            assert (await reply_from(reader))[1]["body"] == "a" * 9000

    run(scenario)


@pytest.mark.parametrize(
    ("data", "status"), [(b"hello\r\n", 400), (b"CONNECT / HTTP/1.1\r\n\r\n", 405)]
)
def test_what_is_no_request_gets_an_error_and_no_log_line(run, caplog, data, status):
    async def scenario(server):
        reader, _ = await server.connect(data)
        assert (await reply_from(reader))[0] == status

    run(scenario)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    "sent",
    [None, GET, GET + b"\r\n", CHUNKED],
    ids=["nothing", "half-headers", "answered", "stalled-body"],
)
def test_the_longest_idle_connections_are_evicted_for_new_ones(
    run, at_most_16_connections, caplog, sent
):
    async def scenario(server):
        running, _ = await server.connect(request_for("/held"))
        await until(lambda: server.started)
        idle = [await server.connect(sent or b"", sent is not None) for _ in range(50)]
        assert [await server.get(path) for path in ("/health", "/echo")] == [200, 200]
        await rest_of(idle[0][0])
        assert not idle[-1][0].at_eof()
        server.release.set()
        assert (await reply_from(running))[0] == 200

    run(scenario)
    (warning,) = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert "limit of 16 connections" in warning


def test_busy_connections_leave_some_for_probes(run, at_most_16_connections):
    async def scenario(server):
        held = []
        for count in range(1, 9):
            held.append(await server.connect(request_for("/held")))
            await until(lambda count=count: server.started == count)
        assert [await server.get("/held") for _ in range(20)] == [429] * 20
        assert await server.get("/health") == 200
        server.release.set()
        assert [(await reply_from(reader))[0] for reader, _ in held] == [200] * 8
        assert await server.get("/held") == 200

    run(scenario)


def test_finishing_waits_for_a_slow_reader_and_not_for_idle_clients(run):
    async def scenario(server):
        await server.connect(shakes_hands=False)
        pooled, idle_writer = await server.connect(GET + b"\r\n")
        await reply_from(pooled)
        idle_writer.transport.pause_reading()
        reader, _ = await server.connect(request_for("/large"))
        await reader.readuntil(b"\r\n\r\n")
        finishing = asyncio.create_task(server.finish_replies())
        await asyncio.wait([finishing], timeout=0.2)
        assert not finishing.done()
        assert len(await rest_of(reader)) == len(LARGE_REPLY)
        await finishing

    run(scenario)
