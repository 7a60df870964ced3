"""Aborts by id. Routers do not know each other, so the workers pass them on."""

import asyncio
import secrets
from collections.abc import Callable, Iterable

from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import HEARTBEAT_SECONDS
from kvrelay_router.cluster import AbortOrder
from kvrelay_router.siblings import Siblings
from kvrelay_router.worker_link import WorkerLink

_REMEMBERED = 8192


class Aborts:
    def __init__(self, siblings: Siblings | None = None) -> None:
        self._siblings = siblings or Siblings()
        self._siblings.answers["abort"] = self._hear_sibling
        self.obey: Callable[[AbortOrder], None] = lambda order: None
        self._heard: dict[int, None] = {}  # or an echo would stop a new request with the same id

    async def spread(self, order: AbortOrder, links: Iterable[WorkerLink]) -> None:
        """Any one worker that two routers share is enough, so failures are passed over."""
        message = pb.AbortOrder(
            nonce=secrets.randbits(64), tenant=order.tenant, request_id=order.request_id
        )
        self.hear(message)
        request = pb.SpreadAbortRequest(order=message)
        calls = (link.control.SpreadAbort(request, timeout=HEARTBEAT_SECONDS) for link in links)
        # At once, since the caller may use the id again as soon as this returns.
        told = self._siblings.ask("abort", message.nonce, order.tenant, order.request_id)
        await asyncio.gather(told, *calls, return_exceptions=True)

    def hear(self, message: pb.AbortOrder) -> None:
        if message.nonce in self._heard:
            return
        self._heard[message.nonce] = None
        if len(self._heard) > _REMEMBERED:
            del self._heard[next(iter(self._heard))]
        self.obey(AbortOrder(message.tenant, message.request_id))

    async def _hear_sibling(self, nonce: int, tenant: str, request_id: str) -> None:
        self.hear(pb.AbortOrder(nonce=nonce, tenant=tenant, request_id=request_id))
