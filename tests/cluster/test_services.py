"""The commands that run services, as an operator uses them."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.config.settings import DEFAULT_MODEL
from kvrelay.core.addresses import bind_port
from tests.support.processes import KVRELAY, free_ports, is_alive, running, serving, wait_for
from tests.support.tiny_models import random_tokens


def generate(cluster, prompt):
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}
    return cluster.http.post("/generate", json=body).raise_for_status().json()["meta_info"]


def health_of(address):
    with grpc.insecure_channel(address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    return answer.status


def test_serve_is_three_processes_that_pull_over_nixl(served):
    children = psutil.Process(served.process.pid).children()
    programs = sorted(child.cmdline()[-1] for child in children)
    assert programs == ["kvrelay_decode", "kvrelay_prefill", "kvrelay_router"]
    assert {(w["backend"], w["transport"]) for w in served.workers()} == {("cpu", "nixl")}
    assert served.http.get("/model_info").json()["model_path"] == DEFAULT_MODEL
    meta = generate(served, random_tokens(50, seed=10))
    assert meta["transferred_tokens"] == 49
    assert meta["prefill_worker"] == served.worker("prefill")["id"]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_workers_offer_reflection(served, role):
    with grpc.insecure_channel(served.worker(role)["address"]) as channel:
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
    assert {f"kvrelay.v1.{role.title()}", "grpc.health.v1.Health"} <= set(services)


def test_probes_are_answered_in_the_middle_of_a_long_prompt(served):
    rows = served.worker("prefill")["prompt_rows"]
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(generate, served, random_tokens(1500, seed=11))
        wait_for(lambda: served.worker("prefill")["running"])
        assert served.http.get("/health").status_code == 200
        for worker in served.workers():
            assert health_of(worker["address"]) == health_pb2.HealthCheckResponse.SERVING
        assert served.worker("prefill")["prompt_rows"] < rows + 1499
        assert answer.result()["migrations"] == 0


@pytest.mark.parametrize(
    ("signal_number", "status"),
    [(signal.SIGINT, 0), pytest.param(signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.slow)],
)
def test_the_launcher_leaves_no_process_behind(small_model, tmp_path, signal_number, status):
    with serving(tmp_path, "--model", small_model, "--prefill", 0) as cluster:
        assert generate(cluster, random_tokens(50, seed=0))["prefill_worker"] is None
        children = psutil.Process(cluster.process.pid).children(recursive=True)
        assert len(children) == 2
        cluster.process.send_signal(signal_number)
        assert cluster.process.wait(20) == status
        wait_for(lambda: not any(map(is_alive, children)), seconds=20)
    assert "Traceback" not in cluster.log_path.read_text()


def test_services_started_one_by_one_form_a_cluster(small_model, tmp_path):
    env = os.environ | {"KVRELAY_MODEL": str(small_model), "KVRELAY_TRANSPORT": "grpc"}
    with (
        free_ports(3) as (prefill, decode, metrics),
        running(
            tmp_path / "p", "prefill", "--port", prefill, "--advertise-host=localhost", env=env
        ),
        running(tmp_path / "d", "decode", "--port", decode, "--metrics-port", metrics, env=env),
        serving(
            tmp_path,
            *("--prefill-workers", f"127.0.0.1:{prefill}", "--wait-for-all-workers"),
            *("--decode-workers", f"127.0.0.1:{decode}"),
            command="router",
            env=env,
        ) as cluster,
    ):
        assert generate(cluster, random_tokens(50, seed=0))["transferred_tokens"] == 49
        cluster.wait_until_idle()
        text = httpx.get(f"http://127.0.0.1:{metrics}/metrics", trust_env=False).text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["kvrelay_rows_total", "decode"] == 4
    assert values["kvrelay_pages", "cached"] == 3
    assert values["kvrelay_transfer_bytes_total", "grpc"] == 4 * 16 * 2 * 2 * 2 * 16 * 2


def last_words(*arguments, **variables):
    """Run a command that must fail, and return the one line in which it says why."""
    command = [KVRELAY, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | variables
    )
    assert result.returncode == 1
    (line,) = [line for line in result.stderr.splitlines() if " INFO " not in line]
    return line


def test_a_missing_model_gets_one_line(tmp_path):
    with free_ports(2) as (port, grpc_port):
        serve = ("serve", "--port", port, "--grpc-port", grpc_port, "--model")
        assert "check the name" in last_words(*serve, "nobody/nothing", HF_HUB_OFFLINE="1")
        assert "is not a folder" in last_words(*serve, tmp_path / "absent")
        assert "has no config.json" in last_words(*serve, tmp_path)


@pytest.mark.parametrize("command", ["serve", "decode"])
def test_a_busy_port_gets_one_line(command):
    with bind_port("127.0.0.1", 0) as taken:
        taken.listen()
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in last_words(command, "--port", port)


@pytest.mark.slow
def test_a_missing_compiler_gets_one_line_and_stops_the_cluster(small_model, tmp_path):
    with free_ports(2) as (port, grpc_port):
        serve = ("serve", "--port", port, "--grpc-port", grpc_port, "--model", small_model)
        line = last_words(*serve, "--backend", "cpu", CC="absent", XDG_CACHE_HOME=str(tmp_path))
    assert "install gcc" in line


def test_on_shared_cores_prefill_gives_way_to_decode(served):
    prefill, decode = (psutil.Process(served.worker(role)["pid"]) for role in ("prefill", "decode"))
    assert prefill.nice() == min(19, decode.nice() + 5)
