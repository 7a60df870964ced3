"""Calls that act on every worker."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, TypeVar

import grpc

from kvrelay.errors import Busy, InvalidRequest, Unavailable
from kvrelay.rpc.convert import decode_status
from kvrelay.rpc.desired_state import names_other_weights
from kvrelay.rpc.protocol import SILENCE_SECONDS
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.core.admin import AbortOrder, ProfileRequest
from kvrelay_router.dispatch.rollout import Rollout
from kvrelay_router.workers.client import WorkerClient
from kvrelay_router.workers.registry import WorkerRegistry

Response = TypeVar("Response")

# A step is hundreds of events, and streams pause while the profiler gathers them at the end.
DEFAULT_PROFILED_STEPS, MAX_PROFILED_STEPS = 20, 200
MAX_ADAPTER_NAMES = 1024
REMEMBERED_LABELS = 1024
_TRACE_SECONDS = 120  # a worker first ends its step, and then writes its file


class ClusterAdmin:
    """The entrypoints decide who may call these."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._rollout = Rollout(registry)
        self._unfinished: set[asyncio.Task[None]] = set()

    async def update_weights(
        self, path: str, revision: str, version: str, abort: AbortOrder | None
    ) -> None:
        await self._shielded(self._update_weights(path, revision, version, abort))

    async def load_adapter(self, name: str, path: str) -> None:
        await self._shielded(self._load_adapter(name, path))

    async def unload_adapter(self, name: str) -> None:
        def remove(desired: pb.DesiredState, _: str) -> None:
            if name not in desired.adapters:
                raise InvalidRequest(f"No adapter named {name[:200]!r} is loaded.", "lora_name")
            del desired.adapters[name]

        await self._rollout.publish({}, remove)
        await self._rollout.applied()

    async def flush_cache(self) -> None:
        workers = self._ready_workers()
        if any(len(worker.stream) for worker in workers):
            raise Busy("The cache cannot be flushed while requests are running.")
        request = pb.DropCacheRequest()
        await _all(worker.control.DropCache(request, timeout=SILENCE_SECONDS) for worker in workers)

    async def start_profile(self, profile: ProfileRequest) -> None:
        workers = self._ready_workers()
        steps = DEFAULT_PROFILED_STEPS if profile.num_steps is None else profile.num_steps
        if not 1 <= steps <= MAX_PROFILED_STEPS:
            raise InvalidRequest(f"num_steps must be from 1 to {MAX_PROFILED_STEPS}.", "num_steps")
        if not profile.output_dir.isprintable():
            raise InvalidRequest("output_dir must be a printable path.", "output_dir")
        request = pb.BeginTraceRequest(
            output_dir=profile.output_dir, num_steps=steps, record_shapes=profile.record_shapes
        )
        await _all(worker.control.BeginTrace(request, timeout=_TRACE_SECONDS) for worker in workers)

    async def stop_profile(self) -> dict[str, str]:
        workers, request = self._ready_workers(), pb.EndTraceRequest()
        ends = await _all(
            worker.control.EndTrace(request, timeout=_TRACE_SECONDS) for worker in workers
        )
        traces = {
            worker.id: end.path for worker, end in zip(workers, ends, strict=True) if end.path
        }
        if not traces:
            raise InvalidRequest("No profile is being recorded: call /start_profile first.")
        return traces

    def _ready_workers(self) -> list[WorkerClient]:
        return self._registry.ready("prefill") + self._registry.ready("decode")

    async def _shielded(self, change: Coroutine[Any, Any, None]) -> None:
        """Goes on if the caller hangs up: a change that fails half way must be rolled back."""
        task = asyncio.create_task(change)
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.remove)
        await asyncio.shield(task)

    async def _update_weights(
        self, path: str, revision: str, version: str, abort: AbortOrder | None
    ) -> None:
        source = pb.WeightsSource(path=path, revision=revision)

        def set_weights(desired: pb.DesiredState, weights_id: str) -> None:
            if version:
                _give_label(desired, version, weights_id)
            label = version or (desired.weights.version if desired.weights.id == weights_id else "")
            desired.weights.CopyFrom(source)
            desired.weights.id, desired.weights.version = weights_id, label
            desired.weights.replaces.extend(_startup_weights(self._registry.clients))

        before, weights_id = await self._rollout.publish({"weights": source}, set_weights)
        if abort:
            await self._registry.aborts.broadcast(abort, self._registry.members)

        def roll_back(desired: pb.DesiredState, _: str) -> None:
            if desired.weights.id == weights_id:
                desired.ClearField("weights")
                if before.HasField("weights"):
                    desired.weights.CopyFrom(before.weights)

        workers = await self._rollout.applied()
        if failed := [worker for worker in workers if worker.applied.has_stale_weights]:
            problem = f"{failed[0].id}: {failed[0].applied.problem}"
            try:
                await self._rollout.publish({"earlier_weights": before.weights}, roll_back)
            except InvalidRequest as error:  # going back would leave no worker able to serve
                raise InvalidRequest(
                    f"{problem} The other workers keep the new weights, since the earlier ones "
                    f"cannot be restored: {error.message}"
                ) from error
            await self._rollout.applied()
            raise InvalidRequest(problem)
        if not workers:
            raise Unavailable("Every worker has gone. They load the weights as they come back.")

    async def _load_adapter(self, name: str, path: str) -> None:
        def add(desired: pb.DesiredState, adapter_id: str) -> None:
            loaded = desired.adapters.get(name)
            if loaded and loaded.id != adapter_id and loaded.path != path:
                raise InvalidRequest(
                    f"Another adapter is named {name!r}: unload it first.", "lora_name"
                )
            if name not in desired.adapters and len(desired.adapters) >= MAX_ADAPTER_NAMES:
                raise InvalidRequest(f"At most {MAX_ADAPTER_NAMES} adapters may have names.")
            desired.adapters[name].CopyFrom(pb.AdapterSource(path=path, id=adapter_id))

        _, adapter_id = await self._rollout.publish({"adapter": pb.AdapterSource(path=path)}, add)
        workers = await self._rollout.applied()
        failed = [worker for worker in workers if adapter_id not in worker.applied.adapters]
        if failed and name in self._registry.desired.adapters:
            problem = f"{failed[0].id}: {failed[0].applied.problem}"
            await self.unload_adapter(name)
            raise InvalidRequest(problem)


def _give_label(desired: pb.DesiredState, label: str, weights_id: str) -> None:
    """It stays theirs even if the update is rolled back: answers may already have carried it."""
    if names_other_weights(label, weights_id, desired):
        raise InvalidRequest(
            f"The weight_version {label!r} belongs to other weights: choose a new one, or give "
            "none to have one derived from the files.",
            "weight_version",
        )
    if all(each.version != label for each in desired.labels):
        desired.labels.add(version=label, weights_id=weights_id)
        del desired.labels[:-REMEMBERED_LABELS]


def _startup_weights(workers: list[WorkerClient]) -> list[pb.WeightsSource]:
    """Each once."""
    sources = [worker.description.startup_weights for worker in workers if worker.id]
    return list({(each.path, each.revision, each.id): each for each in sources}.values())


async def _all(calls: Iterable[Awaitable[Response]]) -> list[Response]:
    try:
        return await asyncio.gather(*calls)
    except grpc.aio.AioRpcError as error:
        raise decode_status(error) from error
