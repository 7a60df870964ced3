"""One caller can neither learn of another's pictures nor spoil what is kept of them."""

import asyncio

import pytest
import torch

from kvrelay.core.media_tensors import unpack
from tests.router.harness import STALL, error_of, until
from tests.router.multimodal.pictures import FIRST_URL

pytestmark = pytest.mark.asyncio(loop_scope="module")

BODY = {"text": "User:<image>What is it?", "image_data": FIRST_URL}


async def test_tenants_share_no_digest_and_no_memory_for_the_same_picture(router):
    """Workers keep an item's features by its digest, and every key may read the memory's metric."""
    router.cluster.script = [STALL]
    memory, calls, held = router.engine.media.memory, [], [0]
    for salt in ("ann", "bob", "ann"):  # a tenant's key is part of the salt
        calls.append(asyncio.create_task(router.post("/generate", cache_salt=salt, **BODY)))
        await until(lambda: router.cluster.running == len(calls))
        held.append(memory.held_bytes)
    await router.http.post("/abort_request", json={"abort_all": True})
    await asyncio.gather(*calls)
    ann, bob, again = (each.media.tensors for each in router.cluster.requests)
    assert ann == again and not ann.keys() & bob.keys()
    assert held[2] - held[1] == held[1] > held[3] - held[2]
    [anns], [bobs] = (map(unpack, each.values()) for each in (ann, bob))
    assert torch.equal(anns["pixel_values"], bobs["pixel_values"])


async def test_a_refused_request_leaves_its_picture_usable(router):
    for wrong in ({"text": "<image><image>"}, {"text": "<image>" + " a" * 500}):
        error_of(await router.http.post("/generate", json=BODY | wrong), 400)
    await router.post("/generate", **BODY)
    await router.post("/generate", **BODY, cache_salt="fresh")
    after, fresh = router.cluster.requests
    assert after.prompt == fresh.prompt


async def test_a_link_cannot_be_as_long_as_a_file(router):
    response = await router.http.post(
        "/generate", json=BODY | {"image_data": "http://127.0.0.1/" + "é" * 70_000}
    )
    assert "at most 65536 characters in a link" in error_of(response, 400)["message"]
