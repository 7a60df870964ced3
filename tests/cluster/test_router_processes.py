"""A router of two processes behind one pair of ports."""

import contextlib
import functools
import json
import os
import socket
import subprocess

import grpc
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.core.addresses import bind_port, reserve_shared_port
from kvrelay.errors import SetupError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from kvrelay_router.runtime.siblings import Siblings
from tests.support.processes import KVRELAY, free_ports, is_alive, serving, wait_for
from tests.support.tiny_models import save_tiny_adapter

SHORT = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}
LONG = {"prompt": [5, 6], "stream": True, "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(small_model, tmp_path_factory):
    flags = ("--model", small_model, "--prefill", 0, "--router-processes", 2)
    with serving(tmp_path_factory.mktemp("two"), *flags, "--drain-timeout", 200) as served:
        wait_for(lambda: len(by_process(served, "kvrelay_ready")) == 2)
        yield served


def by_process(cluster, name, **labels):
    families = text_string_to_metric_families(httpx.get(f"{cluster.url}/metrics").text)
    return {
        sample.labels.get("process"): sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    }


def routers(cluster):
    children = psutil.Process(cluster.process.pid).children()
    (supervisor,) = (child for child in children if child.cmdline()[-1] == "kvrelay_router")
    return supervisor.children()


@contextlib.contextmanager
def a_client_of_each(cluster):
    """A connection stays with the process that took it, so connect until both have one."""
    clients = {}

    def connect():
        client = stack.enter_context(httpx.Client(base_url=cluster.url, timeout=120))
        ours = client.get("/health").extensions["network_stream"].get_extra_info("client_addr")
        for process in routers(cluster):
            if any(each.raddr == ours for each in process.net_connections()):
                clients[process.pid] = client
        return len(clients) == 2

    with contextlib.ExitStack() as stack:
        wait_for(connect)
        yield list(clients.values())


@contextlib.contextmanager
def frozen_after_first_event(cluster, client, **fields):
    """Yields a call that thaws the worker and reads the other events."""
    worker = psutil.Process(cluster.worker("decode")["pid"])
    with client.stream("POST", "/v1/completions", json=LONG | fields) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        worker.suspend()
        try:
            yield lambda: worker.resume() or list(lines)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.resume()


def finish_reason(lines):
    return json.loads(lines[-2].removeprefix("data: "))["choices"][0]["finish_reason"]


def test_either_process_reports_the_requests_of_both(cluster):
    with a_client_of_each(cluster) as (one, other):
        answers = [client.post("/generate", json=SHORT).json() for client in (one, other, other)]
        assert [len(answer["output_ids"]) for answer in answers] == [3, 3, 3]
        for client in (one, other):
            text = client.get("/metrics").text
            assert text.count("\nkvrelay_generation_tokens_total{") == 2
            assert text.count("\nkvrelay_requests_without_worker{") == 2
            assert text.count("# TYPE kvrelay_requests_without_worker ") == 1
            assert text.count("\nkvrelay_worker_up{") == 1
    assert sorted(by_process(cluster, "kvrelay_generation_tokens_total").values()) == [3, 6]


def test_grpc_connections_reach_both(cluster):
    def call():
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(cluster.grpc_target, options) as channel:
            request = pb.GenerateRequest(input_ids={"ids": [5, 6]}, sampling={"max_new_tokens": 1})
            list(InferenceStub(channel).Generate(request))
        counts = by_process(cluster, "kvrelay_requests_total", api="grpc", outcome="length")
        return all(counts.values())

    wait_for(call)


def test_an_abort_reaches_the_other_process_without_a_worker(cluster):
    with (
        a_client_of_each(cluster) as (one, other),
        frozen_after_first_event(cluster, one, rid="mine") as rest,
    ):
        other.post("/abort_request", json={"rid": "mine"}).raise_for_status()
        wait_for(lambda: not any(by_process(cluster, "kvrelay_requests_in_flight").values()), 5)
        assert finish_reason(rest()) == "abort"
    cluster.wait_until_idle()


def test_a_change_through_one_process_holds_on_the_other_at_once(cluster, small_model, tmp_path):
    adapter = {"lora_name": "a", "lora_path": str(save_tiny_adapter(tmp_path, small_model))}
    with a_client_of_each(cluster) as (one, other):
        ask = functools.partial(other.post, "/generate", json=SHORT | {"lora_path": "a"})
        one.post("/load_lora_adapter", json=adapter).raise_for_status()
        assert ask().status_code == 200
        one.post("/unload_lora_adapter", json={"lora_name": "a"}).raise_for_status()
        assert ask().status_code == 404


def test_a_second_router_cannot_share_the_ports(cluster):
    port = cluster.url.rpartition(":")[2]
    flags = ["--port", port, "--router-processes=2", "--decode-workers=127.0.0.1:1"]
    ended = subprocess.run([KVRELAY, "router", *flags], capture_output=True, text=True, timeout=90)
    assert ended.returncode == 1
    assert f"Port {port} is in use" in ended.stderr


def test_a_dead_process_is_replaced_while_the_other_serves(cluster):
    victim, survivor = routers(cluster)
    victim.kill()
    wait_for(lambda: not is_alive(victim))

    def is_back():
        assert httpx.post(f"{cluster.url}/generate", json=SHORT, timeout=60).status_code == 200
        return len(by_process(cluster, "kvrelay_ready")) == 2

    wait_for(is_back)
    assert survivor in routers(cluster)
    assert "A router process was killed" in cluster.log_path.read_text()


def test_sigterm_lets_every_process_finish_its_streams(cluster):
    """It stops the cluster, so it comes last."""
    everyone = psutil.Process(cluster.process.pid).children(recursive=True)
    with (
        a_client_of_each(cluster) as (one, _),
        frozen_after_first_event(cluster, one) as rest,
    ):
        processes = routers(cluster)
        cluster.process.terminate()
        wait_for(lambda: sum(map(is_alive, processes)) == 1)
        # systemd signals every process of a unit, so each also hears it at first hand.
        next(filter(is_alive, processes)).terminate()
        assert httpx.get(f"{cluster.url}/ready").status_code == 503
        assert finish_reason(rest()) == "length"
    assert cluster.process.wait(60) == 0
    assert not any(map(is_alive, everyone))
    assert "Traceback" not in cluster.log_path.read_text()


def test_a_process_that_cannot_start_ends_the_router_with_its_reason(tmp_path):
    with free_ports(2) as (port, grpc_port):
        flags = [f"--port={port}", f"--grpc-port={grpc_port}", "--router-processes=2"]
        command = [KVRELAY, "router", *flags, "--decode-workers=nowhere"]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert ended.returncode == 1
    assert ended.stderr.count("'nowhere' in --decode-workers is not an address") == 1


def test_a_temporary_folder_too_deep_for_sockets_is_named_as_the_cause(tmp_path):
    (deep := tmp_path / ("x" * 100)).mkdir()
    with free_ports(2) as (port, grpc_port):
        flags = [f"--port={port}", f"--grpc-port={grpc_port}", "--router-processes=2"]
        command = [KVRELAY, "router", *flags, "--decode-workers=nowhere"]
        environment = os.environ | {"TMPDIR": str(deep)}
        ended = subprocess.run(command, capture_output=True, text=True, timeout=90, env=environment)
    assert ended.returncode == 1
    assert "shorter TMPDIR" in ended.stderr and "Traceback" not in ended.stderr


async def test_a_process_whose_folder_was_cleaned_away_answers_for_itself(tmp_path):
    assert await Siblings(tmp_path / "gone" / "0").ask("ready") == {}


def test_a_shared_port_is_in_use_even_while_nobody_listens():
    with free_ports(1) as (port,), reserve_shared_port("127.0.0.1", port, "--port"):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        with pytest.raises(SetupError, match="is in use"):
            bind_port("127.0.0.1", port)
        with pytest.raises(SetupError, match="is in use"):
            reserve_shared_port("127.0.0.1", port, "--port")
