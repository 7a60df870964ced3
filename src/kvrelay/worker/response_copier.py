"""Replaces the copies of stored responses that left with another worker, or will with this one.

Every holder decides alone, and all choose the same worker, for which a second copy changes nothing.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import grpc

from kvrelay.core.tasks import first_to_end
from kvrelay.rpc.channels import open_channel
from kvrelay.rpc.protocol import STORE_SECONDS, STORED_COPIES, storage_rank
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import ResponseStoreStub
from kvrelay.worker.response_cache import Entry, ResponseCache

log = logging.getLogger(__name__)

_BATCH_BYTES = 256 << 10
_SLICE_HASHES = 1024  # about a millisecond, after which the steps get as long
_PAUSE_SECONDS = 0.001
_TRIES = 3


class ResponseCopier:
    def __init__(self, worker_id: str, cache: ResponseCache) -> None:
        self._id = worker_id
        self._cache = cache
        self._fleet: Mapping[str, str] = {}
        self._has_news = asyncio.Event()
        self.is_busy = False

    def repair(self, fleet: Mapping[str, str]) -> None:
        """`fleet` has the address of each worker that is staying, by its id."""
        if fleet != self._fleet or not self.is_busy:
            self._fleet, self.is_busy = fleet, True
            self._has_news.set()

    async def run(self) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            await first_to_end(self._repair(self._fleet), self._wait_for_news())
            self.is_busy = self._has_news.is_set()

    async def _wait_for_news(self) -> None:
        await self._has_news.wait()

    async def _repair(self, fleet: Mapping[str, str]) -> None:
        for _ in range(_TRIES):
            owed = await self._owed(fleet)
            if all([await self._send(each, fleet[each], owed[each]) for each in owed]):
                return
            await asyncio.sleep(STORE_SECONDS)

    async def _owed(self, fleet: Mapping[str, str]) -> dict[str, list[Entry]]:
        """What each worker is to be sent."""
        owed, work = defaultdict[str, list[Entry]](list), 0
        for entry in self._cache.entries():
            holders = {each for each in (*entry.holders, self._id) if each in fleet}
            targets = []
            if not entry.response:  # a holder may have been out of reach of the deletion
                targets = list(holders - {self._id})
            elif (missing := STORED_COPIES - len(holders)) > 0:
                rank = partial(storage_rank, entry.response_id)
                targets = sorted(fleet.keys() - holders, key=rank)[:missing]
                work += len(fleet)
            for target in targets:
                owed[target].append(entry)
            if (work := work + 1) >= _SLICE_HASHES:
                work = 0
                await asyncio.sleep(_PAUSE_SECONDS)
        return owed

    async def _send(self, target: str, address: str, entries: list[Entry]) -> bool:
        channel = open_channel(address)
        try:
            stub, batch, size = ResponseStoreStub(channel), [], 0
            for entry in entries:
                batch.append(entry)
                size += entry.size
                if size >= _BATCH_BYTES or entry is entries[-1]:
                    await self._send_batch(stub, target, batch)
                    batch, size = [], 0
        except grpc.aio.AioRpcError as error:
            log.warning("Stored responses were not copied to %s: %s.", target, error.code().name)
            return False
        finally:
            await channel.close()
        return True

    async def _send_batch(self, stub: ResponseStoreStub, target: str, batch: list[Entry]) -> None:
        request, now = pb.CopyStoredRequest(), self._cache.now()
        sent = [(entry, bool(entry.response)) for entry in batch if entry.holders]
        for entry, _ in sent:
            stored = pb.PutStoredRequest(
                key=pb.StoredKey(tenant=entry.tenant, response_id=entry.response_id),
                response=entry.response,
                history=entry.history,
                holders=[*entry.holders, target] if entry.response else [],
            )
            request.copies.add(stored=stored, seconds_left=entry.expires_at - now)
        await stub.CopyStored(request, timeout=STORE_SECONDS)
        for entry, was_copied in sent:
            if not was_copied:
                entry.holders.discard(target)
            elif entry.holders:  # unless it has been evicted meanwhile
                entry.holders.add(target)
