"""A real router with few descriptors, and more idle connections than it has descriptors."""

import contextlib
import resource
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.processes import Served, free_ports, running, wait_for

DESCRIPTORS, IDLE_CONNECTIONS = 1024, 1100


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.slow
def test_idle_connections_keep_out_no_probe_request_or_worker(
    tiny_model, tmp_path, many_descriptors
):
    log = tmp_path / "router.log"
    model = ("--model", tiny_model, "--skip-tokenizer-init")
    with contextlib.ExitStack() as stack:
        port, grpc_port, worker_port = stack.enter_context(free_ports(3))
        flags = ("--port", port, "--grpc-port", grpc_port)
        workers = ("--decode-workers", f"127.0.0.1:{worker_port}")
        process = stack.enter_context(running(log, "router", *model, *flags, *workers))
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
        router = Served(process, port, grpc_port, log)
        stack.enter_context(router.http)
        wait_for(lambda: "Listening on" in log.read_text())

        for each in (grpc_port, port) * IDLE_CONNECTIONS:
            stack.enter_context(socket.create_connection(("127.0.0.1", each), 30))
        assert router.http.get("/health", timeout=20).status_code == 200
        with grpc.insecure_channel(router.grpc_target, [("grpc.enable_http_proxy", 0)]) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            check(health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=20)
        assert log.read_text().count("HTTP port is near its limit of 512 connections") == 1
        assert log.read_text().count("gRPC port is near its limit of 256 connections") == 1

        decode = ("decode", *model, "--port", worker_port, "--transport", "grpc")
        stack.enter_context(running(tmp_path / "decode.log", *decode))
        wait_for(router.is_ready)
        prompt = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 2, "ignore_eos": True}}
        assert len(router.http.post("/generate", json=prompt).json()["output_ids"]) == 2
