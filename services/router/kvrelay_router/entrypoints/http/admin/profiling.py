"""SGLang's routes for recording the workers' steps with torch's profiler."""

from typing import ClassVar

from fastapi import APIRouter
from pydantic import StrictBool, StrictInt, StrictStr
from starlette.requests import Request
from starlette.responses import Response

from kvrelay_router.core.admin import ProfileRequest
from kvrelay_router.core.cluster import Cluster
from kvrelay_router.entrypoints.http.body.reader import read_body
from kvrelay_router.entrypoints.http.fields import Fields
from kvrelay_router.entrypoints.http.openapi import described
from kvrelay_router.entrypoints.http.schemas import Status, Traces
from kvrelay_router.entrypoints.http.serialization import json_response


class ProfileBody(Fields):
    output_dir: StrictStr | None = None
    num_steps: StrictInt | None = None
    record_shapes: StrictBool | None = None

    neutral: ClassVar = {
        "activities": (["CPU", "GPU"],),
        "with_stack": (False,),
        "profile_by_stage": (False,),
        "merge_profiles": (False,),
    }


def profiling_routes(cluster: Cluster) -> APIRouter:
    routes = APIRouter(tags=["profiling"])

    @routes.get("/start_profile", **described(reply=Status))
    @routes.post("/start_profile", **described(ProfileBody, Status, needs_body=False))
    async def start_profile(request: Request) -> Response:
        """Record every worker's steps. Optional body: output_dir, num_steps, record_shapes."""
        length = request.headers.get("content-length", "0")
        has_body = length != "0" or "transfer-encoding" in request.headers
        body = await read_body(request, ProfileBody, cluster) if has_body else ProfileBody()
        profile = ProfileRequest(body.output_dir or "", body.num_steps, bool(body.record_shapes))
        await cluster.admin.start_profile(profile)
        return json_response({"status": "recording"})

    @routes.get("/stop_profile", **described(reply=Traces))
    @routes.post("/stop_profile", **described(reply=Traces))
    async def stop_profile() -> Response:
        """Stop recording. Answers with each worker's trace, as a path on that worker's host."""
        return json_response({"traces": await cluster.admin.stop_profile()})

    return routes
