"""Routes that describe the model and the cluster, or act on them."""

import time
from typing import Any

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse, Response

from kvrelay.errors import Unavailable
from kvrelay_router.generation import Generations
from kvrelay_router.http.errors import json_response
from kvrelay_router.request import longest_sequence


def model_routes(generations: Generations) -> APIRouter:
    routes = APIRouter(tags=["model"])
    cluster, model = generations.cluster, generations.model
    started = int(time.time())

    def model_card() -> dict[str, Any]:
        limits = cluster.limits() if cluster.is_ready else None
        return {
            "id": model.name,
            "object": "model",
            "created": started,
            "owned_by": "kvrelay",
            "root": model.path,
            "max_model_len": longest_sequence(limits) if limits else None,
        }

    @routes.get("/v1/models")
    async def list_models() -> Response:
        """The served model. Its `max_model_len` is null until the cluster is ready."""
        return json_response({"object": "list", "data": [model_card()]})

    @routes.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        """One entry of `/v1/models`."""
        model.check_name(name)
        return json_response(model_card())

    @routes.get("/get_model_info")
    @routes.get("/model_info")
    async def model_info() -> Response:
        """The served model and its limits."""
        return json_response({**generations.model_info(), "is_generation": True})

    return routes


def cluster_routes(generations: Generations) -> APIRouter:
    routes = APIRouter(tags=["cluster"])
    cluster = generations.cluster

    @routes.get("/health")
    async def health() -> Response:
        """200 while the router's process works."""
        return json_response({"status": "ok"})

    @routes.get("/ready")
    async def ready() -> Response:
        """200 while a request could be generated, else 503."""
        if not cluster.is_ready:
            raise Unavailable("The workers are not ready: see /workers.")
        return json_response({"status": "ready"})

    @routes.get("/workers")
    async def workers() -> Response:
        """Every worker, with its load and its pages."""
        return json_response({"workers": await cluster.workers()})

    @routes.get("/metrics")
    async def metrics() -> Response:
        """The router's metrics, for Prometheus."""
        text = generate_latest(generations.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @routes.get("/flush_cache")
    @routes.post("/flush_cache")
    async def flush_cache() -> Response:
        """Empty every worker's prefix cache. 400 while any request runs."""
        await cluster.admin.flush_cache()
        return PlainTextResponse("Cache flushed.\n")  # SGLang's clients look for these words

    return routes
