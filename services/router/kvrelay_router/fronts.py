"""Serves a `Cluster` over HTTP and gRPC.

A program that runs only a router should first call `kvrelay.text.tokenizer.keep_torch_out()`.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from kvrelay.addresses import bind_port, join_address
from kvrelay.hub import model_folder
from kvrelay.serving import GrpcServer
from kvrelay.settings import ModelSettings, RouterSettings
from kvrelay.text.tokenizer import Tokenizer
from kvrelay_router import grpc_front
from kvrelay_router.cluster import Cluster
from kvrelay_router.generation import Generations, ServedModel
from kvrelay_router.http.app import build_app
from kvrelay_router.http.server import serve_http

log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_fronts(
    cluster: Cluster, model: ModelSettings, settings: RouterSettings
) -> AsyncIterator[None]:
    """Both fronts answer inside the block. On exit, running requests end with `Unavailable`."""
    grpc_port = settings.rpc_port
    async with AsyncExitStack() as stack:
        # Ports first, so that a busy one is reported before the slow part.
        listener = stack.enter_context(bind_port(settings.host, settings.port, "--port"))
        listener.listen()
        grpc_server = GrpcServer(settings.host, grpc_port, grpc_front.SERVICES, "--grpc-port")
        stack.push_async_callback(grpc_server.stop)

        served = await asyncio.to_thread(_load_model, model, settings)
        generations = Generations(cluster, served, settings.request_timeout)
        await stack.enter_async_context(grpc_front.serve_grpc(grpc_server, generations))
        await stack.enter_async_context(serve_http(build_app(generations), listener))
        stack.callback(generations.close)
        log.info(
            "Listening on http://%s, and for gRPC on %s.",
            join_address(settings.host, settings.port),
            join_address(settings.host, grpc_port),
        )
        yield


def _load_model(model: ModelSettings, settings: RouterSettings) -> ServedModel:
    folder = model_folder(model.model, model.revision, weights=False)
    tokenizer_folder = (
        model_folder(settings.tokenizer_path, weights=False) if settings.tokenizer_path else folder
    )
    return ServedModel(
        name=settings.served_model_name or model.model,
        path=model.model,
        tokenizer_path=settings.tokenizer_path or model.model,
        tokenizer=Tokenizer.load(
            tokenizer_folder, folder, trust_remote_code=settings.trust_remote_code
        ),
    )
