"""Changes to the desired state: every worker validates one, then it is published and applied."""

import asyncio
import contextlib
import random
import secrets
from collections.abc import Callable
from typing import Any

import grpc

from kvrelay.core.tasks import first_to_end
from kvrelay.errors import Busy, InvalidRequest, Unavailable
from kvrelay.rpc.channels import read_response
from kvrelay.rpc.convert import decode_status
from kvrelay.rpc.desired_state import recency
from kvrelay.rpc.protocol import PROPOSAL_SECONDS
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.workers.client import WorkerClient
from kvrelay_router.workers.registry import WorkerRegistry

LOCK_SECONDS = 30.0  # to wait for another change, on this router or any other

_LONGEST_PAUSE_SECONDS = 0.3

Edit = Callable[[pb.DesiredState, str], None]  # of a copy of the desired state, given the files' id


class Rollout:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._lock = asyncio.Lock()
        registry.siblings.answers["applied"] = self._wait_until_applied

    async def publish(self, files: dict[str, Any], edit: Edit) -> tuple[pb.DesiredState, str]:
        """Returns the previous desired state and the id of `files`, the fields of a proposal."""
        deadline = self._registry.clock.now() + LOCK_SECONDS
        try:
            await asyncio.wait_for(self._lock.acquire(), LOCK_SECONDS)
        except TimeoutError:
            raise Busy("Another change of weights or adapters is under way.") from None
        try:
            while True:
                try:
                    return await self._propose(files, edit)
                except Busy:
                    if self._registry.clock.now() > deadline:
                        raise
                await asyncio.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
        finally:
            self._lock.release()

    async def applied(self) -> list[WorkerClient]:
        """The workers, once each has tried to apply the desired state. Streams end first, within
        their own time limits."""
        await self._wait_until_applied(0)
        workers = self._staying()
        # The caller's next request may reach another process, which must know of the change.
        await self._registry.siblings.ask("applied", self._registry.desired.epoch)
        return [worker for worker in workers if worker in self._registry.members]

    async def _wait_until_applied(self, epoch: int) -> None:
        registry = self._registry
        while registry.desired.epoch < epoch or not all(map(registry.is_current, self._staying())):
            await registry.next_change()

    async def _propose(self, files: dict[str, Any], edit: Edit) -> tuple[pb.DesiredState, str]:
        before, workers = self._registry.desired, self._staying()
        desired = pb.DesiredState()
        desired.CopyFrom(before)
        desired.epoch, desired.tiebreak = before.epoch + 1, secrets.randbits(64)
        proposal = pb.ProposeRequest(epoch=desired.epoch, **files)
        with contextlib.ExitStack() as reservations:
            verdicts = []
            for worker in workers:
                call = worker.control.Propose(proposal, timeout=PROPOSAL_SECONDS)
                verdict = asyncio.create_task(
                    first_to_end(_verdict(worker, call), _none_when_lost(worker.lost))
                )
                reservations.callback(call.cancel)
                reservations.callback(verdict.cancel)
                verdicts.append(verdict)
            ids = set(await asyncio.gather(*verdicts)) - {None}
            if not ids:
                raise Unavailable("No worker is up.")
            if len(ids) > 1:
                raise InvalidRequest("The files at that path differ from one worker to another.")
            if recency(self._registry.desired) > recency(before):
                raise Busy("Another change of weights or adapters came first.")
            edit(desired, files_id := ids.pop() or "")
            self._registry.publish(desired)
            # Once they hold the new epoch, workers refuse any other proposal for it.
            while any(w.applied.desired.epoch < desired.epoch for w in self._staying()):
                await self._registry.next_change()
        return before, files_id

    def _staying(self) -> list[WorkerClient]:
        return [worker for worker in self._registry.members if worker.state != "draining"]


async def _verdict(worker: WorkerClient, call: Any) -> str | None:
    """None from a worker that has gone: it is told the outcome when it comes back."""
    try:
        response = await read_response(call)
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            return None
        refusal = decode_status(error)
        raise type(refusal)(f"{worker.id}: {refusal.message}") from error
    return None if response is grpc.aio.EOF else str(response.id)


async def _none_when_lost(lost: asyncio.Event) -> str | None:
    await lost.wait()
    return None
