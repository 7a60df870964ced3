"""Promise 1 under every proposer: the tokens and logprobs of plain decoding, to the last bit."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.support.draft_heads import AGREEING_CASES, HEAD_CASES
from tests.support.engines import PLAIN, generate, running_engine
from tests.support.expert_families import EXPERT_CASES
from tests.support.fleets import site_of
from tests.support.gates import StepGate
from tests.support.hybrid_families import HYBRID_CASES
from tests.support.in_process import counters, in_process_cluster, until
from tests.support.speculation import flags_of, save_blurred_copy
from tests.support.tiny_models import random_tokens, save_tiny_model

pytestmark = pytest.mark.usefixtures("any_lengths")

NEW_TOKENS = 60
SMALL = {"max_running_requests": 8}


def requests_for(vocab):
    stem = random_tokens(50, 0, vocab)
    sampled = {"temperature": 0.8, "seed": 1}
    return [
        (stem + random_tokens(30, 1, vocab), {"top_logprobs": 2}),
        (stem + random_tokens(14, 2, vocab), sampled | {"top_p": 0.9, "hidden_states": True}),
        (stem[:33], sampled | {"frequency_penalty": 0.3, "repetition_penalty": 1.2}),
        (stem[:17], {"presence_penalty": 0.5, "logit_bias": ((1, 0.5),), "bad_words": ((2, 3),)}),
        (
            stem[:9],
            sampled | {"stop_token_ids": frozenset(range(0, vocab, 4)), "min_new_tokens": 9},
        ),
        ([3], sampled | {"seed": 2, "top_k": 3}),
    ]


@dataclass
class Setup:
    folder: Path
    flags: dict
    vocab: int = 500
    agrees: bool = True  # so that drafts are accepted as well as rejected
    answers: list | None = None  # each alone and cold, with every optimization off

    def ask(self, cluster, salts="aaaaaa"):
        requests = zip(requests_for(self.vocab), salts, strict=True)
        return asyncio.gather(*(cluster.generate(p, NEW_TOKENS, s, **x) for (p, x), s in requests))

    def check(self, answers, worker):
        for answer, expected in zip(answers, self.answers, strict=True):
            assert [
                x._replace(top_logprobs=tuple(x.top_logprobs)) for x in answer.tokens
            ] == expected
        counted = counters(worker)
        assert 20 * self.agrees <= counted.accepted_draft_tokens < counted.draft_tokens


def with_blurred_copy(save):
    def build(folder):
        target = save(folder / "target")
        return Setup(target, flags_of("standalone", save_blurred_copy(target, folder / "draft")))

    return build


def with_head(case, agrees=True):
    def build(folder):
        pair = case.save(folder)
        return Setup(pair.target, flags_of(pair.algorithm, pair.head), agrees=agrees)

    return build


def with_ngrams(folder):
    """With few tokens, every n-gram has come before."""
    return Setup(save_tiny_model(folder, vocab_size=5), flags_of("ngram"), vocab=5)


def hybrid_with_dense_draft(folder):
    case = HYBRID_CASES["qwen3.5"]
    target = replace(case, config=case.config | {"vocab_size": 4}).save(folder / "target")
    draft = save_tiny_model(folder / "draft", vocab_size=4)
    return Setup(target, flags_of("standalone", draft), vocab=4)


SETUPS = {
    "ngram": with_ngrams,
    "standalone": with_blurred_copy(save_tiny_model),
    "standalone, windows": with_blurred_copy(EXPERT_CASES["gpt-oss"].save),
    "standalone, hybrid": hybrid_with_dense_draft,
    **{name: with_head(case) for name, case in AGREEING_CASES.items()},
    "nextn, hybrid": with_head(HEAD_CASES["nextn, qwen3.5"], agrees=False),
}


SLOW = ("standalone, windows", "standalone, hybrid", "eagle", "nextn")


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in SETUPS]
)
def setup(request, tmp_path_factory):
    setup = SETUPS[request.param](tmp_path_factory.mktemp("models"))

    async def run_alone():
        async with running_engine(setup.folder, dtype="auto", **PLAIN) as engine:
            return [
                await generate(engine, p, NEW_TOKENS, **x) for p, x in requests_for(setup.vocab)
            ]

    setup.answers = asyncio.run(run_alone())
    assert len(setup.answers[4]) < NEW_TOKENS  # it stops
    return setup


@pytest.mark.parametrize(
    "options",
    [
        {"transport": "nixl"},
        {"colocated": True, "chunked_prefill_size": 23, "page_size": 5},
        pytest.param({**PLAIN, "page_size": 1}, marks=pytest.mark.slow),
    ],
    ids=["split", "colocated", "plain"],
)
async def test_in_a_batch_cold_and_then_cached(setup, options):
    async with in_process_cluster(setup.folder, **setup.flags, **SMALL, **options) as cluster:
        setup.check(await setup.ask(cluster), cluster.decode)
        setup.check(await setup.ask(cluster), cluster.decode)


async def test_after_retraction(setup):
    async with in_process_cluster(setup.folder, **setup.flags, **SMALL) as cluster:
        gate, scheduler = StepGate(cluster.decode), cluster.decode.engine.loop.scheduler
        answers = setup.ask(cluster, "abcdef")  # or some would wait for the pages of others
        await until(lambda: len(scheduler.active) == 6)
        taken = []

        def take_every_page():
            """So that none of them can grow, not even into the snapshots that they release."""
            if not scheduler.retractions:
                taken.extend(scheduler.cache.reserve([], scheduler.cache.available))

        cluster.decode.engine.loop.before_planning = take_every_page
        gate.allow()
        await until(lambda: scheduler.retractions)
        scheduler.cache.release(taken, ())
        cluster.decode.engine.loop.wake()
        setup.check(await answers, cluster.decode)


async def test_after_a_workers_death(setup):
    """Its streams go on from the middle of their drafts, on a worker with no cache."""
    async with site_of(setup.folder, "prefill", "decode", **setup.flags, **SMALL) as site:
        doomed, spare = site.workers[1], await site.start("decode", **setup.flags, **SMALL)
        cluster = await site.router(routing_policy="round_robin")
        gate = StepGate(doomed, allowed=6)
        answers = setup.ask(cluster)
        await until(lambda: gate.held and counters(doomed).steps == 6)
        await site.stop(doomed)
        setup.check(await answers, spare)
    assert any(answer.route.migrations for answer in answers.result())


async def test_with_a_prefill_worker_that_has_no_proposer(setup):
    options = setup.flags | SMALL | {"prefill_only": flags_of(None)}
    async with in_process_cluster(setup.folder, **options) as cluster:
        answers = await setup.ask(cluster)
        setup.check(answers, cluster.decode)
    assert answers[0].route.prefill_worker
    assert cluster.decode.puller.counters.failures == 0
