"""Every answer says which weights gave it."""

from dataclasses import replace

import openai
import pytest

from kvrelay.client.pooling import read_embeddings
from kvrelay.client.responses import read_part
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from tests.router.harness import EOS, MODEL_NAME, ROUTE, VERSION

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPTS = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}
FIRST, SECOND = ("first", "fp_1"), ("second", "fp_2")
WITH_USAGE = {"stream_options": {"include_usage": True}}


def named_in(body):
    return body["metadata"]["weight_version"], body["system_fingerprint"]


@pytest.mark.parametrize("path", PROMPTS)
async def test_openai_replies_and_all_their_chunks(router, path):
    router.cluster.script = [[100], [101], [102], [EOS]]
    events = await router.stream(path, **PROMPTS[path], **WITH_USAGE)
    assert len(events) >= 5
    assert set(map(named_in, [*events, await router.post(path, **PROMPTS[path])])) == {FIRST}


async def test_openais_client_finds_the_fingerprint(router):
    url = str(router.http.base_url.join("/v1"))
    client = openai.AsyncOpenAI(base_url=url, api_key="-", http_client=router.http)
    reply = await client.chat.completions.create(
        model=MODEL_NAME, **PROMPTS["/v1/chat/completions"]
    )
    assert reply.system_fingerprint == "fp_1"


async def test_generate_vectors_and_grpc(router):
    router.cluster.script = [[100], [101], [102], [EOS]]
    scored = await router.post("/generate", input_ids=[5, 6], sampling_params={"max_new_tokens": 0})
    encoded = await router.post("/encode", text="Hi")
    for body in (*await router.stream("/generate", text="Hi"), scored, encoded):
        meta = body["meta_info"]
        assert (meta["weight_version"], meta["system_fingerprint"]) == FIRST
    assert named_in(await router.post("/v1/embeddings", input="Hi")) == FIRST

    stub = InferenceStub(router.channel)
    results = [read_part(part) async for part in stub.Generate(pb.GenerateRequest(text="Hi"))]
    results.append(read_embeddings(await stub.Embed(pb.EmbedRequest(inputs=[{"text": "Hi"}]))))
    assert {(each.weight_version, each.system_fingerprint) for each in results} == {FIRST}


async def test_a_reply_whose_choices_had_different_weights_names_each(router):
    run = router.cluster.run
    later = replace(ROUTE, weight_version="second", system_fingerprint="fp_2")

    async def by_prompt(request):
        async for update in run(request):
            yield replace(update, route=later) if request.prompt == [6] else update

    router.cluster.script = [[100], [101], [EOS]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router.cluster, "run", by_prompt)
        reply = await router.post("/v1/completions", prompt=[[5], [6]])
        *chunks, usage = await router.stream("/v1/completions", prompt=[[5], [6]], **WITH_USAGE)
    assert named_in(reply) == named_in(usage) == ("first,second", "fp_1,fp_2")
    assert list(map(named_in, reply["choices"])) == [FIRST, SECOND]
    assert {(x["choices"][0]["index"], named_in(x)) for x in chunks} == {(0, FIRST), (1, SECOND)}


async def test_vectors_from_workers_that_round_differently_name_both(router):
    router.cluster.versions = [replace(VERSION, base_fingerprint="fp_2")]
    reply = await router.post("/v1/embeddings", input=["a", "b"])
    assert named_in(reply) == ("first", "fp_1,fp_2")
