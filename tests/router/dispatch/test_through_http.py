"""What callers see of a fleet that changes its weights or is short of time."""

import asyncio
import contextlib

import httpx
import pytest

from kvrelay.config.settings import ModelSettings, RouterSettings
from kvrelay.errors import Superseded
from kvrelay_router.dispatch.eligibility import WorkerFilter
from kvrelay_router.entrypoints.server import serve_entrypoints
from tests.support.fleets import site_of
from tests.support.gates import StepGate
from tests.support.in_process import counters, until
from tests.support.processes import free_ports
from tests.support.tiny_models import random_tokens

PROMPT = random_tokens(100, seed=0)
UPDATE = "/update_weights_from_disk"


@contextlib.asynccontextmanager
async def front_of(site, model):
    with free_ports(2) as (port, grpc_port):
        served = ModelSettings(str(model), skip_tokenizer_init=True)
        async with (
            serve_entrypoints(
                (await site.router()).dispatcher,
                served,
                RouterSettings("127.0.0.1", port, grpc_port),
            ),
            httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False
            ) as http,
        ):
            yield http


def generate(http, prompt=PROMPT, seconds=600, n=1, **fields):
    sampling = {"max_new_tokens": 8, "ignore_eos": True, "temperature": 0, "n": n}
    body = {"input_ids": prompt, "sampling_params": sampling, **fields}
    headers = {"X-Request-Timeout": str(seconds)}
    return asyncio.create_task(http.post("/generate", json=body, headers=headers))


@pytest.mark.parametrize("n", [1, 2])
async def test_a_prompt_scored_just_before_an_update_is_scored_again(
    tiny_model, newer_model, n, monkeypatch
):
    wait, superseded = WorkerFilter.wait_for_decode, []

    async def later_choices_hear_last(self, state):
        try:
            return await wait(self, state)
        except Superseded:
            superseded.append(state)
            await asyncio.sleep(0.5 * (len(superseded) - 1))  # while the first one answers
            raise

    monkeypatch.setattr(WorkerFilter, "wait_for_decode", later_choices_hear_last)
    async with site_of(tiny_model, "prefill", "decode") as site, front_of(site, tiny_model) as http:
        prefill, decode = site.workers
        gate, scored = StepGate(prefill), {"return_logprob": True, "logprob_start_len": 0, "n": n}
        caught = generate(http, **scored)
        await until(lambda: gate.held)
        update = asyncio.create_task(http.post(UPDATE, json={"model_path": str(newer_model)}))
        await until(lambda: decode.engine.weights_id != prefill.engine.weights_id)
        gate.allow()
        (await update).raise_for_status()
        bodies = [
            (await each).raise_for_status().json() for each in (caught, generate(http, **scored))
        ]
    one, other = (body if n == 1 else body[0] for body in bodies)
    for name in ("input_token_logprobs", "output_token_logprobs"):
        assert one["meta_info"][name] == other["meta_info"][name]


async def test_a_batch_is_embedded_under_one_model_during_a_rollout(tiny_model, newer_model):
    async with site_of(tiny_model, "decode") as site:
        await site.start("decode", newer_model)
        async with front_of(site, tiny_model) as http:
            answer = await http.post("/v1/embeddings", json={"input": [PROMPT[:10]] * 4})
        assert all(counters(worker).steps for worker in site.workers)
    assert len({tuple(each["embedding"]) for each in answer.raise_for_status().json()["data"]}) == 1


async def test_an_update_aborts_requests_only_once_its_files_are_validated(tiny_model, newer_model):
    async def ending(path):
        gate, request = StepGate(site.workers[0], allowed=2), generate(http)
        await until(lambda: gate.held)
        body = {"model_path": str(path), "abort_all_requests": True}
        update = asyncio.create_task(http.post(UPDATE, json=body))
        await asyncio.wait([update, request], return_when=asyncio.FIRST_COMPLETED)
        gate.allow()
        return (await update).status_code, (await request).json()["meta_info"]["finish_reason"][
            "type"
        ]

    async with site_of(tiny_model, "decode") as site, front_of(site, tiny_model) as http:
        assert await ending(newer_model / "absent") == (400, "length")
        assert await ending(newer_model) == (200, "abort")


async def test_work_that_waits_behind_a_prefill_is_shed_before_it_starts(tiny_model):
    async with site_of(tiny_model, "prefill", "decode") as site, front_of(site, tiny_model) as http:
        gate, long = StepGate(site.workers[0]), generate(http, random_tokens(600, seed=1))
        await until(lambda: len(gate.held) == 2)
        hurried = {"json": {"input": PROMPT}, "headers": {"X-Request-Timeout": "3"}}
        too_long_for_decode = random_tokens(600, seed=2)
        answers = await asyncio.gather(
            generate(http, too_long_for_decode, seconds=3), http.post("/v1/embeddings", **hurried)
        )
        assert [(each.status_code, each.headers["Retry-After"]) for each in answers] == [
            (429, "1")
        ] * 2
        gate.allow()
        (await long).raise_for_status()
        assert sum(counters(worker).prompt_rows for worker in site.workers) == 599


async def test_a_choice_is_not_shed_while_it_waits_for_its_own_prompt(tiny_model):
    async with site_of(tiny_model, "prefill", "decode") as site, front_of(site, tiny_model) as http:
        gate, answer = StepGate(site.workers[0]), generate(http, seconds=4, n=2)
        await until(lambda: gate.held)
        assert (await generate(http, PROMPT, seconds=4)).status_code == 429  # so half has passed
        gate.allow()
        assert len((await answer).raise_for_status().json()) == 2
