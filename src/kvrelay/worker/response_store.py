"""The ResponseStore service. Routers share nothing, so stored responses live on the workers."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import grpc

from kvrelay.rpc.convert import Context
from kvrelay.rpc.protocol import MAX_STORED_RESPONSE_BYTES
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import ResponseStoreServicer

if TYPE_CHECKING:
    from cachetools import TTLCache

MAX_BYTES = 256 * 2**20
KEPT_SECONDS = 24 * 3600.0
_OVERHEAD_BYTES = 1024  # of an entry's key and links

_Parts = tuple[bytes, bytes]  # the response and its history


class ResponseStoreService(ResponseStoreServicer):
    def __init__(
        self, max_bytes: int = MAX_BYTES, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_bytes = max_bytes
        self._now = now
        self._tenants: dict[str, TTLCache[str, _Parts]] = {}

    async def PutStored(
        self, request: pb.PutStoredRequest, context: Context
    ) -> pb.PutStoredResponse:
        from cachetools import TTLCache  # here, so that `make gpu-check` runs without it

        parts = request.response, request.history
        if _size(parts) > min(self._max_bytes, MAX_STORED_RESPONSE_BYTES + _OVERHEAD_BYTES):
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the response is too large")
        self._make_room(_size(parts))
        if request.key.tenant not in self._tenants:
            self._tenants[request.key.tenant] = TTLCache(
                self._max_bytes, KEPT_SECONDS, self._now, _size
            )
        self._tenants[request.key.tenant][request.key.response_id] = parts
        return pb.PutStoredResponse()

    async def GetStored(self, request: pb.GetStoredRequest, _: Context) -> pb.GetStoredResponse:
        own = self._tenants.get(request.key.tenant)
        parts = own.get(request.key.response_id) if own else None
        return pb.GetStoredResponse(data=parts[request.wants_history] if parts else b"")

    async def DeleteStored(
        self, request: pb.DeleteStoredRequest, _: Context
    ) -> pb.DeleteStoredResponse:
        own = self._tenants.get(request.key.tenant)
        parts = own.pop(request.key.response_id, None) if own else None
        return pb.DeleteStoredResponse(was_stored=parts is not None)

    def _make_room(self, size: int) -> None:
        """At the cost of the tenant that holds the most, so that none can push the others out."""
        # Reading a cache's size also frees its expired entries.
        self._tenants = {name: cache for name, cache in self._tenants.items() if cache.currsize}
        caches = self._tenants.values()
        while sum(cache.currsize for cache in caches) + size > self._max_bytes:
            max(caches, key=lambda cache: cache.currsize).popitem()


def _size(parts: _Parts) -> int:
    return sum(map(len, parts)) + _OVERHEAD_BYTES
