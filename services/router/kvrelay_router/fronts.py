"""Serves a `Cluster` over HTTP and gRPC.

A program that runs only a router should first call `kvrelay.text.tokenizer.keep_torch_out()`.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from kvrelay.addresses import bind_port, join_address
from kvrelay.security.tls import public_tls
from kvrelay.serving import Door, GrpcServer
from kvrelay.settings import (
    AccessSettings,
    ModelSettings,
    RouterSettings,
    SecuritySettings,
    handed_over,
)
from kvrelay_router import grpc_front
from kvrelay_router.access import Access
from kvrelay_router.cluster import Cluster
from kvrelay_router.generation import Generations
from kvrelay_router.grpc_size import TextBound
from kvrelay_router.http.app import build_app
from kvrelay_router.http.guard import HttpGuard
from kvrelay_router.http.server import serve_http
from kvrelay_router.served_model import load_served_model
from kvrelay_router.siblings import Siblings

log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_fronts(
    cluster: Cluster,
    model: ModelSettings,
    settings: RouterSettings,
    siblings: Siblings | None = None,
    prepare: Callable[[Generations], Awaitable[None]] | None = None,
) -> AsyncIterator[Generations]:
    """Both fronts answer inside the block. On exit, running requests end with `Unavailable`.

    `prepare` is awaited once the model is loaded, before any call is taken.
    """
    siblings = siblings or Siblings()
    is_shared = siblings.place is not None
    grpc_port = settings.rpc_port
    keys, security = handed_over(AccessSettings), handed_over(SecuritySettings)
    access = Access(settings.host, keys, security)
    tls = public_tls(security, keys)
    async with AsyncExitStack() as stack:
        if not is_shared:  # ports first, so that a busy one is reported before the slow part
            listener = stack.enter_context(bind_port(settings.host, settings.port))
            listener.listen()
            bind_port(settings.host, grpc_port, "--grpc-port").close()

        served = await asyncio.to_thread(load_served_model, model, settings)
        generations = Generations(cluster, served, settings.request_timeout, settings)
        await stack.enter_async_context(generations.media.running())
        app = HttpGuard(build_app(generations, siblings), access)
        if prepare:
            await prepare(generations)

        await stack.enter_async_context(siblings.answering())
        if is_shared:  # ports last, since the others serve meanwhile
            listener = stack.enter_context(bind_port(settings.host, settings.port, shared=True))
        grpc_server = GrpcServer(
            *(settings.host, grpc_port, grpc_front.SERVICES, "--grpc-port"),
            max_request_bytes=served.most_body_bytes,
            door=Door(access.admit_rpc, tls),
            shares_port=is_shared,
            interceptors=[TextBound()] if served.media else (),
        )
        stack.push_async_callback(grpc_server.stop)
        await stack.enter_async_context(grpc_front.serve_grpc(grpc_server, generations))
        await stack.enter_async_context(serve_http(app, listener, tls.for_http() if tls else None))
        stack.callback(generations.close)
        log.info(
            "Listening on %s://%s, and for gRPC on %s.",
            "https" if tls else "http",
            join_address(settings.host, settings.port),
            join_address(settings.host, grpc_port),
        )
        access.warn_if_exposed()
        yield generations
