"""Embeddings, classes and rewards, given exact vectors."""

import base64
import dataclasses
import json

import grpc
import numpy as np
import pytest
import torch

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from kvrelay_router.core.request_state import ModelVersion
from tests.router.harness import (
    LIMITS,
    VERSION,
    VOCAB_SIZE,
    WIDTH,
    error_of,
    rpc_failure,
    running_router,
    vector_of,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

EMBED = "/v1/embeddings"
CLASSIFIER = dataclasses.replace(LIMITS, generates=False, labels=3)
TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def normalized(prompt, dimensions=None):
    vector = torch.tensor(vector_of(prompt)[:dimensions])
    return pytest.approx(torch.nn.functional.normalize(vector, dim=0).tolist(), rel=1e-6)


def stub(router):
    return inference_pb2_grpc.InferenceStub(router.channel)


async def test_embeddings_are_normalized_ordered_and_counted(router, oracle):
    texts = ["One", "Two more words", "x"]
    prompts = [oracle.encode(text) for text in texts]
    reply = await router.post(EMBED, input=texts)
    assert reply["data"] == [
        {"object": "embedding", "index": index, "embedding": normalized(prompt)}
        for index, prompt in enumerate(prompts)
    ]
    tokens = sum(map(len, prompts))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (tokens, tokens)
    assert (await router.post(EMBED, input=prompts))["data"] == reply["data"]
    for one in (texts[0], prompts[0]):
        assert (await router.post(EMBED, input=one))["data"] == reply["data"][:1]
    assert await router.metric("kvrelay_requests_total", api="embeddings", outcome="stop") >= 4


async def test_dimensions_cut_before_normalizing_and_base64_is_the_same_float32(router):
    [floats] = (await router.post(EMBED, input=[7, 8], dimensions=2))["data"]
    [packed] = (await router.post(EMBED, input=[7, 8], dimensions=2, encoding_format="base64"))[
        "data"
    ]
    assert floats["embedding"] == pytest.approx([0.6, 0.8])
    assert base64.b64decode(packed["embedding"]) == np.array(floats["embedding"], "<f4").tobytes()


@pytest.mark.parametrize(
    ("path", "field"),
    [(EMBED, "input"), ("/v1/classify", "input"), ("/encode", "text"), ("/classify", "text")],
)
async def test_a_long_prompt_is_cut_on_request(router, oracle, path, field):
    router.cluster.current_limits = CLASSIFIER
    text = " ".join(map(str, range(400)))
    ids = oracle.encode(text)
    error_of(await router.http.post(path, json={field: text}), 400)
    await router.post(path, **{field: text}, truncate_prompt_tokens=-1)
    await router.post(path, **{field: text}, truncate_prompt_tokens=5, truncation_side="left")
    assert [each.prompt for each in router.cluster.pooled] == [ids[:512], ids[-5:]]


async def test_a_conversation_ends_with_its_last_message(router, oracle):
    def ids(messages, **options):
        return oracle.apply_chat_template(messages, return_dict=False, **options)

    await router.post(EMBED, messages=[TALK, TALK[:1]])
    await router.post("/encode", messages=TALK[:1], add_generation_prompt=True)
    await stub(router).Embed(pb.EmbedRequest(inputs=[{"chat": {"messages": TALK}}]))
    assert [request.prompt for request in router.cluster.pooled] == [
        ids(TALK),
        ids(TALK[:1]),
        ids(TALK[:1], add_generation_prompt=True),
        ids(TALK),
    ]


async def test_encode_answers_in_sglangs_shape(router):
    one = await router.post("/encode", input_ids=[7, 8], rid="mine")
    meta = one["meta_info"]
    assert one["embedding"] == normalized([7, 8])
    assert (meta["id"], meta["prompt_tokens"], meta["cached_tokens"]) == ("mine", 2, 1)
    assert meta["weight_version"] == VERSION.weight_version
    several = await router.post("/encode", input_ids=[[7, 8], [9]], rid="mine", priority=[1, 2])
    assert [each["meta_info"]["id"] for each in several] == ["mine_0", "mine_1"]
    assert [request.priority for request in router.cluster.pooled] == [0, 1, 2]


async def test_scores_are_raw_and_labels_come_from_the_config(tmp_path, tokenizer_folder):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {0: "sad", 1: "glad"}}))
    async with running_router(tmp_path, str(tokenizer_folder)) as router:
        router.cluster.current_limits = CLASSIFIER
        scores = vector_of([7, 8], classify=True)
        probabilities = pytest.approx(torch.tensor(scores).softmax(0).tolist(), rel=1e-6)
        for path in ("/classify", "/encode"):
            assert (await router.post(path, input_ids=[7, 8]))["embedding"] == scores
        assert (await router.post("/v1/classify", input=[7, 8]))["data"] == [
            {"index": 0, "label": "glad", "probs": probabilities, "num_classes": 3}
        ]
        request = pb.ClassifyRequest(inputs=[{"input_ids": {"ids": [7, 8]}}])
        [result] = (await stub(router).Classify(request)).results
        assert (result.label, result.scores) == ("glad", scores)
        assert list(result.probabilities) == probabilities
        info = (await router.http.get("/model_info")).json()
        assert (info["is_generation"], info["labels"]) == (False, ["sad", "glad", "LABEL_2"])


