"""A wrong proposer only lowers acceptance, so its logits are compared with a plain reference."""

import asyncio

import pytest
import torch

from tests.support.draft_heads import AGREEING_CASES, HEAD_CASES
from tests.support.expert_families import EXPERT_CASES
from tests.support.in_process import counters, in_process_cluster
from tests.support.speculation import draft_lengths, flags_of, save_blurred_copy, watch_drafts
from tests.support.tiny_models import random_tokens, save_tiny_model, transformers_logits

STEM = random_tokens(40, seed=0, vocab=250)
PROMPTS = [STEM + random_tokens(13, seed=1, vocab=250), STEM[:33], STEM[:2]]
SMALL = {"dtype": "float32", "max_running_requests": 4, "chunked_prefill_size": 24}
TOLERANCE = 1e-4  # of the largest logit


def standalone(save):
    def build(folder):
        target = save(folder / "target")
        draft = save_blurred_copy(target, folder / "draft")

        def reference(tokens, drafted):
            return transformers_logits(draft, tokens + drafted)[len(tokens) - 1 :]

        return target, flags_of("standalone", draft), reference

    return build


def head(case):
    def build(folder):
        pair = case.save(folder)
        return pair.target, flags_of(pair.algorithm, pair.head), pair.reference.logits

    return build


QUICK = {
    "standalone": standalone(save_tiny_model),
    "eagle, agreeing": head(AGREEING_CASES["eagle"]),
    **{x: head(HEAD_CASES[x]) for x in ("eagle3", "nextn, deepseek-v3", "nextn, qwen3.5")},
}
SLOW = {
    "standalone, windows": standalone(EXPERT_CASES["gpt-oss"].save),
    "standalone, latent": standalone(EXPERT_CASES["deepseek-v3"].save),
    **{name: head(case) for name, case in HEAD_CASES.items() if name not in QUICK},
}


async def run(cluster, seen, reference, prompts=PROMPTS, new_tokens=22):
    """Checks every draft, and returns the answers."""
    seen.clear()
    requests = (cluster.generate(x, new_tokens, seed=at) for at, x in enumerate(prompts))
    answers = await asyncio.gather(*requests)
    await cluster.settle()
    assert {draft.seed for draft in seen} == set(range(len(prompts)))
    for draft in seen:
        tokens = prompts[draft.seed] + [token.id for token in answers[draft.seed].tokens]
        expected = reference(tokens[: draft.position + 1], draft.tokens[:-1])
        assert draft.context == 0
        for actual, wanted in zip(draft.logits, expected, strict=True):
            largest = wanted[wanted.isfinite()].abs().max()  # EAGLE's states grow, having no norm
            torch.testing.assert_close(actual / largest, wanted / largest, atol=TOLERANCE, rtol=0)
        assert draft.tokens == draft.logits.argmax(1).tolist()
    return answers


@pytest.fixture
def seen(monkeypatch):
    draft_lengths(monkeypatch, 0, 0, 1, 3, 4)
    return watch_drafts(monkeypatch)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
async def test_across_a_transfer_and_a_cache_hit(name, tmp_path, seen):
    target, flags, reference = (QUICK | SLOW)[name](tmp_path)
    async with in_process_cluster(target, **flags, **SMALL) as cluster:
        answers = await run(cluster, seen, reference)
        assert answers[0].route.transferred_tokens
        # The next turn goes on from pages that decode steps wrote, and another leaves the prompt.
        said = [token.id for token in answers[0].tokens]
        prompts = [PROMPTS[0] + said + STEM[:9], STEM[:32] + STEM[:12]]
        answers = await run(cluster, seen, reference, prompts, new_tokens=12)
        assert answers[0].route.cached_tokens >= 64


@pytest.mark.parametrize("name", ["standalone", "eagle3"])
async def test_from_the_host_tier(name, tmp_path, seen):
    target, flags, reference = QUICK[name](tmp_path)
    flags |= SMALL | {"colocated": True, "max_total_tokens": 256, "host_cache_gb": 0.05}
    async with in_process_cluster(target, **flags) as cluster:
        await run(cluster, seen, reference, PROMPTS[:1])
        for seed in range(10, 14):
            await cluster.generate(random_tokens(200, seed), 1)
        kv_manager = cluster.decode.engine.loop.scheduler.kv_manager
        cluster.decode.engine.draft_pool.raw.fill_(0xFF)
        await run(cluster, seen, reference, PROMPTS[:1])
    assert kv_manager.hit_tokens == {"pool": 0, "host": 48}


async def test_a_decode_worker_pulls_the_draft_models_kv_and_does_not_compute_it(tmp_path, seen):
    target, flags, reference = QUICK["standalone"](tmp_path)
    async with in_process_cluster(target, transport="nixl", **flags, **SMALL) as cluster:
        proposer = cluster.decode.engine.loop._executor._model_runner.proposer
        fill, filled = proposer._fill, []
        proposer._fill = lambda fills: (filled.extend(fills), fill(fills))
        await run(cluster, seen, reference, PROMPTS[:1])
    assert min(each.first for each in filled) >= len(PROMPTS[0]) - 1


async def test_a_draft_model_catches_up_with_pages_that_came_without_its_kv(tmp_path, seen):
    target, flags, reference = QUICK["standalone"](tmp_path)
    other = flags_of("standalone", save_blurred_copy(target, tmp_path / "other", noise=0.1))
    async with in_process_cluster(target, prefill_only=other, **flags, **SMALL) as cluster:
        await run(cluster, seen, reference, [random_tokens(150, seed=3)])


async def test_a_head_drafts_from_the_pages_after_those_that_came_without_its_kv(tmp_path, seen):
    target, flags, _ = QUICK["eagle, agreeing"](tmp_path)
    async with in_process_cluster(target, prefill_only=flags_of(None), **flags, **SMALL) as cluster:
        cluster.decode.engine.draft_pool.raw.fill_(0xFF)  # NaN
        await cluster.generate(PROMPTS[0], 60)
    assert {draft.context for draft in seen} == {64}
    assert all(draft.logits.isfinite().all() for draft in seen)
    assert counters(cluster.decode).accepted_draft_tokens > 20


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("name", AGREEING_CASES)
async def test_a_head_that_agrees_has_its_drafts_accepted(name, temperature, tmp_path, monkeypatch):
    draft_lengths(monkeypatch, 3)
    target, flags, _ = head(AGREEING_CASES[name])(tmp_path)
    async with in_process_cluster(target, **flags, **SMALL) as cluster:
        await asyncio.gather(*(cluster.generate(x, 80, temperature=temperature) for x in PROMPTS))
    counted = counters(cluster.decode)
    assert counted.accepted_draft_tokens > 0.7 * counted.draft_tokens > 100
