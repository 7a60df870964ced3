"""Aborts by id. Routers do not know each other, so the workers pass them on."""

import asyncio
import secrets
from collections.abc import Callable, Iterable

from kvrelay.rpc.protocol import HEARTBEAT_SECONDS
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.core.admin import AbortOrder
from kvrelay_router.runtime.siblings import Siblings
from kvrelay_router.workers.client import WorkerClient

_REMEMBERED = 8192
_MAX_BROADCASTS = 16  # each is a call to every worker


class Aborts:
    def __init__(self, siblings: Siblings) -> None:
        self._siblings = siblings
        self._siblings.answers["abort"] = self._receive_from_sibling
        self.on_abort: Callable[[AbortOrder], None] = lambda order: None
        self._seen: dict[int, None] = {}  # nonces, or an echo could abort a reused request id
        self._broadcasts = asyncio.Semaphore(_MAX_BROADCASTS)

    async def broadcast(self, order: AbortOrder, clients: Iterable[WorkerClient]) -> None:
        """Any one worker that two routers share is enough, so failures are ignored."""
        message = pb.AbortOrder(
            nonce=secrets.randbits(64), tenant=order.tenant, request_id=order.request_id
        )
        self.receive(message)
        request = pb.BroadcastAbortRequest(order=message)
        calls = (
            client.control.BroadcastAbort(request, timeout=HEARTBEAT_SECONDS) for client in clients
        )
        # At once, since the caller may use the id again as soon as this returns.
        async with self._broadcasts:
            told = self._siblings.ask("abort", message.nonce, order.tenant, order.request_id)
            await asyncio.gather(told, *calls, return_exceptions=True)

    def receive(self, message: pb.AbortOrder) -> None:
        if message.nonce in self._seen:
            return
        self._seen[message.nonce] = None
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        self.on_abort(AbortOrder(message.tenant, message.request_id))

    async def _receive_from_sibling(self, nonce: int, tenant: str, request_id: str) -> None:
        self.receive(pb.AbortOrder(nonce=nonce, tenant=tenant, request_id=request_id))
