"""The ResponseStore service. Routers share nothing, so stored responses live on the workers."""

import time
from collections.abc import Callable

import grpc

from kvrelay.rpc.convert import Context
from kvrelay.rpc.protocol import MAX_STORED_RESPONSE_BYTES
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import ResponseStoreServicer
from kvrelay.worker.response_cache import Entry, ResponseCache
from kvrelay.worker.response_copier import ResponseCopier

MAX_BYTES = 256 * 2**20
KEPT_SECONDS = 24 * 3600.0
_IN_TRANSIT_SECONDS = 60.0  # far longer than a copy can be on its way


class ResponseStoreService(ResponseStoreServicer):
    def __init__(
        self, worker_id: str, max_bytes: int = MAX_BYTES, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._cache = ResponseCache(max_bytes, now)
        self.copier = ResponseCopier(worker_id, self._cache)

    async def PutStored(
        self, request: pb.PutStoredRequest, context: Context
    ) -> pb.PutStoredResponse:
        if len(request.response) + len(request.history) > MAX_STORED_RESPONSE_BYTES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the response is too large")
        self._keep(request, KEPT_SECONDS)
        return pb.PutStoredResponse()

    async def GetStored(self, request: pb.GetStoredRequest, _: Context) -> pb.GetStoredResponse:
        if not (entry := self._cache.get(request.key.tenant, request.key.response_id)):
            return pb.GetStoredResponse()
        return pb.GetStoredResponse(data=entry.history if request.wants_history else entry.response)

    async def DeleteStored(
        self, request: pb.DeleteStoredRequest, _: Context
    ) -> pb.DeleteStoredResponse:
        entry = self._cache.get(request.key.tenant, request.key.response_id)
        was_stored = bool(entry and entry.response)
        self._keep(pb.PutStoredRequest(key=request.key), _IN_TRANSIT_SECONDS)
        return pb.DeleteStoredResponse(was_stored=was_stored)

    async def RepairStored(
        self, request: pb.RepairStoredRequest, _: Context
    ) -> pb.RepairStoredResponse:
        self.copier.repair(dict(request.addresses))
        return pb.RepairStoredResponse()

    async def CopyStored(self, request: pb.CopyStoredRequest, _: Context) -> pb.CopyStoredResponse:
        for copy in request.copies:
            self._keep(copy.stored, copy.seconds_left)
        return pb.CopyStoredResponse()

    def _keep(self, stored: pb.PutStoredRequest, seconds: float) -> None:
        """What is already here keeps its expiry, and a tombstone wins over any copy."""
        tenant, response_id = stored.key.tenant, stored.key.response_id
        if (entry := self._cache.get(tenant, response_id)) is None:
            parts, expiry = (stored.response, stored.history), self._cache.now() + seconds
            self._cache.add(Entry(tenant, response_id, *parts, expiry, set(stored.holders)))
        elif not stored.response:
            self._cache.erase(entry)
        else:
            entry.holders.update(stored.holders)
