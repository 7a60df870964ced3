"""The FastAPI app, which holds every route."""

from fastapi import FastAPI
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.errors import RequestError
from kvrelay_router.entrypoints.http import pooling, scoring
from kvrelay_router.entrypoints.http.admin.operations import cluster_routes, model_routes
from kvrelay_router.entrypoints.http.admin.profiling import profiling_routes
from kvrelay_router.entrypoints.http.admin.weights import weight_routes
from kvrelay_router.entrypoints.http.anthropic import routes as anthropic
from kvrelay_router.entrypoints.http.errors import error_response, openai_error_body
from kvrelay_router.entrypoints.http.handler import PromptHandler, PromptRoute
from kvrelay_router.entrypoints.http.openai import replies as openai
from kvrelay_router.entrypoints.http.openapi import DescribedApp, described
from kvrelay_router.entrypoints.http.responses import routes as responses
from kvrelay_router.entrypoints.http.serialization import json_response
from kvrelay_router.entrypoints.http.sglang import replies as sglang
from kvrelay_router.entrypoints.http.sglang.tokenize import token_routes
from kvrelay_router.runtime.request_memory import RequestMemory
from kvrelay_router.runtime.siblings import Siblings
from kvrelay_router.serving.engine import ServingEngine
from kvrelay_router.serving.served_model import VERSION

# By path. To add an API, list its routes here.
PROMPT_ROUTES: dict[str, PromptRoute] = {
    route.path: route
    for route in (
        *openai.ROUTES,
        *responses.ROUTES,
        *anthropic.ROUTES,
        *sglang.ROUTES,
        *pooling.ROUTES,
        *scoring.ROUTES,
    )
}
PROBE_PATHS = frozenset({"/health", "/ready"})


class ServerVersion(BaseModel):
    version: str


def build_app(engine: ServingEngine, siblings: Siblings, memory: RequestMemory) -> FastAPI:
    app = DescribedApp(title="kvrelay", version=VERSION, redoc_url=None)
    app.state.max_body_bytes = engine.model.max_body_bytes
    for route in PROMPT_ROUTES.values():
        _add_prompt_route(app, engine, route)
    app.include_router(token_routes(engine))
    app.include_router(responses.stored_routes(engine.cluster))
    app.include_router(model_routes(engine))
    app.include_router(cluster_routes(engine, siblings))
    app.include_router(weight_routes(engine.cluster, engine.model))
    app.include_router(profiling_routes(engine.cluster))
    app.get("/version", summary="Name this release", **described(reply=ServerVersion))(_version)
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_exception_handler(ClientDisconnect, _on_disconnect)
    app.add_middleware(_MemoryAccounting, memory)
    return app


def error_response_for(scope: Scope, error: Exception) -> Response:
    """In the error format of the API that was called."""
    route = PROMPT_ROUTES.get(scope["path"])
    return error_response(error, route.error_body if route else openai_error_body)


class _MemoryAccounting:
    """Each request counts against `memory` until it has been answered."""

    def __init__(self, app: ASGIApp, memory: RequestMemory) -> None:
        self._app = app
        self._memory = memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._memory.call():
            await self._app(scope, receive, send)


def _add_prompt_route(app: FastAPI, engine: ServingEngine, route: PromptRoute) -> None:
    async def run() -> Response:
        return PromptHandler(engine, route)

    description = described(
        route.body, route.schema, streams=route.can_stream, error=route.error_schema
    )
    app.post(route.path, summary=route.summary, tags=[route.tag], **description)(run)
    if not route.path.startswith("/v1/"):  # as in SGLang
        app.put(route.path, include_in_schema=False)(run)


async def _version() -> Response:
    return json_response({"version": VERSION})


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response_for(request.scope, error)


async def _on_disconnect(request: Request, error: Exception) -> Response:
    return Response(status_code=400)  # nobody reads it
