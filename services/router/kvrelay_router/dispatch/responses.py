"""The `ResponseStore` over real workers: each response is kept on two, which its id chooses."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

import grpc

from kvrelay.errors import Overloaded, TooLarge, Unavailable
from kvrelay.rpc.protocol import MAX_STORED_RESPONSE_BYTES
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.core.cluster import StoredPart
from kvrelay_router.workers.client import WorkerClient
from kvrelay_router.workers.registry import WorkerRegistry

COPIES = 2
_CALL_SECONDS = 2.0
_MAX_LOOKUPS = 16  # each may call every worker, or bring in a response not yet counted as memory
_WAIT_SECONDS = 10.0
_UNREACHED = "The workers that keep stored responses did not answer. Try again."

Result = TypeVar("Result")


class ReplicatedResponses:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)

    async def put(self, tenant: str, response_id: str, response: bytes, history: bytes) -> None:
        if len(response) + len(history) > MAX_STORED_RESPONSE_BYTES:
            raise TooLarge(f"A stored response may take at most {MAX_STORED_RESPONSE_BYTES} bytes.")
        key = pb.StoredKey(tenant=tenant, response_id=response_id)
        request = pb.PutStoredRequest(key=key, response=response, history=history)
        # As many again stand in for workers that have died unnoticed.
        untried, copies = self._ranked(response_id)[: 2 * COPIES], 0
        while untried and (missing := COPIES - copies):
            chosen, untried = untried[:missing], untried[missing:]
            calls = (each.responses.PutStored(request, timeout=_CALL_SECONDS) for each in chosen)
            copies += len(await _answers(calls))
        if not copies:
            raise Unavailable(_UNREACHED)

    async def get(self, tenant: str, response_id: str, part: StoredPart) -> bytes | None:
        key = pb.StoredKey(tenant=tenant, response_id=response_id)
        request = pb.GetStoredRequest(key=key, wants_history=part == "history")
        async with self._lookup():
            workers, answered = self._ranked(response_id), 0
            # The first has it, unless the fleet has changed since it was stored.
            for group in (workers[:1], workers[1:COPIES], workers[COPIES:]):
                calls = (each.responses.GetStored(request, timeout=_CALL_SECONDS) for each in group)
                answers: list[pb.GetStoredResponse] = await _answers(calls)
                for answer in answers:
                    if data := answer.data:
                        return data
                answered += len(answers)
        if not answered or len(workers) - answered >= COPIES:
            raise Unavailable(_UNREACHED)
        return None

    async def delete(self, tenant: str, response_id: str) -> bool:
        request = pb.DeleteStoredRequest(key=pb.StoredKey(tenant=tenant, response_id=response_id))
        async with self._lookup():
            workers = self._registry.members
            calls = (
                each.responses.DeleteStored(request, timeout=_CALL_SECONDS) for each in workers
            )
            answers: list[pb.DeleteStoredResponse] = await _answers(calls)
        deleted = sum(answer.was_stored for answer in answers)
        if not answers or (len(answers) < len(workers) and deleted < COPIES):  # one may be left
            raise Unavailable(_UNREACHED)
        return deleted > 0

    def _ranked(self, response_id: str) -> list[WorkerClient]:
        """By rendezvous hashing, on which all routers agree. Those about to leave come last."""

        def rank(worker: WorkerClient) -> tuple[bool, bytes]:
            digest = hashlib.sha256(f"{worker.id} {response_id}".encode()).digest()
            return worker.state == "draining", digest

        return sorted(self._registry.members, key=rank)

    @asynccontextmanager
    async def _lookup(self) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(self._lookups.acquire(), _WAIT_SECONDS)
        except TimeoutError:
            raise Overloaded("Too many stored responses are being read. Try again later.") from None
        try:
            yield
        finally:
            self._lookups.release()


async def _answers(calls: Iterable[Awaitable[Result]]) -> list[Result]:
    """Of those calls that succeed."""

    async def answer(call: Awaitable[Result]) -> Result | None:
        try:
            return await call
        except grpc.aio.AioRpcError:
            return None

    return [each for each in await asyncio.gather(*map(answer, calls)) if each is not None]
