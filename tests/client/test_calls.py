"""Both clients against a real router, before a cluster that plays back a script."""

import asyncio
import dataclasses

import pytest

import kvrelay
from kvrelay import errors
from tests.router.harness import EOS, MODEL_NAME, ROUTE, STALL, WORKER, logprob_of, until
from tests.support.processes import free_ports

pytestmark = pytest.mark.asyncio(loop_scope="module")

HELLO, WORLD = 19556, 905


async def test_the_parts_of_an_answer_are_joined(client, cluster):
    cluster.script = [[HELLO], [WORLD, EOS]]
    answer = await client.generate([5, 6], top_logprobs_num=2, rid="mine")

    assert (answer.text, answer.output_ids) == ("Hello world", [HELLO, WORLD, EOS])
    assert (answer.finish_reason, answer.matched_stop, answer.rid) == ("stop", EOS, "mine")
    assert answer.usage == kvrelay.Usage(prompt_tokens=2, completion_tokens=3, cached_tokens=1)
    assert (answer.route.prefill_worker, answer.route.migrations) == (
        ROUTE.prefill_worker,
        ROUTE.migrations,
    )
    assert [token.logprob for token in answer.logprobs] == list(map(logprob_of, answer.output_ids))
    assert answer.logprobs[1].text == " world"
    assert [token.token_id for token in answer.logprobs[1].top] == [100, 101]


async def test_chat_runs_the_tokens_that_tokenize_gives(client, cluster):
    messages = [{"role": "user", "content": "Hello"}]
    answer = await client.chat(messages)
    token_ids = await client.tokenize(messages)
    assert HELLO in token_ids
    assert len(token_ids) == answer.usage.prompt_tokens
    assert await client.tokenize("Hello world") == [HELLO, WORLD]


async def test_the_cluster_is_described(client, cluster):
    assert (await client.model_info()).served_model_name == MODEL_NAME
    [worker] = await client.workers()
    assert dataclasses.asdict(worker).items() <= dataclasses.asdict(WORKER).items()
    await client.flush_cache()
    assert cluster.flushes == 1


@pytest.mark.parametrize(
    "kind", [errors.Overloaded, errors.Unavailable, errors.TimedOut, errors.Aborted]
)
async def test_a_failure_in_mid_answer_keeps_its_class_and_message(client, cluster, kind):
    cluster.script = [[HELLO], kind("It went wrong.")]
    with pytest.raises(kind, match=r"^It went wrong\.$"):
        await client.generate("Hello")


async def test_refusals_keep_their_class(client):
    with pytest.raises(errors.InvalidRequest, match="top_p"):
        await client.generate("Hello", top_p=2)
    with pytest.raises(errors.InvalidRequest, match="temperature"):
        await client.tokenize("Hello", temperature=0)
    with pytest.raises(errors.NotFound):
        await client.generate("Hello", model="other")
    with pytest.raises(errors.TooLarge):
        await client.tokenize("a" * (9 << 20))


async def test_a_missing_server_is_unavailable():
    with (
        free_ports(1) as [port],
        kvrelay.Client(f"127.0.0.1:{port}") as client,
        pytest.raises(errors.Unavailable, match=str(port)),
    ):
        await asyncio.to_thread(client.generate, "Hello")
    with pytest.raises(errors.SetupError, match="gRPC port"):
        kvrelay.Client("http://127.0.0.1:30000")


async def test_a_deadline_stops_the_work(client, cluster):
    cluster.script = [[HELLO], STALL]
    with pytest.raises(errors.TimedOut):
        await client.generate("Hello", timeout=0.2)
    await until(lambda: not cluster.running)


async def test_the_clients_own_deadline_is_the_default(target, cluster):
    cluster.script = [STALL]
    async with kvrelay.AsyncClient(target, timeout=0.1) as client:
        with pytest.raises(errors.TimedOut):
            await client.generate("Hello")
    await until(lambda: not cluster.running)


async def test_closing_a_client_aborts_its_calls(client, cluster):
    cluster.script = [STALL]
    pending = asyncio.ensure_future(client.generate("Hello"))
    await until(lambda: cluster.running)
    with pytest.raises(errors.Busy):
        await client.flush_cache()
    await client.close()
    with pytest.raises(errors.Aborted):
        await pending
    await until(lambda: not cluster.running)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
async def test_leaving_a_stream_stops_the_work(target, cluster, closed):
    cluster.script = [[HELLO], STALL]
    with kvrelay.Client(target) as client:
        stream = client.stream("Hello")
        assert (await asyncio.to_thread(next, stream)).text == "Hello"
        if closed:
            stream.close()
            assert list(stream) == []
        else:
            del stream
        await until(lambda: not cluster.running)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
async def test_leaving_an_async_stream_stops_the_work(target, cluster, closed):
    cluster.script = [[HELLO], STALL]
    async with kvrelay.AsyncClient(target) as client:
        stream = client.stream("Hello")
        assert (await anext(stream)).text == "Hello"
        if closed:
            await stream.aclose()
            assert [part async for part in stream] == []
        else:
            del stream
        await until(lambda: not cluster.running)


async def test_cancelling_a_task_stops_the_work(target, cluster):
    cluster.script = [STALL]
    async with kvrelay.AsyncClient(target) as client:
        task = asyncio.create_task(client.generate_batch(["one", "two"]))
        await until(lambda: cluster.running == 2)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await until(lambda: not cluster.running)


async def test_a_batch_keeps_its_order_and_each_items_options(client, cluster):
    cluster.script = [[HELLO]] * 9
    each = [{"max_tokens": 9}, {}, {"max_new_tokens": 1}]
    answers = await client.generate_batch(["a", [5], "c"], each, max_new_tokens=4)
    assert [len(answer.output_ids) for answer in answers] == [9, 4, 1]
    assert await client.generate_batch([]) == []
    with pytest.raises(errors.InvalidRequest, match="2 prompts but 3"):
        await client.generate_batch(["a", "b"], each)
