"""Embeddings, adapters, hidden states and aborts, from both clients through a real router."""

import asyncio
import dataclasses

import numpy as np
import pytest

import kvrelay
from kvrelay import errors
from tests.router.harness import EOS, LIMITS, STALL, WIDTH, state_before, until, vector_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

HELLO, WORLD = 19556, 905
MESSAGES = [{"role": "user", "content": "Hello"}]


def unit(vector):
    return pytest.approx((vector / np.linalg.norm(vector)).tolist(), abs=1e-6)


async def test_one_input_or_many_of_any_kind_are_embedded(client, cluster):
    inputs = ["Hello world", [5, 6, 7], MESSAGES]
    together = await client.embed(inputs, rid="mine", priority=3)
    chat = max((request.prompt for request in cluster.pooled), key=len)
    assert HELLO in chat
    prompts = [[HELLO, WORLD], [5, 6, 7], chat]
    assert together.vectors == [unit(vector_of(prompt)) for prompt in prompts]
    assert (together.rid, together.usage.prompt_tokens) == ("mine", sum(map(len, prompts)))
    assert {request.priority for request in cluster.pooled} == {3}
    for one, vector in zip(inputs, together.vectors, strict=True):
        assert (await client.embed(one)).vectors == [vector]
    assert (await client.embed("Hello", dimensions=2)).vectors == [unit([3, 4])]


async def test_documents_are_ranked(client, cluster):
    cluster.current_limits = dataclasses.replace(LIMITS, generates=False)
    documents = ["Hello", "A", "Hello world"]
    ranking = await client.rerank("Hello world", documents, top_n=2, rid="mine", priority=3)
    assert [each.index for each in ranking.results] == [2, 0]
    assert (ranking.results[0].score, ranking.rid) == (pytest.approx(1), "mine")
    assert {request.priority for request in cluster.pooled} == {3}
    for options, param in (({"top_n": -1}, "top_n"), ({"instruction": "Be fair"}, "instruction")):
        with pytest.raises(errors.InvalidRequest) as caught:
            await client.rerank("Hello", documents, **options)
        assert caught.value.param == param


async def test_inputs_are_cut_on_the_right_unless_told_otherwise(client, cluster):
    await client.embed([5, 6, 7], truncate_prompt_tokens=2)
    await client.embed([5, 6, 7], truncate_prompt_tokens=2, truncation_side="left")
    assert [request.prompt for request in cluster.pooled] == [[5, 6], [6, 7]]


async def test_inputs_are_classified(client, cluster):
    cluster.current_limits = dataclasses.replace(LIMITS, labels=3)
    (result,) = (await client.classify([[5, 6]])).results
    assert (result.label, result.scores) == ("LABEL_1", [1, 2, -5])
    assert result.probabilities == pytest.approx(np.exp([1, 2, -5]) / np.exp([1, 2, -5]).sum())
    assert (await client.model_info()).labels == ["LABEL_0", "LABEL_1", "LABEL_2"]


@pytest.mark.parametrize(
    ("inputs", "options", "param"),
    [
        ("Hello", {"temperature": 0}, "temperature"),
        ("Hello", {"dimensions": -1}, "dimensions"),
        ("Hello", {"dimensions": WIDTH + 1}, "dimensions"),
        (kvrelay.InputEmbeds([[0.0] * WIDTH]), {}, "inputs"),
        ([], {}, "inputs"),
        (["Hello", 5], {}, "prompt"),
        (None, {}, "prompt"),
    ],
)
async def test_a_bad_call_to_embed_names_its_cause(client, inputs, options, param):
    with pytest.raises(errors.InvalidRequest) as refusal:
        await client.embed(inputs, **options)
    assert refusal.value.param == param


async def test_adapters_come_and_go_and_each_item_has_its_own(client, cluster, tmp_path):
    await client.load_lora_adapter("sql", tmp_path)
    assert await client.load_lora_adapter("law", "a/b") == {"sql": str(tmp_path), "law": "a/b"}
    await client.generate_batch([[5], [6], [7]], [{"lora_path": "sql"}, {"adapter": "law"}, {}])
    used = {request.prompt[0]: request.adapter for request in cluster.requests}
    assert used == {5: "sql", 6: "law", 7: ""}
    assert await client.unload_lora_adapter("sql") == {"law": "a/b"}
    assert (await client.model_info()).adapters == {"law": "a/b"}
    with pytest.raises(errors.NotFound):
        await client.generate([5], lora_path="sql")


async def test_a_programs_choices_are_scored_under_its_adapter(target, cluster):
    @kvrelay.function
    def choose(s):
        s += "Hello" + kvrelay.select("word", [" world", " there"])

    await cluster.load_adapter("sql", "a/b")
    with kvrelay.Client(target) as client:
        await asyncio.to_thread(choose.run, backend=client, lora_path="sql")
    assert [request.adapter for request in cluster.scored] == ["sql", "sql"]


async def test_weights_are_updated(client):
    assert await client.update_weights_from_disk("a/b", weight_version="second") == "second"
    with pytest.raises(errors.InvalidRequest, match="broken"):
        await client.update_weights_from_disk("broken")
    info = await client.model_info()
    assert (info.model_path, info.weight_version) == ("a/b", "second")


async def test_hidden_states_come_out_and_embeddings_go_in(client, cluster):
    cluster.script = [[HELLO], [WORLD, EOS]]
    answer = await client.generate([5, 6, 7], return_prompt_hidden_states=True)
    assert answer.hidden_states == list(map(state_before, answer.output_ids))
    assert answer.prompt_hidden_states == [state_before(6), state_before(7)]
    assert (await client.generate([5, 6], return_hidden_states=False)).hidden_states == []

    rows = np.arange(3 * WIDTH, dtype=np.float32).reshape(3, WIDTH)
    assert (await client.generate(kvrelay.InputEmbeds(rows))).usage.prompt_tokens == 3
    assert cluster.requests[-1].input_embeds == rows.tobytes()


async def test_scaled_logprobs_and_priority_reach_the_cluster(client, cluster):
    scaled = {"temp_scaled_logprobs": True, "top_p_normalized_logprobs": True}
    await client.generate([5], temperature=0.5, top_p=0.75, priority=-2, **scaled)
    (request,) = cluster.requests
    scale = request.sampling.logprob_scale
    assert (scale.temperature, scale.top_p, request.priority) == (0.5, 0.75, -2)


@pytest.mark.parametrize("which", [{"rid": "mine"}, {"abort_all": True}])
async def test_an_aborted_answer_says_so(client, cluster, which):
    cluster.script = [[HELLO], STALL]
    pending = asyncio.ensure_future(client.generate("Hello", rid="mine"))
    await until(lambda: cluster.running)
    with pytest.raises(errors.InvalidRequest, match="either"):
        await client.abort()
    await client.abort(**which)
    assert (await pending).finish_reason == "abort"


async def test_the_server_is_described_as_over_http(client, shared_router):
    assert await client.server_info() == (await shared_router.http.get("/server_info")).json()
    assert await client.detokenize([HELLO, WORLD, EOS]) == "Hello world"
    assert await client.detokenize([EOS], skip_special_tokens=False) == "<|im_end|>"
