"""`kvrelay run-batch` against a scripted HTTP server."""

import fcntl
import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.client.batch_job import input_file, sender

HANG, DISCONNECT = "hang", "disconnect"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "m"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.prompts.append(body["prompt"])
        script = self.server.scripts.get(body["prompt"])
        status = script.pop(0) if script else 200
        if status == HANG:
            self.server.is_hanging.set()
            self.rfile.read(1)  # until the client goes
        elif status != DISCONNECT:
            self.reply(status, {"echo": body} if status == 200 else {"error": {"message": "No."}})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Batch:
    def __init__(self, folder, server):
        self.server, self.input, self.output = server, folder / "in.jsonl", folder / "out.jsonl"
        url = f"127.0.0.1:{server.server_port}"
        self.arguments = ["run-batch", "-i", str(self.input), "-o", str(self.output), "--url", url]

    def write(self, *lines):
        self.input.write_text("".join(f"{each}\n" for each in lines))

    def run(self, *flags):
        return CliRunner().invoke(app, [*self.arguments, *flags])

    def results(self):
        return [json.loads(each) for each in self.output.read_text().splitlines()]

    def outcomes(self):
        pairs = [
            (r["custom_id"], r["error"]["code"] if r["error"] else "ok") for r in self.results()
        ]
        return sorted(pairs, key=str)


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_PAUSE_SECONDS", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.prompts, server.scripts, server.is_hanging = [], {}, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Batch(tmp_path, server)
        server.shutdown()


def line(name, **fields):
    request = {"custom_id": name, "method": "POST", "url": "/v1/completions"}
    return json.dumps(request | {"body": {"prompt": name}} | fields)


def test_a_bad_line_fails_alone(batch, monkeypatch):
    monkeypatch.setattr(input_file, "_MAX_LINE_CHARACTERS", 200)
    batch.server.scripts["refused"] = [400]
    batch.write(
        *("{oops", "x" * 500, line("a", body={"prompt": "a", "stream": True}), line("a")),
        *(line("admin", url="/flush_cache"), line("get", method="GET"), line("b", body=1)),
        *(line(""), line("refused")),
    )
    result = batch.run()
    assert (result.exit_code, sorted(batch.server.prompts)) == (0, ["a", "refused"])
    assert "9 of 9 lines done, 8 of them with an error" in result.stderr
    assert batch.outcomes() == [
        *(("a", "duplicate_custom_id"), ("a", "ok"), ("admin", "invalid_url")),
        *(("b", "invalid_body"), ("get", "invalid_method"), ("refused", "http_400")),
        *((None, "invalid_json_line"), (None, "line_too_long"), (None, "missing_custom_id")),
    ]
    (answer,) = (each["response"] for each in batch.results() if not each["error"])
    assert (answer["status_code"], answer["body"]) == (200, {"echo": {"prompt": "a"}})
    assert batch.results()[2]["error"]["message"].startswith("Line 4: Line 3 has")


def test_a_file_saved_on_windows_is_the_same_batch(batch):
    batch.write(line("a"), line("b"))
    batch.run()
    batch.input.write_bytes(f"\ufeff{line('b')}\r\n\r\n {line('a')}\r\n".encode() + b'"\xff"')
    assert batch.run().exit_code == 0
    assert sorted(batch.server.prompts) == ["a", "b"]
    assert batch.outcomes() == [("a", "ok"), ("b", "ok"), (None, "invalid_json_line")]


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_resumes(batch, stop, status):
    batch.write("{oops", "{oops", *map(line, "abcd"))
    batch.server.scripts["c"] = [HANG]
    program = (  # a shell's background jobs start with SIGINT ignored
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from kvrelay.cli.main import main; main()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, *batch.arguments, "--concurrency=1"]
    ) as run:
        batch.server.is_hanging.wait(60)
        run.send_signal(stop)
        assert run.wait(60) == status
    assert batch.run().exit_code == 0
    assert sorted(batch.server.prompts) == list("abccd")
    assert batch.outcomes() == [*((n, "ok") for n in "abcd"), *[(None, "invalid_json_line")] * 2]


@pytest.mark.parametrize(("kept", "sent"), [(3, "abb"), (60, "abb"), (-1, "ab")])
def test_a_half_written_result_is_mended(batch, kept, sent):
    batch.write(line("a"), line("b"))
    batch.run("--concurrency=1")
    first, last = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(first + last[:kept])
    batch.run()
    assert (batch.output.read_bytes(), batch.server.prompts) == (first + last, list(sent))


def test_passing_faults_are_retried_and_lasting_ones_recorded(batch):
    batch.write(*map(line, "abc"))
    batch.server.scripts = {"a": [429] * 4 + [503], "b": [DISCONNECT, 500], "c": [500] * 3}
    batch.run()
    assert batch.outcomes() == [("a", "ok"), ("b", "ok"), ("c", "http_500")]


@pytest.mark.parametrize("status", [401, 503])
def test_the_servers_failure_leaves_the_line_for_the_next_run(batch, status):
    batch.write(line("a"), line("b"))
    batch.server.scripts["b"] = [status]
    assert f"HTTP {status}" in str(batch.run("--retry-timeout=0", "--concurrency=1").exception)
    assert batch.outcomes() == [("a", "ok")]
    batch.run()
    assert batch.outcomes() == [("a", "ok"), ("b", "ok")]


def test_failed_lines_run_again_only_when_asked(batch):
    batch.server.scripts["b"] = [400]
    batch.write(line("a"), line("b"), line("c", url="/typo"))
    batch.run()
    batch.write(*map(line, "abc"))
    assert "--retry-failed" in str(batch.run().exception)
    batch.run("--retry-failed")
    assert batch.outcomes() == [("a", "ok"), ("b", "ok"), ("c", "ok")]
    assert sorted(batch.server.prompts) == list("abbc")


def test_another_file_is_never_changed(batch):
    batch.write(line("a"))
    batch.run()
    batch.write(line("a", body={"prompt": "changed"}))
    for content in (batch.output.read_bytes(), b"my notes", batch.input.read_bytes()):
        batch.output.write_bytes(content)
        assert "-o a new file" in str(batch.run("--retry-failed").exception)
        assert batch.output.read_bytes() == content


def test_an_empty_input_is_refused(batch):
    batch.write("")
    assert "is empty" in str(batch.run().exception)


def test_two_runs_cannot_share_an_output(batch):
    batch.write(line("a"))
    with batch.output.open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in str(batch.run().exception)


def test_a_running_server_takes_no_cluster_flags(batch):
    batch.write(line("a"))
    assert "cannot take --tp-size" in str(batch.run("-tp", "2").exception)
