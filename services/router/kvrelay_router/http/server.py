"""Runs uvicorn on the current event loop, leaving signals and logging to the program."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

# In a request's scope: the server's own `send`, without the wrappers that each middleware adds.
DIRECT_SEND = "kvrelay.direct_send"

_SHUTDOWN_SECONDS = 1
# Longer than clients and load balancers keep an idle connection, so it never closes under them.
_KEEP_ALIVE_SECONDS = 120


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.listening = asyncio.Event()
        self.stopping = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, which an idle router should not."""
        self.listening.set()
        await self.stopping.wait()


@asynccontextmanager
async def serve_http(
    app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    async def with_direct_send(scope: Scope, receive: Receive, send: Send) -> None:
        scope[DIRECT_SEND] = send
        await app(scope, receive, send)

    config = uvicorn.Config(
        with_direct_send,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    serving.add_done_callback(lambda _: server.listening.set())  # awaiting it raises the failure
    try:
        await server.listening.wait()
        if serving.done():
            await serving
        yield
    finally:
        server.stopping.set()
        await serving
