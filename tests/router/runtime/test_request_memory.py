"""Bodies, messages and prompts count against one bound, until their requests end."""

import asyncio
import gc
import json
import platform
import tracemalloc
from contextlib import closing, suppress
from dataclasses import replace

import grpc
import psutil
import pytest
import pytest_asyncio

from kvrelay import errors
from kvrelay.config.settings import RouterSettings
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from kvrelay_router.core.request import MAX_BODY_BYTES
from kvrelay_router.entrypoints import server
from kvrelay_router.entrypoints.http.body import reader as body_reader
from kvrelay_router.runtime import heap, request_memory
from kvrelay_router.runtime.request_memory import RequestMemory, hold
from tests.router.harness import EOS, LIMITS, STALL, error_of, rpc_failure, running_router, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

MIB = 2**20
# One fits in the 7 MiB that large requests may have, and two do not.
LARGE_BODY = {"prompt": "Hi", "user": "x" * (4 * MIB)}
LARGE_MESSAGE = pb.GenerateRequest(
    chat={"messages": [{"role": "user", "content": "Hi"}]},
    constraint={"json_schema": json.dumps({"title": "x" * 180_000})},
)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_router(tokenizer_folder):
    made = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            server, "RequestMemory", lambda *given: made.append(RequestMemory(*given)) or made[0]
        )
        async with running_router(tokenizer_folder, request_memory_mb=8) as router:
            [router.memory] = made
            yield router


@pytest_asyncio.fixture(autouse=True, loop_scope="module")
async def all_is_given_back(router):
    yield
    await until(lambda: router.memory.requests.held_bytes == 0)


async def assert_only_large_requests_are_refused(router):
    router.cluster.script = [[EOS]]
    response = await router.http.post("/v1/completions", json=LARGE_BODY)
    assert "--request-memory-mb" in error_of(response, 429)["message"]
    code, _, words = await rpc_failure(InferenceStub(router.channel).Generate(LARGE_MESSAGE))
    assert code is grpc.StatusCode.RESOURCE_EXHAUSTED and "Try again" in words
    await router.post("/v1/completions", prompt="Hi", user="x" * 500_000)


@pytest.mark.parametrize("entrypoint", ["http", "grpc"])
async def test_a_running_request_counts_for_http_and_grpc_until_its_client_disconnects(
    router, entrypoint
):
    router.cluster.script = [STALL]
    if entrypoint == "http":
        call = asyncio.create_task(router.post("/v1/completions", **LARGE_BODY))
    else:
        call = InferenceStub(router.channel).Generate(LARGE_MESSAGE)
    await until(lambda: router.cluster.running)
    await assert_only_large_requests_are_refused(router)
    call.cancel()
    await until(lambda: router.memory.requests.held_bytes == 0)
    await router.post("/v1/completions", **LARGE_BODY)


async def test_stalled_uploads_keep_out_large_requests_only_and_not_for_ever(router, monkeypatch):
    async def stalled_upload():
        reader, writer = await asyncio.open_connection("127.0.0.1", router.settings.port)
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {5 * MIB + 1}\r\n\r\n"
        writer.write(head.encode() + bytes(5 * MIB))
        return reader, writer

    _, writer = await stalled_upload()
    await until(
        lambda: router.memory.requests.held_bytes == 5 * MIB - request_memory.UNCOUNTED_BYTES
    )
    await assert_only_large_requests_are_refused(router)
    writer.close()
    await until(lambda: router.memory.requests.held_bytes == 0)

    monkeypatch.setattr(body_reader, "MAX_UPLOAD_SECONDS", 0.5)
    reader, writer = await stalled_upload()
    assert b" 504 " in await reader.readline()
    writer.close()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [[5] * 500] * 1000}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": ""}] * 9000}),
        ("/v1/completions", {"prompt": "Hi", "user": "x" * (2 * MIB) + "😀"}),
        ("/tokenize", {"prompt": "😀🦊" * 110_000}),
        ("/detokenize", {"tokens": [[37_512] * 1000] * 150}),
    ],
    ids=["ids", "messages", "wide text", "tokens", "texts"],
)
async def test_a_body_counts_as_what_it_grows_into(router, path, body):
    router.cluster.current_limits = replace(LIMITS, context_length=8192, pool_tokens=8192)
    assert len(json.dumps(body)) < 3 * MIB
    response = await router.http.post(path, json=body)
    assert "--request-memory-mb" in error_of(response, 413)["message"]


@pytest.mark.parametrize("entrypoint", ["http", "grpc"])
@pytest.mark.parametrize("ending", ["answered", "unparsed", "refused", "failed", "hung up"])
async def test_no_request_waits_for_a_collection_to_be_freed(router, entrypoint, ending):
    def fail(request):
        raise errors.Unavailable("Gone.")

    router.cluster.script = {"failed": fail, "hung up": [STALL]}.get(ending, [[EOS]])
    # The template leaves a name out, so the prompt stays short.
    turn = {"role": "nobody" if ending == "refused" else "user", "content": "Hi", "name": "x" * MIB}
    if entrypoint == "http":
        raw = json.dumps({"messages": [turn]}).encode()
    else:
        raw = pb.GenerateRequest(chat={"messages": [turn]}).SerializeToString()
    raw += b"\xff" if ending == "unparsed" else b""

    async def send():
        if entrypoint == "http":
            head = f"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: {len(raw)}\r\nhost: "
            reader, writer = await asyncio.open_connection("127.0.0.1", router.settings.port)
            with closing(writer):
                writer.writelines([head.encode(), b"localhost\r\n\r\n", raw])
                await reader.readline()
        else:
            with suppress(grpc.aio.AioRpcError):
                await router.channel.unary_unary("/kvrelay.v1.Inference/Generate")(raw)

    gc.disable()
    tracemalloc.start()
    try:
        call = asyncio.create_task(send())
        if ending == "hung up":
            await until(lambda: router.cluster.running)
            call.cancel()
        await asyncio.wait([call])
        assert tracemalloc.get_traced_memory()[1] > MIB
        await until(lambda: tracemalloc.get_traced_memory()[0] < MIB, seconds=3)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is asked.")
async def test_what_a_large_request_freed_goes_back_to_the_system(monkeypatch):
    monkeypatch.setattr(heap, "_TRIM_DELAY_SECONDS", 0)
    process = psutil.Process()
    with RequestMemory(RouterSettings(), MAX_BODY_BYTES).call():
        hold(200 * MIB)
        blocks = [b"x" * (64 * 2**10) + bytes(1) for _ in range(3200)]
        del blocks[:-1]  # the last is in the way of the heap's shrinking
        before = process.memory_info().rss
    await until(lambda: process.memory_info().rss < before - 100 * MIB)
