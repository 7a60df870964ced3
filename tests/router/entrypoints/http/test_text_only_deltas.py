"""The fast paths for text-only deltas give the same output as the general ones."""

from dataclasses import replace

import pytest

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from kvrelay_router.serving.output_processor import Delta
from tests.router.harness import EOS, ROUTE

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEXT = ' "Parrots" \\ 🦜🦜 say\n\n鸚鵡 \0 %b <|im_start|> and data: [DONE] more'
PROMPTS = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 100},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}


@pytest.fixture
def speaking(router, oracle):
    """In updates of one to three tokens, from a request that moves half way."""
    ids = oracle.encode(TEXT)

    def script(request):
        left, size, router.cluster.route = ids, 0, ROUTE
        while left:
            size = size % 3 + 1
            yield left[:size]
            left = left[size:]
            if len(left) < len(ids) / 2 and router.cluster.route is ROUTE:
                router.cluster.route = replace(ROUTE, decode_worker="decode-2", cached_tokens=0)
        yield [EOS]

    router.cluster.script = script
    return router


@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("in_every_event", [False, True])
async def test_http_events_are_the_same(speaking, monkeypatch, path, n, in_every_event):
    usage = {"include_usage": True, "continuous_usage_stats": in_every_event}

    async def events():
        body = {**PROMPTS[path], "rid": "mine", "n": n, "stream_options": usage}
        return [event | {"created": 0} for event in await speaking.stream(path, **body)]

    fast = await events()
    monkeypatch.setattr(Delta, "is_text_only", False)
    assert fast == await events()


@pytest.mark.parametrize("n", [1, 3])
async def test_grpc_responses_are_the_same(speaking, monkeypatch, n):
    async def responses():
        request = pb.GenerateRequest(text="Hi", request_id="mine", sampling={"n": n})
        call = inference_pb2_grpc.InferenceStub(speaking.channel).Generate(request)
        return [response async for response in call]

    fast = await responses()
    assert {response.route.decode_worker for response in fast} == {"decode-1", "decode-2"}
    monkeypatch.setattr(Delta, "is_text_only", False)
    assert fast == await responses()


async def test_text_and_offsets_are_those_of_an_answer_that_looks_for_a_stop(speaking):
    async def choices(**body):
        path = "/v1/completions"
        events = await speaking.stream(path, **PROMPTS[path], logprobs=0, **body)
        return [event["choices"] for event in events]

    fast = await choices()
    assert "".join(each["text"] for (each,) in fast) == TEXT.replace("<|im_start|>", "")
    assert fast == await choices(stop="§")
