"""Stored responses on real workers, and the bounds of one worker's store."""

import pytest

from kvrelay.errors import TooLarge, Unavailable
from kvrelay.rpc.protocol import MAX_STORED_RESPONSE_BYTES
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.worker.response_store import KEPT_SECONDS, ResponseStoreService
from tests.support.fleets import site_of

IDS = [f"resp_{number}" for number in range(24)]


async def test_responses_outlive_a_worker_and_reach_any_router(tiny_model):
    async with site_of(tiny_model, "decode", "decode") as site:
        writer = (await site.router()).dispatcher.responses
        for each in IDS[:12]:
            await writer.put("alice", each, each.encode(), b"history")
        await site.start("prefill")  # which changes where an id is looked for first
        reader = (await site.router()).dispatcher.responses
        for each in IDS[12:]:
            await reader.put("alice", each, each.encode(), b"history")
        assert await reader.get("bob", IDS[0], "response") is None
        assert not await reader.delete("bob", IDS[0])
        assert await reader.delete("alice", IDS[0])
        assert await writer.get("alice", IDS[0], "response") is None
        with pytest.raises(TooLarge):
            await writer.put("alice", "large", b"x", bytes(MAX_STORED_RESPONSE_BYTES))

        await site.stop(site.workers[0])
        for each in IDS[1:]:
            assert await reader.get("alice", each, "response") == each.encode()
        assert await writer.get("alice", IDS[1], "history") == b"history"

        await site.stop(site.workers[0])  # the last that the writer knows
        with pytest.raises(Unavailable):
            await writer.get("alice", IDS[1], "response")
        with pytest.raises(Unavailable):
            await writer.put("alice", "late", b"x", b"x")


async def put(store, tenant, response_id):
    key = pb.StoredKey(tenant=tenant, response_id=response_id)
    await store.PutStored(pb.PutStoredRequest(key=key, response=b"x", history=bytes(20_000)), None)


async def has(store, tenant, response_id):
    key = pb.StoredKey(tenant=tenant, response_id=response_id)
    return bool((await store.GetStored(pb.GetStoredRequest(key=key), None)).data)


async def test_a_full_store_evicts_from_the_tenant_that_holds_most():
    store = ResponseStoreService(max_bytes=100_000)  # for four
    await put(store, "bob", "oldest")
    for each in IDS:
        await put(store, "alice", each)
    assert [each for each in IDS if await has(store, "alice", each)] == IDS[-3:]
    assert await has(store, "bob", "oldest")


async def test_a_stored_response_expires():
    now = 0.0
    store = ResponseStoreService(now=lambda: now)
    await put(store, "alice", "one")
    now = KEPT_SECONDS - 1
    assert await has(store, "alice", "one")
    now = KEPT_SECONDS + 1
    assert not await has(store, "alice", "one")
