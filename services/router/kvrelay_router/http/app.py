"""Puts the routes together, and describes them at `/docs`."""

from fastapi import FastAPI
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from kvrelay.errors import RequestError
from kvrelay_router.descriptions import VERSION
from kvrelay_router.generation import Generations
from kvrelay_router.http import reply_shapes as replies
from kvrelay_router.http.errors import error_response
from kvrelay_router.http.exchange import Exchange, GenerationBody
from kvrelay_router.http.openai_requests import ChatBody, CompletionBody
from kvrelay_router.http.openapi import DescribedApp, described
from kvrelay_router.http.operations import cluster_routes, model_routes
from kvrelay_router.http.pooling_bodies import (
    ClassifyBody,
    EmbeddingsBody,
    EncodeBody,
    LabelsBody,
    PoolingBody,
)
from kvrelay_router.http.profiling import profiling_routes
from kvrelay_router.http.sglang import GenerateBody
from kvrelay_router.http.tokens import token_routes
from kvrelay_router.http.upload import Uploads
from kvrelay_router.http.weights import weight_routes
from kvrelay_router.siblings import Siblings

_Body = type[GenerationBody] | type[PoolingBody]

_PROMPT_ROUTES: list[tuple[str, _Body, type[BaseModel], str]] = [
    ("/v1/chat/completions", ChatBody, replies.ChatCompletion, "Answer a conversation (OpenAI)"),
    ("/v1/completions", CompletionBody, replies.Completion, "Continue a prompt (OpenAI)"),
    ("/generate", GenerateBody, replies.Generated, "Continue a prompt (SGLang)"),
    ("/v1/embeddings", EmbeddingsBody, replies.Embeddings, "Embed prompts (OpenAI)"),
    ("/v1/classify", LabelsBody, replies.Labels, "Label prompts (SGLang)"),
    ("/encode", EncodeBody, replies.Encoded, "Embed prompts, or score them (SGLang)"),
    ("/classify", ClassifyBody, replies.Encoded, "Score prompts, or give rewards (SGLang)"),
]


def build_app(generations: Generations, siblings: Siblings | None = None) -> FastAPI:
    app = DescribedApp(title="kvrelay", version=VERSION, redoc_url=None)
    app.state.uploads = Uploads(generations.model.most_body_bytes)
    for route in _PROMPT_ROUTES:
        _add_prompt_route(app, generations, *route)
    app.include_router(token_routes(generations))
    app.include_router(model_routes(generations))
    app.include_router(cluster_routes(generations, siblings))
    app.include_router(weight_routes(generations.cluster, generations.model))
    app.include_router(profiling_routes(generations.cluster))
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_exception_handler(ClientDisconnect, _on_hang_up)
    return app


def _add_prompt_route(
    app: FastAPI,
    generations: Generations,
    path: str,
    body: _Body,
    reply: type[BaseModel],
    summary: str,
) -> None:
    async def run() -> Response:
        return Exchange(generations, body)

    generates = issubclass(body, GenerationBody)
    tag = "generation" if generates else "embeddings"
    app.post(path, summary=summary, tags=[tag], **described(body, reply, streams=generates))(run)
    if not path.startswith("/v1/"):  # as in SGLang
        app.put(path, include_in_schema=False)(run)


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error)


async def _on_hang_up(request: Request, error: Exception) -> Response:
    return Response(status_code=400)  # nobody reads it
