import asyncio

import pytest
from aiohttp import web

from kvrelay.bench.load import Benchmark, run
from kvrelay.bench.workload import Traffic
from kvrelay.client.http import Endpoint
from kvrelay.errors import SetupError

ONE_REQUEST = Traffic(1, input_len=6, output_len=4, concurrency=1)
DONE = b"data: [DONE]\n\n"


async def measure(server, traffic=ONE_REQUEST, timeout=30):
    endpoint = Endpoint(server.url, timeout=timeout)
    report = await run(Benchmark(endpoint, (traffic,), seed=1, warm_up=False))
    return report.results[0]


async def hang_up(request):
    request.transport.close()
    await asyncio.Future()


async def test_the_request_is_greedy_streamed_and_of_fixed_length(server):
    await run(Benchmark(Endpoint(server.url, api_key="k"), (ONE_REQUEST,), seed=1))
    warm_up, body = server.bodies
    assert len(body["prompt"]) == 6
    assert body.pop("prompt") != warm_up["prompt"]
    assert body == {
        "model": "scripted",
        "max_tokens": 4,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert server.authorizations == {"Bearer k"}


async def test_a_closed_loop_keeps_exactly_its_concurrency_in_flight(server):
    all_three = asyncio.Barrier(3)
    in_flight, peaks = set(), []

    async def wait_for_the_others(request):
        in_flight.add(id(request))
        peaks.append(len(in_flight))
        await all_three.wait()
        await all_three.wait()
        in_flight.remove(id(request))

    server.script = lambda body: [wait_for_the_others, *server.one_token_a_chunk(body)]
    summary = await measure(server, Traffic(9, 6, 4, concurrency=3))
    assert (summary.completed, summary.output_tokens, max(peaks)) == (9, 36, 3)


async def test_only_an_open_loop_counts_the_wait_for_a_slot(server):
    """With one slot, requests take turns: only time spent queueing can be counted twice."""
    closed = await measure(server, Traffic(8, 6, 4, concurrency=1))
    assert closed.e2e_ms.mean * 8 <= closed.duration_s * 1000
    all_due_at_once = await measure(server, Traffic(8, 6, 4, concurrency=1, rate=1e12))
    assert all_due_at_once.e2e_ms.max == pytest.approx(all_due_at_once.duration_s * 1000)


async def test_merged_chunks_are_counted_from_usage(server):
    server.script = lambda body: [
        server.chunk("a"),
        server.chunk("bcd", "length"),
        *server.ending(body, prompt_tokens_details={"cached_tokens": 5}),
    ]
    summary = await measure(server)
    assert (summary.output_tokens, summary.tokens_per_chunk, summary.cached_tokens) == (4, 2, 5)


async def test_comments_split_lines_and_a_closing_chunk_with_the_usage(server):
    closing = server.chunk("", "length") | {"usage": {"prompt_tokens": 6, "completion_tokens": 4}}
    split = [b': ping\r\n\r\ndata:{"choices": [{"te', b'xt": "a"}]}\r\n\r\n']
    server.script = lambda body: [*split * 4, closing, DONE]
    summary = await measure(server)
    assert (summary.completed, summary.tokens_per_chunk) == (1, 1)


BROKEN_STREAMS = {
    "usage counts 3 output tokens, not 4": lambda s, b: s.ending(b, completion_tokens=3),
    "usage counts 7 prompt tokens, not 6": lambda s, b: s.ending(b, prompt_tokens=7),
    "no usage": lambda s, b: [DONE],
    "without [DONE]": lambda s, b: [],
    "error in the stream: worker died": lambda s, b: [{"error": {"message": "worker died"}}],
    "not a JSON object: {oops": lambda s, b: [b"data: {oops\n\n"],
    "not an OpenAI completion chunk": lambda s, b: [{"choices": [7]}],
    "the connection broke": lambda s, b: [hang_up],
    "ran on past max_tokens": lambda s, b: [b'data: {"choices": [{"text": "a"}]}\n\n' * 2000],
    "not a readable HTTP answer": lambda s, b: [b"x" * 4_000_000, hang_up],
}


@pytest.mark.parametrize("cause", BROKEN_STREAMS)
async def test_a_broken_stream_fails_alone_and_with_its_cause(server, cause):
    def break_the_second(body):
        if len(server.bodies) == 2:
            return [server.chunk("a"), *BROKEN_STREAMS[cause](server, body)]
        return server.one_token_a_chunk(body)

    server.script = break_the_second
    summary = await measure(server, Traffic(3, 6, 4, concurrency=1))
    assert (summary.completed, summary.failed, summary.output_tokens) == (2, 1, 8)
    assert cause in next(iter(summary.failures))


async def test_a_silent_server_times_out(server):
    server.script = lambda body: [lambda request: asyncio.Future()]
    summary = await measure(server, timeout=0.05)
    assert summary.failures == {"no complete answer within 0.05 s": 1}


async def test_a_refused_warm_up_ends_the_run_with_one_clean_line(server):
    error = {"error": {"message": "token 31999\nis out of \x1b[31mrange"}}
    server.script = lambda body: web.json_response(error, status=400)
    with pytest.raises(SetupError, match=r"HTTP 400: token 31999 is out of \[31mrange.*--vocab"):
        await run(Benchmark(Endpoint(server.url), (Traffic(50, 6, 4, concurrency=2),), seed=1))
    assert len(server.bodies) == 2
