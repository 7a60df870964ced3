"""The results that all calls hold together stay within the router's bounds."""

import asyncio
import tracemalloc

import grpc

from kvrelay.core.sampling_params import SampledToken
from kvrelay.rpc.convert import read_token, write_token
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc, worker_pb2
from tests.router.harness import (
    EOS,
    STALL,
    error_of,
    logprob_of,
    rpc_failure,
    running_router,
    until,
)

ASKED = list(range(1024))
PROMPT = list(range(3, 203))  # its logprobs take 1.6 MiB to hold, and 4 as JSON


def asking(**fields):
    return {"return_logprob": True, "token_ids_logprob": ASKED, **fields}


async def test_prompt_logprobs_are_bounded_across_calls_before_any_work(tokenizer_folder):
    body = asking(input_ids=PROMPT, logprob_start_len=0)
    message = pb.GenerateRequest(
        input_ids={"ids": PROMPT}, logprobs={"prompt_start": 1, "token_ids": ASKED}
    )
    async with running_router(tokenizer_folder, request_memory_mb=8) as router:
        cluster, stub = router.cluster, inference_pb2_grpc.InferenceStub(router.channel)
        cluster.stalls_prompts = True
        held = [asyncio.create_task(router.http.post("/generate", json=body)) for _ in range(4)]
        await until(lambda: cluster.running == 4)
        refusal = error_of(await router.http.post("/generate", json=body), 429)
        assert "--request-memory-mb" in refusal["message"]
        assert (await rpc_failure(stub.Generate(message)))[0] is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert len(cluster.scored) == 4
        await router.post("/generate", text="An ordinary request")

        for call in held:
            call.cancel()
        await until(lambda: not cluster.running)
        cluster.stalls_prompts = False
        rows = (await router.post("/generate", **body))["meta_info"]["input_token_ids_logprobs"]
    assert rows[1:] == [[[logprob_of(each), each, None] for each in ASKED]] * 199


async def test_answers_count_as_they_grow_unless_they_are_streamed_away(tokenizer_folder):
    sampling = {"max_new_tokens": 400, "n": 2}
    async with running_router(tokenizer_folder, result_memory_mb=4) as router:
        router.cluster.script = [*[[5] * 10] * 30, STALL]
        for stream in (False, True):  # SGLang's streams are cumulative
            body = asking(text="Hi", sampling_params=sampling, stream=stream)
            assert "--result-memory-mb" in (await router.http.post("/generate", json=body)).text

        router.cluster.script = [*[[5] * 10] * 30, [EOS]]
        request = pb.GenerateRequest(text="Hi", sampling=sampling, logprobs={"token_ids": ASKED})
        responses = inference_pb2_grpc.InferenceStub(router.channel).Generate(request)
        assert sum([len(each.output_logprobs) async for each in responses]) == 2 * 301


async def test_new_requests_cannot_take_the_memory_that_a_running_one_needs(tokenizer_folder):
    async with running_router(tokenizer_folder, request_memory_mb=4) as router:
        cluster, gate = router.cluster, asyncio.Event()
        cluster.stalls_prompts, cluster.script, scripted = True, [[5] * 300], cluster._generate

        async def gated(request):
            await gate.wait()
            async for update in scripted(request):
                yield update

        cluster._generate = gated
        body = asking(text="Hi", sampling_params={"max_new_tokens": 300})
        running = asyncio.create_task(router.post("/generate", **body))
        body = asking(input_ids=PROMPT, logprob_start_len=0)
        held = [asyncio.create_task(router.http.post("/generate", json=body)) for _ in range(2)]
        await until(lambda: cluster.running == 2)
        error_of(await router.http.post("/generate", json=body), 429)
        gate.set()
        assert len((await running)["output_ids"]) == 300
        for call in held:
            call.cancel()


def test_logprobs_from_a_worker_take_eight_bytes_each():
    asked, message = tuple((each, logprob_of(each)) for each in ASKED), worker_pb2.SequenceToken()
    write_token(message, SampledToken(1, -0.5, ((7, -0.25),), asked))
    tracemalloc.start()
    token = read_token(message)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (list(token.top_logprobs), tuple(token.asked_logprobs)) == ([(7, -0.25)], asked)
    assert held < 12 * len(asked)
