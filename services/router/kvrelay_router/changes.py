"""Changes to the fleet's record: checked by every worker, then published, then waited for."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Callable
from typing import Any

import grpc

from kvrelay.errors import Busy, InvalidRequest, Unavailable
from kvrelay.tasks import first_to_end
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import PROPOSAL_SECONDS, decode_status, record_version
from kvrelay_router.fleet import Fleet
from kvrelay_router.worker_link import WorkerLink

TURN_SECONDS = 30.0  # to wait for another change, on this router or any other

_LONGEST_PAUSE_SECONDS = 0.3

Edit = Callable[[pb.FleetRecord, str], None]  # of a copy of the record, given the files' id


class RecordChanges:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._turn = asyncio.Lock()
        fleet.siblings.answers["applied"] = self._see_applied

    async def publish(self, files: dict[str, Any], edit: Edit) -> tuple[pb.FleetRecord, str]:
        """The record that it replaced, and the id of `files`, which are fields of a proposal."""
        give_up = time.monotonic() + TURN_SECONDS
        try:
            await asyncio.wait_for(self._turn.acquire(), TURN_SECONDS)
        except TimeoutError:
            raise Busy("Another change of weights or adapters is under way.") from None
        try:
            while True:
                try:
                    return await self._try(files, edit)
                except Busy:
                    if time.monotonic() > give_up:
                        raise
                await asyncio.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
        finally:
            self._turn.release()

    async def applied(self) -> list[WorkerLink]:
        """The workers, once each has tried to apply the record. Streams end first, within their
        own time limits."""
        await self._see_applied(0)
        links = self._staying()
        # The caller's next request may reach another process, which must know of the change.
        await self._fleet.siblings.ask("applied", self._fleet.record.epoch)
        return [link for link in links if link in self._fleet.members]

    async def _see_applied(self, epoch: int) -> None:
        fleet = self._fleet
        while fleet.record.epoch < epoch or not all(map(fleet.is_current, self._staying())):
            await fleet.next_change()

    async def _try(self, files: dict[str, Any], edit: Edit) -> tuple[pb.FleetRecord, str]:
        before, links = self._fleet.record, self._staying()
        record = pb.FleetRecord()
        record.CopyFrom(before)
        record.epoch, record.tiebreak = before.epoch + 1, secrets.randbits(64)
        proposal = pb.ProposeRequest(epoch=record.epoch, **files)
        with contextlib.ExitStack() as reservations:
            verdicts = []
            for link in links:
                call = link.control.Propose(proposal, timeout=PROPOSAL_SECONDS)
                verdict = asyncio.create_task(first_to_end(_verdict(link, call), _loss(link.lost)))
                reservations.callback(call.cancel)
                reservations.callback(verdict.cancel)
                verdicts.append(verdict)
            ids = set(await asyncio.gather(*verdicts)) - {None}
            if not ids:
                raise Unavailable("No worker is up.")
            if len(ids) > 1:
                raise InvalidRequest("The files at that path differ from one worker to another.")
            if record_version(self._fleet.record) > record_version(before):
                raise Busy("Another change of weights or adapters came first.")
            edit(record, files_id := ids.pop() or "")
            self._fleet.publish(record)
            # Once they hold the new epoch, workers refuse any other proposal for it.
            while any(x.standing.record.epoch < record.epoch for x in self._staying()):
                await self._fleet.next_change()
        return before, files_id

    def _staying(self) -> list[WorkerLink]:
        return [link for link in self._fleet.members if link.state != "draining"]


async def _verdict(link: WorkerLink, call: Any) -> str | None:
    """None from a worker that has gone: it is told the outcome when it comes back."""
    try:
        response = await call.read()
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            return None
        refusal = decode_status(error)
        raise type(refusal)(f"{link.description.id}: {refusal.message}") from error
    return None if response is grpc.aio.EOF else str(response.id)


async def _loss(lost: asyncio.Event) -> str | None:
    await lost.wait()
    return None
