"""A call with more prompts or choices than the workers have capacity for."""

import asyncio

import pytest

from benchmarks.rig.checkpoints import save_tiny_chat_model
from kvrelay.core.sampling_params import Grammar
from kvrelay.errors import Overloaded
from kvrelay.sampling.grammar import processes
from kvrelay_router.core.request_state import RequestBatch
from tests.router.dispatch.test_through_http import front_of, generate
from tests.sampling.test_grammar_isolation import constrained, slow_to_compile
from tests.support.fleets import site_of
from tests.support.gates import StepGate
from tests.support.in_process import in_process_cluster, until
from tests.support.tiny_models import random_tokens

SMALL = {"max_running_requests": 4, "max_queued_requests": 2}
PROMPTS = [random_tokens(20 + 3 * seed, seed) for seed in range(32)]
SAMPLED = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": 1}
CALLS = [
    ("/generate", {"input_ids": PROMPTS, "sampling_params": SAMPLED}),
    ("/generate", {"input_ids": PROMPTS[-1], "sampling_params": SAMPLED | {"n": 32}}),
    (
        "/generate",
        {
            "input_ids": PROMPTS,
            "sampling_params": SAMPLED,
            "return_logprob": True,
            "logprob_start_len": 0,
        },
    ),
    ("/encode", {"input_ids": PROMPTS}),
]


async def results_of(http, path, body):
    answers = (await http.post(path, json=body)).raise_for_status().json()
    return [each.get("output_ids") or each["embedding"] for each in answers]


@pytest.mark.parametrize("roles", [["decode"], ["prefill", "decode"]])
async def test_calls_larger_than_the_queues_are_fed_in_as_capacity_frees_up(tiny_model, roles):
    async with site_of(tiny_model, "decode") as site, front_of(site, tiny_model) as http:
        expected = [await results_of(http, *call) for call in CALLS]
    async with site_of(tiny_model, *roles, **SMALL) as site, front_of(site, tiny_model) as http:
        assert [await results_of(http, *call) for call in CALLS] == expected


async def test_a_request_is_served_while_another_callers_choices_fill_the_worker(tiny_model):
    body = {"input_ids": PROMPTS[0], "sampling_params": SAMPLED | {"n": 16, "max_new_tokens": 60}}
    async with site_of(tiny_model, "decode", **SMALL) as site, front_of(site, tiny_model) as http:
        undisturbed = await results_of(http, "/generate", body)
        gate, scheduler = (
            StepGate(site.workers[0], allowed=5),
            site.workers[0].engine.loop.scheduler,
        )
        choices = asyncio.create_task(results_of(http, "/generate", body))
        await until(lambda: gate.held and (len(scheduler.active), len(scheduler.waiting)) == (4, 2))
        other = generate(http, PROMPTS[1])
        await until(lambda: len(scheduler.waiting) == 3 or other.done())
        gate.allow(20)  # enough for its 8 tokens, and for no choice's 60
        assert (await other).status_code == 200
        gate.allow()
        assert await choices == undisturbed


async def test_a_batch_that_has_begun_is_not_shed(tiny_model):
    async with (
        site_of(tiny_model, "decode", max_running_requests=1) as site,
        front_of(site, tiny_model) as http,
    ):
        gate = StepGate(site.workers[0], allowed=2)
        batch = generate(http, PROMPTS[:3], seconds=4)
        await until(lambda: gate.held)
        assert (await generate(http, seconds=4)).status_code == 429  # so half has passed
        gate.allow()
        assert len((await batch).raise_for_status().json()) == 3


async def test_a_batch_does_not_wait_for_capacity_for_a_grammar_that_was_shed(
    tmp_path, monkeypatch
):
    async with in_process_cluster(save_tiny_chat_model(tmp_path), colocated=True) as cluster:
        assert await constrained(cluster, Grammar("regex", "yes|no"))
        monkeypatch.setattr(processes, "MAX_WAIT_SECONDS", 0.5)
        with pytest.raises(Overloaded, match="Too many slow grammars"):
            async with asyncio.timeout(20):
                await constrained(cluster, slow_to_compile(0), batch=RequestBatch())


async def test_a_refusal_names_the_prompt_at_fault(tiny_model):
    prompts = [*PROMPTS[:7], [5] * 5000, *PROMPTS[7:]]
    async with site_of(tiny_model, "decode") as site, front_of(site, tiny_model) as http:
        for path in ("/generate", "/encode"):
            error = (await http.post(path, json={"input_ids": prompts})).json()["error"]
            assert error["message"].startswith("At index 7 of the batch: ")
            assert "input_ids has 5000 tokens" in error["message"]
