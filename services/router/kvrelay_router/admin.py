"""Calls that act on every worker."""

import asyncio
import ipaddress
from collections.abc import Awaitable, Iterable
from typing import TypeVar

import grpc

from kvrelay.errors import Busy, InvalidRequest, Unauthorized
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import SILENCE_SECONDS, decode_status
from kvrelay_router.cluster import ProfileRequest
from kvrelay_router.fleet import Fleet
from kvrelay_router.worker_link import WorkerLink

Answer = TypeVar("Answer")

# A step is hundreds of events, and streams pause while the profiler gathers them at the end.
DEFAULT_PROFILED_STEPS, MAX_PROFILED_STEPS = 20, 200
_TRACE_SECONDS = 120  # a worker first ends its step, and then writes its file


class FleetAdmin:
    """Nothing says who a caller is, so these work only where callers are on this machine."""

    def __init__(self, fleet: Fleet, host: str) -> None:
        self._fleet = fleet
        self._is_open = _is_loopback(host)

    async def flush_cache(self) -> None:
        links = self._workers()
        if any(len(link.stream) for link in links):
            raise Busy("The cache cannot be flushed while requests are running.")
        request = pb.DropCacheRequest()
        await _all(link.control.DropCache(request, timeout=SILENCE_SECONDS) for link in links)

    async def start_profile(self, profile: ProfileRequest) -> None:
        links = self._workers()
        steps = DEFAULT_PROFILED_STEPS if profile.num_steps is None else profile.num_steps
        if not 1 <= steps <= MAX_PROFILED_STEPS:
            raise InvalidRequest(f"num_steps must be from 1 to {MAX_PROFILED_STEPS}.", "num_steps")
        if not profile.output_dir.isprintable():
            raise InvalidRequest("output_dir must be a printable path.", "output_dir")
        request = pb.BeginTraceRequest(
            output_dir=profile.output_dir, num_steps=steps, record_shapes=profile.record_shapes
        )
        await _all(link.control.BeginTrace(request, timeout=_TRACE_SECONDS) for link in links)

    async def stop_profile(self) -> dict[str, str]:
        links, request = self._workers(), pb.EndTraceRequest()
        ends = await _all(link.control.EndTrace(request, timeout=_TRACE_SECONDS) for link in links)
        traces = {
            link.description.id: end.path for link, end in zip(links, ends, strict=True) if end.path
        }
        if not traces:
            raise InvalidRequest("No profile is being recorded: call /start_profile first.")
        return traces

    def _workers(self) -> list[WorkerLink]:
        if not self._is_open:
            raise Unauthorized("Admin calls work only while the router listens on loopback.")
        return self._fleet.ready("prefill") + self._fleet.ready("decode")


async def _all(calls: Iterable[Awaitable[Answer]]) -> list[Answer]:
    try:
        return await asyncio.gather(*calls)
    except grpc.aio.AioRpcError as error:
        raise decode_status(error) from error


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
