"""Batches in which some items fail, or meet a full server."""

import asyncio
import collections

import pytest

import kvrelay
from kvrelay import errors
from tests.router.harness import EOS, LIMITS, STALL, until
from tests.support.processes import wait_for

pytestmark = pytest.mark.asyncio(loop_scope="module")

TOO_LONG = [5] * (LIMITS.context_length + 1)


def repeat_the_prompt(request):
    return [[*request.prompt, EOS]]


def full_at_first(refusals):
    """A script that refuses each prompt so many times."""
    tries = collections.Counter()

    def script(request):
        tries[tuple(request.prompt)] += 1
        is_refused = tries[tuple(request.prompt)] <= refusals
        return (
            [errors.Overloaded("The queue is full.")] if is_refused else [[request.prompt[0], EOS]]
        )

    return script


async def test_an_over_long_prompt_is_named_and_costs_no_other_its_answer(client, cluster):
    cluster.script = repeat_the_prompt
    prompts = [[100 + index] for index in range(300)]
    prompts[137] = prompts[200] = TOO_LONG
    with pytest.raises(errors.InvalidRequest, match=r"^Prompt 137: ") as raised:
        await client.generate_batch(prompts)

    error = raised.value
    assert (error.batch_index, error.param) == (137, "input_ids")
    for prompt, result in zip(prompts, error.batch_results, strict=True):
        if prompt is TOO_LONG:
            assert isinstance(result, errors.InvalidRequest)
        else:
            assert result.output_ids == [*prompt, EOS]


async def test_a_prompt_that_the_client_itself_refuses_is_named_too(client, cluster):
    with pytest.raises(errors.InvalidRequest, match=r"^Prompt 1: .*tempreture") as raised:
        await client.generate_batch([[5], [6]], [{}, {"tempreture": 0}])
    assert raised.value.batch_results[0].output_ids == [EOS]


async def test_an_input_to_embed_that_the_client_itself_refuses_is_named(client):
    with pytest.raises(errors.InvalidRequest, match=r"^Input 1: "):
        await client.embed([[5], [6, "seven"]])


async def test_a_batch_runs_no_more_prompts_at_once_than_its_concurrency(client, cluster):
    at_once = []
    cluster.script = lambda request: at_once.append(cluster.running) or [[7]] * 20 + [[EOS]]
    assert len(await client.generate_batch([[5]] * 30, concurrency=3)) == 30
    assert max(at_once) <= 3


async def test_a_batch_retries_when_overloaded_but_a_single_call_does_not(client, cluster):
    cluster.script = full_at_first(refusals=2)
    answers = await client.generate_batch([[5], [6], [7]])
    assert [answer.output_ids[0] for answer in answers] == [5, 6, 7]
    with pytest.raises(errors.Overloaded):
        await client.generate([8])


async def test_a_batch_retries_no_longer_than_its_timeout(client, cluster):
    cluster.script = [errors.Overloaded("The queue is full.")]
    with pytest.raises((errors.Overloaded, errors.TimedOut), match=r"^Prompt 0: "):
        await asyncio.wait_for(client.generate_batch([[5]], timeout=0.3), 20)


async def test_closing_the_client_ends_its_batch(client, cluster):
    cluster.script = [STALL]
    batch = asyncio.ensure_future(client.generate_batch([[5]] * 10, concurrency=2))
    await until(lambda: cluster.running == 2)
    await client.close()
    with pytest.raises(errors.Aborted):
        await asyncio.wait_for(batch, 20)


async def test_a_program_that_raises_costs_no_other_run_its_state(target, cluster):
    started = []

    @kvrelay.function
    def divide(s, by):
        started.append(by)
        s += f"One by {by}" + kvrelay.gen("answer")
        return 1 / by

    cluster.script = full_at_first(refusals=1)
    runs = [{"by": 2}, {"by": 0}, {"by": 4}]
    with (
        kvrelay.Client(target) as client,
        pytest.raises(ZeroDivisionError, match="run 1") as raised,
    ):
        await asyncio.to_thread(divide.run_batch, runs, backend=client, num_threads=1)

    first, failure, last = raised.value.batch_results
    assert (first.ret_value, failure, last.ret_value) == (0.5, raised.value, 0.25)
    assert started == [2, 0, 4]  # the refused calls were repeated, and not their programs


async def test_ctrl_c_ends_a_batch_that_is_retrying(target, cluster):
    @kvrelay.function
    def program(s, is_interrupted=False):
        if is_interrupted:
            wait_for(lambda: len(cluster.requests) > 1)
            raise KeyboardInterrupt
        s += "A" + kvrelay.gen()

    def run_batch():
        with kvrelay.Client(target) as client, pytest.raises(KeyboardInterrupt):
            program.run_batch([{}, {"is_interrupted": True}], backend=client)

    cluster.script = [errors.Overloaded("The queue is full.")]
    await asyncio.wait_for(asyncio.to_thread(run_batch), 20)
