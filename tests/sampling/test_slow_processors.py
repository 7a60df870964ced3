"""A logit processor that is slow, hangs or exits holds up no other stream."""

import asyncio
import threading

import pytest

from kvrelay.core.sampling_params import ProcessorCall
from kvrelay.errors import InvalidRequest, RequestError
from kvrelay.sampling import custom_processors
from tests.support.in_process import counters, in_process_cluster, until

REGISTERED = [f"{name}={__name__}:{name}" for name in ("halve", "leave")]
OPTIONS = {
    "temperature": 1.0,
    "top_logprobs": 2,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "repetition_penalty": 1.3,
}
HELD = ProcessorCall("halve", '{"held": true}')
calls, go_on = [], threading.Event()


def halve(logits, prompt, output, parameters):
    if parameters:
        calls.append(len(output))
        if len(output) == 3:
            go_on.wait(60)
    logits /= 2


def leave(logits, prompt, output, parameters):
    raise SystemExit


@pytest.fixture(autouse=True)
def held_at_first():
    calls.clear()
    go_on.clear()
    yield
    go_on.set()


@pytest.fixture
async def cluster(tiny_model):
    async with in_process_cluster(tiny_model, colocated=True, logit_processor=REGISTERED) as each:
        yield each


async def test_a_slow_processor_skips_steps_and_changes_no_bit(cluster):
    slow = asyncio.create_task(cluster.generate([10], 20, processor=HELD, **OPTIONS))
    await until(lambda: 3 in calls)
    quick = await cluster.generate([10], 20, processor=ProcessorCall("halve"), **OPTIONS)
    assert not slow.done()
    go_on.set()
    assert (await slow).tokens == quick.tokens
    assert calls == list(range(20))  # a late result is kept


async def test_an_answer_is_the_same_if_every_call_is_late(cluster, monkeypatch):
    options = {"processor": ProcessorCall("halve"), **OPTIONS}
    expected = await cluster.generate([10], 40, **options)
    rows_before, take, late = (
        counters(cluster.decode).decode_rows,
        custom_processors.CustomLogitProcessor.take,
        set(),
    )

    def take_the_second_time(processor):
        if processor._result in late:
            return take(processor)
        late.add(processor._result)
        return None

    monkeypatch.setattr(custom_processors.CustomLogitProcessor, "take", take_the_second_time)
    assert (await cluster.generate([10], 40, **options)).tokens == expected.tokens
    assert counters(cluster.decode).decode_rows - rows_before == 80


async def test_a_processor_that_hangs_or_exits_fails_alone(cluster, monkeypatch):
    with pytest.raises(InvalidRequest, match="SystemExit"):
        await cluster.generate([10], 9, processor=ProcessorCall("leave"))
    hung = asyncio.create_task(cluster.generate([10], 9, processor=HELD))
    with monkeypatch.context() as patch:
        patch.setattr(custom_processors, "MAX_WAIT_SECONDS", 0.5)
        with pytest.raises(RequestError, match="did not return"):
            await hung
    assert len((await cluster.generate([10], 9, processor=ProcessorCall("halve"))).tokens) == 9
