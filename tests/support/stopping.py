"""Holds requests open on a real cluster while its processes are signalled."""

import contextlib
import http.client
import json
import socket

import httpx
import psutil

from tests.support.processes import is_alive, wait_for
from tests.support.tiny_models import random_tokens


def seeded(tokens, **fields):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 1, "sampling_seed": 1}
    return {"sampling_params": sampling, **fields}


SHORT = seeded(20, input_ids=random_tokens(50, seed=0, vocab=256))
LONG = seeded(600, input_ids=[5, 6])


def post(cluster, path, body):
    return cluster.http.post(path, json=body).raise_for_status().json()


def family_of(process):
    """Children come before their parents, which is the worst order to be signalled in."""
    parent = psutil.Process(process.pid)
    return [*reversed(parent.children(recursive=True)), parent]


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def is_refusing(cluster):
    """On a new connection: with several processes, those that had nothing to finish have gone."""
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{cluster.url}/ready", trust_env=False).status_code == 503


@contextlib.contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


@contextlib.contextmanager
def half_sent(cluster, path, body):
    """A request whose body the router waits for. Yields a call that sends it, for the response."""
    data = json.dumps(body).encode()
    connection = http.client.HTTPConnection(cluster.url.removeprefix("http://"), timeout=120)
    with contextlib.closing(connection):
        connection.putrequest("POST", path)
        connection.putheader("Content-Length", len(data))
        connection.putheader("Content-Type", "application/json")
        connection.putheader("Expect", "100-continue")
        connection.endheaders()
        assert connection.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"

        def finish():
            connection.send(data)
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return response

        yield finish


@contextlib.contextmanager
def streaming(cluster, body):
    """Yields, after the first event, a call that returns the last."""
    with cluster.http.stream("POST", "/generate", json=body | {"stream": True}) as response:
        lines = filter(None, response.iter_lines())
        next(lines)

        def finish():
            *_, last, done = lines
            assert done == "data: [DONE]"
            return json.loads(last.removeprefix("data: "))

        yield finish


def assert_stopped_cleanly(cluster, processes):
    assert cluster.process.wait(60) == 0
    wait_for(lambda: not any(map(is_alive, processes)), seconds=20)
    log = cluster.log_path.read_text()
    assert "Restarting" not in log and "Traceback" not in log
