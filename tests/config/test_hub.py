"""Downloads, from stand-ins for a hub that stalls and a mirror that lags."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "a" * 40
FILE_BYTES = 1000
PROGRAM = """
import signal, sys
from kvrelay import errors
from kvrelay.config import hub
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
hub._ANSWER_SECONDS = 2
try:
    print(hub.model_folder(sys.argv[1]))
except errors.SetupError as error:
    print(error)
"""
SERVICE = """
import asyncio, sys
from kvrelay.config import hub
from kvrelay.process import service
draining = asyncio.Event()
async def serve():  # a worker that is still loading has nothing to drain
    download = asyncio.create_task(asyncio.to_thread(hub.model_folder, sys.argv[1]))
    await draining.wait()
service.run_service("decode", serve, draining)
"""


class StallingHub(BaseHTTPRequestHandler):
    """Never sends a file's bytes, and says nothing at all about the model `a/silent`."""

    def do_HEAD(self, size=FILE_BYTES):
        self.send_response(200)
        self.send_header("Content-Length", str(size))
        self.send_header("ETag", COMMIT)
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def do_GET(self):
        if "/silent" in self.path or "/resolve/" in self.path:
            self.server.stalled.set()
            self.server.closing.wait()
            return
        file = {"type": "file", "path": "model.safetensors", "size": FILE_BYTES, "oid": COMMIT}
        info = {"id": "a/slow", "sha": COMMIT, "siblings": [{"rfilename": file["path"]}]}
        body = json.dumps([file] if "/tree/" in self.path else info).encode()
        self.do_HEAD(len(body))
        self.wfile.write(body)


class LaggingMirror(StallingHub):
    """Its model info names a newer commit than the one whose files it holds."""

    def do_GET(self):
        newer = "b" * 40
        if newer in self.path:
            self.send_error(404)
            return
        names = ["config.json", "model.safetensors"]
        files = [{"type": "file", "path": name, "size": 2, "oid": COMMIT} for name in names]
        answer = files if "/tree/" in self.path else {"id": "a/b", "sha": newer}
        body = b"{}" if "/resolve/" in self.path else json.dumps(answer).encode()
        self.do_HEAD(len(body))
        self.wfile.write(body)

    def do_HEAD(self, size=2):
        super().do_HEAD(size)


@pytest.fixture
def hub(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), getattr(request, "param", StallingHub)) as server:
        server.stalled, server.closing = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


@contextmanager
def fetching(hub, model, home, program=PROGRAM):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    command = [sys.executable, "-c", program, model]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def outcome(hub, model, home):
    with fetching(hub, model, home) as process:
        return process.communicate(timeout=30)[0].strip()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_wait_for_the_download(hub, tmp_path, number):
    with fetching(hub, "a/slow", tmp_path) as process:
        assert hub.stalled.wait(30)
        process.send_signal(number)
        assert process.wait(5) == -number
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_silent_network_is_reported_unless_the_model_is_cached(hub, tmp_path):
    assert "(ReadTimeout): check the name and the network" in outcome(hub, "a/silent", tmp_path)

    cached = tmp_path / "hub" / "models--a--silent"
    (cached / "snapshots" / COMMIT).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    assert outcome(hub, "a/silent", tmp_path) == str(cached / "snapshots" / COMMIT)


@pytest.mark.parametrize("hub", [LaggingMirror], indirect=True)
def test_a_mirror_gives_the_commit_that_it_holds(hub, tmp_path):
    cached = tmp_path / "hub" / "models--a--b"
    assert outcome(hub, "a/b", tmp_path) == str(cached / "snapshots" / COMMIT)
    assert (cached / "snapshots" / COMMIT / "model.safetensors").read_text() == "{}"
    assert (cached / "refs" / "main").read_text() == COMMIT  # which a later offline start needs


def test_an_unusable_cache_is_not_blamed_on_the_network(hub, tmp_path):
    (tmp_path / "file").touch()
    assert "set HF_HOME" in outcome(hub, "a/slow", tmp_path / "file")


def test_sigterm_leaves_no_partial_file(hub, tmp_path):
    with fetching(hub, "a/slow", tmp_path, SERVICE) as process:
        assert hub.stalled.wait(60)
        assert list(tmp_path.rglob("*.incomplete"))
        process.terminate()
        assert process.wait(30) == 0
    assert not list(tmp_path.rglob("*.incomplete"))
