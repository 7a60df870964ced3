"""`bench`, `chat` and `status` against the scripted server."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest
from aiohttp import web

from kvrelay.cli.bench import bench
from kvrelay.cli.chat import chat
from kvrelay.cli.status import status
from kvrelay.client.http import root_url
from kvrelay.errors import SetupError

SMALL = ("--requests", 4, "--concurrency", 1, "--input-len", 6, "--output-len", 3)
DONE = b"data: [DONE]\n\n"
WORKER = {
    "id": "prefill-0123abcd",
    "role": "prefill",
    "address": "10.200.200.200:50000",
    "pid": 4194304,
    "state": "draining",
    "backend": "reference",
    "transport": "nixl",
    "running": 128,
    "waiting": 1024,
    "pages": {"total": 900000, "free": 0, "cached": 300000, "in_use": 600000, "quarantined": 0},
}


def delta(text):
    return {"choices": [{"delta": {"content": text}}]}


def contents(body):
    return [message["content"] for message in body["messages"]]


def start(name, *arguments):
    program = f"import typer; from kvrelay.cli.{name} import {name}; typer.run({name})"
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", program, *arguments], stdin=pipe, stdout=pipe)


@pytest.mark.parametrize("text", ["h:1", "http://h:1", "http://h:1/", "h:1/v1", " http://h:1/v1/"])
def test_spellings_of_a_url(text):
    assert root_url(text) == "http://h:1"


@pytest.mark.parametrize("text", ["", "grpc://h:1", "h:port", "h:70000", "http://[::1"])
def test_what_is_not_a_url(text):
    with pytest.raises(SetupError, match="--url"):
        root_url(text)


def test_importing_the_commands_loads_nothing_heavy():
    program = "import sys, kvrelay.cli.bench, kvrelay.cli.chat, kvrelay.cli.status as _\n"
    loaded = subprocess.check_output([sys.executable, "-c", program + "print(*sys.modules)"])
    assert not {b"aiohttp", b"numpy", b"torch"} & set(loaded.split())


@pytest.mark.parametrize("command", [bench, chat, status])
def test_an_unreachable_server_gives_advice(invoke, refusing_url, command):
    error = invoke(command, "--url", refusing_url).exception
    assert isinstance(error, SetupError)
    assert "Connection refused. Start a server with 'kvrelay serve'" in str(error)


@pytest.mark.parametrize(
    ("command", "flags", "advice"),
    [
        (bench, "--workload huge", "single, batch, prefix, interference"),
        (bench, "--workload interference --requests 1", "is fixed"),
        (bench, "--request-rate nan", "--request-rate must be"),
        (bench, "--request-rate 0", "--request-rate must be"),
        (bench, "--concurrency 0", "--concurrency must be a number of at least 1"),
        (chat, "--top-p 1.5", "--top-p must be at most 1"),
        (bench, "--prefixes 2", "needs --prefix-len"),
        (bench, "--output no/such/folder.json", "Cannot write"),
        (chat, "--temperature inf", "--temperature must be"),
        (status, "--interval -1", "--interval must be"),
    ],
)
def test_a_bad_flag_is_refused_before_any_request(invoke, server, command, flags, advice):
    error = invoke(command, "--url", server.url, *flags.split()).exception
    assert isinstance(error, SetupError)
    assert advice in str(error)
    assert not server.bodies


def test_bench_sends_fresh_prompts_unless_given_a_reported_seed(invoke, server):
    def run(*flags):
        server.bodies.clear()
        report = json.loads(invoke(bench, "--url", server.url, *SMALL, "--json", *flags).stdout)
        return report["seed"], [body["prompt"] for body in server.bodies]

    seed, first = run()
    assert not any(prompt in first for prompt in run()[1])
    assert run("--seed", seed) == (seed, first)


def test_bench_reports_failures_and_then_fails(invoke, server, tmp_path):
    def refuse_every_other(body):
        if len(server.bodies) % 2:
            return server.one_token_a_chunk(body)
        return web.json_response({"error": {"message": "[bold]full"}}, status=429)

    server.script = refuse_every_other
    result = invoke(bench, "--url", server.url, *SMALL, "--output", tmp_path / "report.json")
    assert isinstance(result.exception, SetupError)
    assert "2 failed: HTTP 429: [bold]full" in result.stdout
    assert "time to first token" in result.stdout
    (summary,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (summary["completed"], summary["failed"], summary["output_tokens"]) == (2, 2, 6)


def test_bench_reports_a_run_in_which_nothing_completed(invoke, server):
    server.script = lambda body: web.Response(status=502)
    result = invoke(bench, "--url", server.url, *SMALL, "--no-warm-up")
    assert "4 failed: HTTP 502: Bad Gateway" in result.stdout


def test_chat_keeps_its_history_until_cleared(invoke, server):
    server.script = lambda body: [delta("re: "), delta(contents(body)[-1]), DONE]
    typed = "a\n\nb\n/typo\n/clear\nc\n/exit\nd\n"
    result = invoke(chat, "--url", server.url, "--system", "S", "--top-k", 5, stdin=typed)
    assert (result.exit_code, result.stdout) == (0, "re: a\nre: b\nre: c\n")
    assert list(map(contents, server.bodies)) == [["S", "a"], ["S", "a", "re: a", "b"], ["S", "c"]]
    assert server.bodies[0]["top_k"] == 5
    assert "top_p" not in server.bodies[0]
    assert "max_tokens" not in server.bodies[0]  # a stated length must fit the context


def test_chat_prints_model_text_as_text(invoke, server):
    pieces = ["[red]é[/x]\t\x1b", "[2J\x9b1m\r\x07\x08:smile:\nend"]
    server.script = lambda body: [*map(delta, pieces), DONE]
    result = invoke(chat, "--url", server.url, stdin=b"not UTF-8: \xff\n")
    assert result.stdout == "[red]é[/x]\t[2J1m:smile:\nend\n"


def test_chat_goes_on_after_an_error_without_the_failed_turn(invoke, server):
    failing = [delta("half"), {"error": {"message": "worker died"}}]
    server.script = lambda body: failing if len(server.bodies) == 1 else [delta("fine"), DONE]
    result = invoke(chat, "--url", server.url, stdin="a\nb\n")
    assert result.stdout == "half\nfine\n"
    assert "worker died" in result.stderr
    assert contents(server.bodies[1]) == ["b"]
    assert isinstance(result.exception, SetupError)


def test_ctrl_c_stops_the_answer_and_not_the_chat(server):
    endless = [delta("so far\n"), lambda request: asyncio.Future()]
    server.script = lambda body: endless if len(server.bodies) == 1 else [delta("next"), DONE]
    with start("chat", "--url", server.url) as process:
        process.stdin.write(b"a\nb\n")
        process.stdin.close()
        assert process.stdout.readline() == b"so far\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == b"\nnext\n"
    assert process.returncode == 0
    assert contents(server.bodies[1]) == ["a", "so far\n", "b"]


def test_status_fits_80_columns_without_cutting_a_figure(invoke, server):
    server.workers = lambda: web.json_response({"workers": [WORKER]})
    _, row = invoke(status, "--url", server.url).stdout.splitlines()
    assert len(row) <= 80
    assert row.split()[:3] == ["prefill-0123abcd", "prefill", "draining"]
    assert row.split()[-5:] == ["128", "1024", "600000", "300000", "900000"]


def test_status_names_an_unreached_worker_by_address_and_shows_a_quarantine(invoke, server):
    pages = {"total": 9, "free": 2, "cached": 0, "in_use": 0, "quarantined": 7}
    unreached = WORKER | {"id": "", "address": "far:1", "pages": pages}
    server.workers = lambda: web.json_response({"workers": [unreached]})
    header, row = invoke(status, "--url", server.url).stdout.splitlines()
    assert row.split()[0] == "far:1"
    assert (header.split()[-2], row.split()[-2]) == ("quarantined", "7")


def test_status_says_why_a_worker_is_not_ready(invoke, server):
    down = WORKER | {"state": "down", "reason": "The cluster token\x1b is [wrong]."}
    server.workers = lambda: web.json_response({"workers": [WORKER | {"reason": ""}, down]})
    *table, reason = invoke(status, "--url", server.url).stdout.splitlines()
    assert (len(table), reason) == (3, "prefill-0123abcd: The cluster token is [wrong].")


def test_status_shows_each_workers_weights(invoke, server):
    old = {"weight_version": "200", "model_path": "org/model", "revision": "v1", "weights_id": "ab"}
    new = {"weight_version": "auto-cd", "model_path": "/new\x1b", "weights_id": "cd"}
    workers = [WORKER | old | {"id": "a"}, WORKER | new | {"id": "b"}, WORKER | old | {"id": "c"}]
    server.workers = lambda: web.json_response({"workers": workers})
    lines = invoke(status, "--url", server.url).stdout.splitlines()
    assert [line.split()[3] for line in lines[:4]] == ["version", "200", "auto-cd", "200"]
    assert lines[4:] == [
        "Weights 200 (org/model@v1, id ab): a, c",
        "Weights auto-cd (/new, id cd): b",
    ]


def test_status_knows_another_kind_of_server(invoke, server):
    server.workers = lambda: web.json_response({"workers": [{"url": "x"}]})
    assert "not a kvrelay router" in str(invoke(status, "--url", server.url).exception)


def test_a_watch_outlasts_an_outage(server):
    outage = iter([False, True])
    server.workers = lambda: (
        web.Response(status=503) if next(outage, False) else web.json_response({"workers": []})
    )
    with start("status", "--url", server.url, "--watch", "--json", "--interval", "0.01") as process:
        replies = [process.stdout.readline() for _ in range(3)]
        process.send_signal(signal.SIGINT)
        process.stdout.read()
    assert [list(json.loads(reply)) for reply in replies] == [["workers"], ["error"], ["workers"]]
    assert process.returncode == 0
