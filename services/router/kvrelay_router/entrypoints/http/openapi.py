"""The OpenAPI document. Routes read and write their own bodies, so FastAPI is given the schemas."""

import asyncio
from typing import Any

import orjson
from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response

from kvrelay_router.entrypoints.http.schemas import ErrorResponse

_REFERENCE = "#/components/schemas/{model}"
_EVENT_DATA = {"type": "string", "description": "JSON. Some routes end with `[DONE]`."}
_EVENTS = {"schema": {"type": "object", "properties": {"data": _EVENT_DATA}, "required": ["data"]}}

# Schemas are slow to make, so that is left until the document is asked for.
_models: dict[str, type[BaseModel]] = {}


class DescribedApp(FastAPI):
    _document: asyncio.Task[bytes] | None = None

    def setup(self) -> None:
        # Ahead of FastAPI's own route, which makes the document on the event loop, and encodes it
        # anew for each caller.
        self.add_route("/openapi.json", self._send_document, include_in_schema=False)
        super().setup()

    async def _send_document(self, request: Request) -> Response:
        if self._document is None:
            encoding = asyncio.to_thread(lambda: orjson.dumps(self.openapi()))
            self._document = asyncio.create_task(encoding)
        return Response(await asyncio.shield(self._document), media_type="application/json")

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema:
            return self.openapi_schema
        document = super().openapi()
        _, schemas = models_json_schema(
            [(model, "validation") for model in _models.values()], ref_template=_REFERENCE
        )
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas["$defs"])
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        return document


def described(
    body: type[BaseModel] | None = None,
    reply: type[BaseModel] | None = None,
    *,
    streams: bool = False,
    needs_body: bool = True,
    error: type[BaseModel] = ErrorResponse,
) -> dict[str, Any]:
    """Keyword arguments for a route. Without `reply`, its answer is not JSON."""
    content = _json(reply) if reply else {}
    if streams:
        content["text/event-stream"] = _EVENTS
    failure = {"description": "A refusal or a failure.", "content": _json(error)}
    extra = {"requestBody": {"required": needs_body, "content": _json(body)}} if body else None
    return {
        "response_class": Response,
        "responses": {200: {"content": content} if content else {}, "4XX": failure, "5XX": failure},
        "openapi_extra": extra,
    }


def _json(model: type[BaseModel]) -> dict[str, Any]:
    _models[model.__name__] = model
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
