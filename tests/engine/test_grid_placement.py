"""Placement changes no answer under M-RoPE, cross-attention or target grids."""

import asyncio
from dataclasses import replace

import pytest
import torch

from kvrelay.errors import InvalidRequest
from kvrelay.kv_cache.page_hash import extend_hashes
from tests.support.fleets import begun, site_of
from tests.support.gates import StepGate, decoded_together
from tests.support.grid_families import GridModel, generate
from tests.support.in_process import in_process_cluster
from tests.support.speculation import script_ngrams
from tests.support.vision_models import picture

FLAGS = {"max_running_requests": 4}
TEXT = "Look at @ and then at @, and say what they have in common, in many words."
PICTURES = picture(0, 64, 30), picture(1, 70, 60)
NEW_TOKENS = 40


@pytest.fixture(scope="module", params=["qwen2.5-vl", "mllama", "glm-image"])
def model(request, tmp_path_factory):
    model = GridModel(request.param, tmp_path_factory.mktemp("model"))
    model.prompts = [model.prepare(TEXT, *PICTURES), model.prepare("And @?", picture(2))]
    model.plain = model.ids("No picture at all")

    async def alone():
        plainest = {"disable_cuda_graph": True, "disable_overlap_schedule": True}
        async with in_process_cluster(model.folder, colocated=True, **plainest) as cluster:
            return [(await each).tokens for each in requests(cluster, model)]

    model.expected = asyncio.run(alone())
    return model


def requests(cluster, model):
    pictured = [generate(cluster, prompt, NEW_TOKENS) for prompt in model.prompts]
    return [*pictured, cluster.generate(model.plain, NEW_TOKENS)]


def length_of(prompt):
    return prompt.media.layout.cross_prefix + len(prompt.tokens)


async def test_batching_chunked_prefill_transfers_and_cache_hits(model):
    async with in_process_cluster(model.folder, chunked_prefill_size=23, **FLAGS) as cluster:
        answers = await decoded_together(cluster.decode, *requests(cluster, model))
        encoder_runs = cluster.prefill.encoder.counters.runs
        again = await generate(cluster, model.prompts[0], NEW_TOKENS)
        assert cluster.prefill.encoder.counters.runs == encoder_runs == 3
        assert cluster.decode.encoder.counters.runs == 0
    assert [answer.tokens for answer in answers] == model.expected
    assert answers[0].route.transferred_tokens == length_of(model.prompts[0]) - 1
    assert again.tokens == model.expected[0]
    assert again.route.cached_tokens >= len(model.prompts[0].tokens) - 16


async def test_drafts_and_prompts_among_decode_rows(model, monkeypatch):
    prompts = [[0] * each.media.layout.cross_prefix + each.tokens for each in model.prompts] + [
        model.plain
    ]
    pairs = zip(prompts, model.expected, strict=True)
    wholes = [prompt + [token.id for token in output] for prompt, output in pairs]

    script_ngrams(monkeypatch, wholes, length=3, wrong_every=7)
    flags = {"speculative_algorithm": "ngram", "chunked_prefill_size": 37}
    async with in_process_cluster(model.folder, colocated=True, **flags | FLAGS) as cluster:
        answers = await asyncio.gather(*requests(cluster, model))
    assert [answer.tokens for answer in answers] == model.expected
    assert all(answer.route.verify_steps < NEW_TOKENS / 2 for answer in answers)


@pytest.mark.parametrize("colocated", [False, True])
async def test_retraction(model, colocated):
    pages = sum(-(-length_of(prompt) // 16) for prompt in model.prompts) + 2
    flags = {"max_total_tokens": 16 * pages, "disable_radix_cache": True} | FLAGS
    async with in_process_cluster(model.folder, colocated=colocated, **flags) as cluster:
        both = (generate(cluster, prompt, NEW_TOKENS) for prompt in model.prompts)
        answers = await decoded_together(cluster.decode, *both)
    assert sum(answer.route.retractions for answer in answers) > 0
    assert [answer.tokens for answer in answers] == model.expected[:2]


async def test_pages_that_come_back_from_host_memory(model):
    prompt, flags = model.prompts[0], {"max_total_tokens": 512, "host_cache_gb": 0.01} | FLAGS
    async with in_process_cluster(model.folder, colocated=True, **flags) as cluster:
        await generate(cluster, prompt, 1)
        await cluster.generate([7] * 511, 1)
        await cluster.settle()
        again = await generate(cluster, prompt, NEW_TOKENS)
    assert again.route.cached_tokens >= len(prompt.tokens) - 16
    assert again.tokens == model.expected[0]


async def test_rows_of_a_picture_that_reach_into_the_answer_are_refused(model):
    prompt = model.prompts[1]
    layout, length = prompt.media.layout, length_of(prompt)
    late = layout.runs[0]._replace(start=length + 1, stop=length + 2)
    media = replace(prompt.media, layout=replace(layout, runs=(*layout.runs, late)))
    async with in_process_cluster(model.folder, colocated=True, **FLAGS) as cluster:
        with pytest.raises(InvalidRequest, match="malformed"):
            await generate(cluster, replace(prompt, media=media))


async def test_failover_in_the_middle_of_a_stream(model):
    async with site_of(model.folder, "prefill", "decode", "decode", **FLAGS) as site:
        cluster = await site.router(disaggregate="always")
        gates = {worker.description.id: StepGate(worker, 9) for worker in site.workers[1:]}
        first, rest = await generate(cluster, model.prompts[0], NEW_TOKENS, start=begun)
        dying = first.route.decode_worker
        next(gate for name, gate in gates.items() if name != dying).allow()
        await site.stop(site.worker(dying))
        tokens, route = await rest
    assert route.migrations == 1
    assert tokens == model.expected[0]


def hashes_of(prompt, output=0):
    hashes, layout = [], prompt.media.layout
    extend_hashes(
        hashes, b"root", [0] * layout.cross_prefix + prompt.tokens + [7] * output, 16, layout
    )
    return hashes


def test_another_picture_shares_no_page_from_its_first_token_on(model):
    one, other = (model.prepare(f"@{TEXT[9:18]}" * 3, *[picture(seed)] * 3) for seed in (3, 4))
    assert one.tokens == other.tokens
    assert set(hashes_of(one)).isdisjoint(hashes_of(other))


def test_another_target_grid_shares_no_page_of_the_output(tmp_path):
    glm = GridModel("glm-image", tmp_path / "glm")
    ids = glm.ids("A text of 16 ids")
    tall, wide = (
        hashes_of(glm.prepare(ids, {"image_grid_thw": torch.tensor([grid])}), output=48)
        for grid in ([1, 8, 6], [1, 6, 8])
    )
    assert [one == other for one, other in zip(tall, wide, strict=True)] == [True] + [False] * 3


def test_a_later_picture_changes_no_earlier_page_hash(tmp_path):
    qwen = GridModel("qwen2.5-vl", tmp_path)
    first = hashes_of(qwen.prepare("@" + "words " * 10, PICTURES[0]))
    assert hashes_of(qwen.prepare("@" + "words " * 10 + "@", *PICTURES))[: len(first)] == first
