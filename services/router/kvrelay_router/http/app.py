"""Puts the routes together, and describes them at `/docs`."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.errors import RequestError
from kvrelay_router.generation import Generations
from kvrelay_router.http.errors import error_response
from kvrelay_router.http.exchange import Exchange, GenerationBody
from kvrelay_router.http.openai_requests import ChatBody, CompletionBody
from kvrelay_router.http.operations import cluster_routes, model_routes
from kvrelay_router.http.profiling import profiling_routes
from kvrelay_router.http.sglang import GenerateBody

_GENERATION_ROUTES: list[tuple[str, type[GenerationBody], str]] = [
    ("/v1/chat/completions", ChatBody, "Answer a conversation (OpenAI)"),
    ("/v1/completions", CompletionBody, "Continue a prompt (OpenAI)"),
    ("/generate", GenerateBody, "Continue a prompt (SGLang)"),
]
_SCHEMA_REFERENCE = "#/components/schemas/{model}"


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Generation routes read their own bodies, so FastAPI does not know their schemas."""
        document = super().openapi()
        _, schemas = models_json_schema(
            [(shape, "validation") for _, shape, _ in _GENERATION_ROUTES],
            ref_template=_SCHEMA_REFERENCE,
        )
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document


def build_app(generations: Generations) -> FastAPI:
    app = _App(title="kvrelay", version=version("kvrelay"), redoc_url=None)
    for path, shape, summary in _GENERATION_ROUTES:
        _add_generation_route(app, generations, path, shape, summary)
    app.include_router(model_routes(generations))
    app.include_router(cluster_routes(generations))
    app.include_router(profiling_routes(generations.cluster))
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    return app


def _add_generation_route(
    app: FastAPI, generations: Generations, path: str, shape: type[GenerationBody], summary: str
) -> None:
    schema = {"$ref": _SCHEMA_REFERENCE.format(model=shape.__name__)}
    body = {"required": True, "content": {"application/json": {"schema": schema}}}

    @app.post(path, summary=summary, tags=["generation"], openapi_extra={"requestBody": body})
    async def generate() -> Response:
        return Exchange(generations, shape)


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error)
