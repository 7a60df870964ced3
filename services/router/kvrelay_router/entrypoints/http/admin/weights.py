"""SGLang's routes that change the weights or the adapters of every worker."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from kvrelay.errors import RequestError
from kvrelay_router.core.cluster import Cluster
from kvrelay_router.entrypoints.http.body.reader import read_body
from kvrelay_router.entrypoints.http.errors import error_response, openai_error_body
from kvrelay_router.entrypoints.http.fields import Fields, example
from kvrelay_router.entrypoints.http.openapi import described
from kvrelay_router.entrypoints.http.schemas import AdaptersChanged, WeightsUpdated
from kvrelay_router.entrypoints.http.serialization import json_response
from kvrelay_router.serving import admin_checks
from kvrelay_router.serving.served_model import ServedModel

_PATH = "A folder on every worker's host, or a hub name."
_PATH_LIMITS: dict[str, Any] = {"minLength": 1, "maxLength": admin_checks.MAX_PATH_CHARACTERS}
_NAME_LIMITS: dict[str, Any] = {"minLength": 1, "maxLength": admin_checks.MAX_NAME_CHARACTERS}


class UpdateWeightsBody(Fields):
    model_config = example(model_path="/checkpoints/step-200", weight_version="200")
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "load_format": ("auto", "safetensors"),
        "flush_cache": (True,),  # KV is never reused across weights
        "is_async": (False,),
        "keep_pause": (False,),
        "torch_empty_cache": (False,),
        "recapture_cuda_graph": (False,),
        "token_step": (0,),
    }

    model_path: str = Field(description=_PATH, json_schema_extra=_PATH_LIMITS)
    revision: str | None = Field(None, description="Of a hub model.")
    weight_version: str | None = Field(
        None, description="A label that answers will carry. No other weights may have had it."
    )
    abort_all_requests: bool | None = Field(
        None, description="Abort every caller's requests first, instead of letting them finish."
    )


class LoadAdapterBody(Fields):
    model_config = example(lora_name="sql", lora_path="/adapters/sql")

    lora_name: str = Field(
        description="What requests will call it.", json_schema_extra=_NAME_LIMITS
    )
    lora_path: str = Field(description=_PATH, json_schema_extra=_PATH_LIMITS)
    pinned: bool | None = Field(None, description="A loaded adapter stays in memory either way.")


class UnloadAdapterBody(Fields):
    model_config = example(lora_name="sql")

    lora_name: str = Field(json_schema_extra=_NAME_LIMITS)


def weight_routes(cluster: Cluster, model: ServedModel) -> APIRouter:
    routes = APIRouter(tags=["weights"])

    def adapters_now(failure: RequestError | None = None) -> Response:
        fields = {
            "success": failure is None,
            "error_message": failure.message if failure else "",
            "loaded_adapters": dict(cluster.catalog().adapters),
        }
        return _failed(failure, fields) if failure else json_response(fields)

    @routes.post("/update_weights_from_disk", **described(UpdateWeightsBody, WeightsUpdated))
    async def update_weights_from_disk(request: Request) -> Response:
        """Answers once every worker serves the new weights. After a 400 the old ones serve on."""
        try:
            body = await read_body(request, UpdateWeightsBody, cluster)
            catalog = await admin_checks.update_weights(
                cluster,
                body.model_path,
                body.revision or "",
                body.weight_version or "",
                abort_all=bool(body.abort_all_requests),
            )
        except RequestError as failure:
            return _failed(failure, _outcome(False, failure.message))
        outcome = _outcome(True, "Succeeded to update model weights.")  # clients compare this
        return json_response({**outcome, "weight_version": catalog.weight_version})

    @routes.post("/load_lora_adapter", **described(LoadAdapterBody, AdaptersChanged))
    async def load_lora_adapter(request: Request) -> Response:
        """Answers once every worker has the adapter."""
        try:
            body = await read_body(request, LoadAdapterBody, cluster)
            await admin_checks.load_adapter(cluster, model, body.lora_name, body.lora_path, "lora_")
        except RequestError as failure:
            return adapters_now(failure)
        return adapters_now()

    @routes.post("/unload_lora_adapter", **described(UnloadAdapterBody, AdaptersChanged))
    async def unload_lora_adapter(request: Request) -> Response:
        """Take no more requests for an adapter. Those that are running finish."""
        try:
            body = await read_body(request, UnloadAdapterBody, cluster)
            await admin_checks.unload_adapter(cluster, body.lora_name, "lora_")
        except RequestError as failure:
            return adapters_now(failure)
        return adapters_now()

    return routes


def _failed(failure: RequestError, fields: dict[str, Any]) -> Response:
    """With SGLang's `fields` beside the usual `error`."""
    return error_response(failure, lambda error: fields | openai_error_body(error))


def _outcome(success: bool, message: str) -> dict[str, Any]:
    return {"success": success, "message": message, "num_paused_requests": 0}
