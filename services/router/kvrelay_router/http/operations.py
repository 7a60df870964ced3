"""Routes that describe the model and the cluster, or act on them."""

import time
from typing import Any

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from kvrelay.errors import Unavailable
from kvrelay_router.descriptions import describe_server
from kvrelay_router.generation import Generations
from kvrelay_router.health_probe import HealthProbe
from kvrelay_router.http import reply_shapes as replies
from kvrelay_router.http.body import Fields, example, read_body
from kvrelay_router.http.errors import json_response
from kvrelay_router.http.openapi import described
from kvrelay_router.request import longest_sequence
from kvrelay_router.siblings import Siblings
from kvrelay_router.terms import adapter_in

_SIBLING_SECONDS = 0.5  # a probe is given one second


class AbortBody(Fields):
    model_config = example(rid="my-request")

    rid: str | None = Field(None, description="A request's id, or the one that a batch was given.")
    abort_all: bool | None = Field(None, description="Every request made with the caller's key.")


def model_routes(generations: Generations) -> APIRouter:
    routes = APIRouter(tags=["model"])
    cluster, model = generations.cluster, generations.model
    started = int(time.time())

    def model_cards() -> dict[str, dict[str, Any]]:
        """By the adapter's name, which is empty for the model itself."""
        catalogue = cluster.catalogue()
        longest = longest_sequence(cluster.limits()) if cluster.is_ready else None
        paths = {"": catalogue.weights_path or model.path, **catalogue.adapters}
        return {
            adapter: {
                "id": adapter or model.name,
                "object": "model",
                "created": started,
                "owned_by": "kvrelay",
                "root": path,
                "parent": model.name if adapter else None,
                "max_model_len": longest,
            }
            for adapter, path in paths.items()
        }

    @routes.get("/v1/models", **described(reply=replies.ModelList))
    async def list_models() -> Response:
        """The served model and its adapters. `max_model_len` is null until the cluster is ready."""
        return json_response({"object": "list", "data": list(model_cards().values())})

    @routes.get("/v1/models/{name:path}", **described(reply=replies.ModelCard))
    async def retrieve_model(name: str) -> Response:
        """One entry of `/v1/models`."""
        cards = model_cards()
        return json_response(cards[adapter_in(name, model, cards)])

    @routes.get("/get_model_info", **described(reply=replies.ModelInfo))
    @routes.get("/model_info", **described(reply=replies.ModelInfo))
    async def model_info() -> Response:
        """The served model, its present weights and its limits."""
        return json_response(generations.model_info())

    @routes.get("/get_server_info", **described(reply=replies.ServerInfo))
    @routes.get("/server_info", **described(reply=replies.ServerInfo))
    async def server_info() -> Response:
        """The same, with kvrelay's version and the router's flags. It holds no secret."""
        return json_response(describe_server(model, cluster))

    return routes


def cluster_routes(generations: Generations, siblings: Siblings | None = None) -> APIRouter:
    routes = APIRouter(tags=["cluster"])
    cluster = generations.cluster
    probe = HealthProbe(cluster, generations.metrics)

    siblings = siblings or Siblings()

    async def is_ready() -> bool:
        return generations.is_ready

    siblings.answers["ready"] = is_ready

    def check_ready() -> None:
        generations.admission.check_open()
        if not cluster.is_ready:
            raise Unavailable("The workers are not ready: see /workers.")

    @routes.get("/health", **described(reply=replies.Status))
    async def health() -> Response:
        """200 while the router's process works."""
        return json_response({"status": "ok"})

    @routes.get("/ready", **described(reply=replies.Status))
    async def ready() -> Response:
        """200 while a request could be generated, else 503."""
        check_ready()
        if not all((await siblings.ask("ready", seconds=_SIBLING_SECONDS)).values()):
            raise Unavailable("Another of the router's processes is not ready.")
        return json_response({"status": "ready"})

    @routes.get("/health_generate", **described(reply=replies.Status))
    async def health_generate() -> Response:
        """200 if the model has just given a token, or gives one now, else 503."""
        check_ready()
        await probe.check()
        return json_response({"status": "ok"})

    @routes.get("/workers", **described(reply=replies.Workers))
    async def workers() -> Response:
        """Every worker, with its load and its pages."""
        return json_response({"workers": await cluster.workers()})

    @routes.get("/metrics", **described())
    async def metrics() -> Response:
        """The router's metrics and its workers', for Prometheus."""
        return Response(await generations.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @routes.post("/abort_request", **described(AbortBody))
    async def abort_request(request: Request) -> Response:
        """End requests of the caller's own, on whichever router holds them."""
        body = await read_body(request, AbortBody, cluster)
        await generations.aborts.order("rid", body.rid or "", bool(body.abort_all))
        return Response()

    @routes.get("/flush_cache", **described())
    @routes.post("/flush_cache", **described())
    async def flush_cache() -> Response:
        """Empty every worker's prefix cache. 400 while any request runs."""
        await cluster.admin.flush_cache()
        return PlainTextResponse("Cache flushed.\n")  # SGLang's clients look for these words

    return routes