async def test_grpc_embeds_as_http_does(router, oracle):
    inputs = [{"text": "One"}, {"input_ids": {"ids": [7, 8]}}]
    reply = await stub(router).Embed(pb.EmbedRequest(inputs=inputs, dimensions=3))
    assert [list(each.values) for each in reply.embeddings] == [
        normalized(oracle.encode("One"), 3),
        normalized([7, 8], 3),
    ]
    assert (reply.usage.prompt_tokens, reply.weight_version) == (3, VERSION.weight_version)
    failure = await rpc_failure(stub(router).Embed(pb.EmbedRequest(inputs=inputs, dimensions=0)))
    assert failure[:2] == (grpc.StatusCode.INVALID_ARGUMENT, "dimensions")


async def test_a_model_is_asked_only_for_what_it_can_do(router):
    for path, body in (("/classify", {"text": "Hi"}), ("/v1/classify", {"input": "Hi"})):
        assert "no score head" in error_of(await router.http.post(path, json=body), 400)["message"]
    router.cluster.current_limits = CLASSIFIER
    response = await router.http.post("/generate", json={"text": "Hi"})
    assert "cannot generate" in error_of(response, 400)["message"]
    assert router.cluster.requests == router.cluster.pooled == []


async def test_a_batch_that_met_a_weight_update_is_run_again(router):
    router.cluster.versions = [ModelVersion("older", "", "zeroth")]
    replies = await router.post("/encode", input_ids=[[7], [8]])
    assert {each["meta_info"]["weight_version"] for each in replies} == {VERSION.weight_version}
    router.cluster.versions = [ModelVersion(str(number)) for number in range(6)]
    error_of(await router.http.post("/encode", json={"input_ids": [[7], [8]]}), 503)


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({}, "input", "exactly one"),
        ({"input": "a", "messages": TALK}, "input", "exactly one"),
        ({"input": []}, "input", "empty"),
        ({"input": ["a", ""]}, "input", "empty"),
        ({"messages": []}, "messages", "empty"),
        ({"messages": [TALK, []]}, "messages", "empty"),
        ({"input": [[5], [VOCAB_SIZE]]}, "input", "0 to"),
        ({"input": [5] * 513}, "input", "context length of 512"),
        ({"input": [[5]] * 2049}, "input", "at most 2048"),
        ({"input": [[5] * 512] * 2000}, "input", "1000512 tokens in all"),
        ({"input": "a", "dimensions": WIDTH + 1}, "dimensions", f"1 to {WIDTH}"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format", "base64"),
        ({"input": "a", "add_generation_prompt": True}, "add_generation_prompt", "needs messages"),
        ({"input": "a", "stream": True}, "stream", "not supported"),
    ],
)
async def test_bad_input_is_refused_before_any_work(router, body, field, words):
    error = error_of(await router.http.post(EMBED, json=body), 400)
    assert (error["param"], router.cluster.pooled) == (field, [])
    assert words in error["message"]
