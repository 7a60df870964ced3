"""Profiles, and models that are only a config.json."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path

import grpc
import pytest

from kvrelay.v1 import admin_pb2, admin_pb2_grpc
from tests.support.processes import KVRELAY, serving, wait_for
from tests.support.tiny_models import random_tokens


def generate(served, seed):
    sampling = {"max_new_tokens": 5, "ignore_eos": True}
    body = {"input_ids": random_tokens(40, seed), "sampling_params": sampling}
    served.http.post("/generate", json=body).raise_for_status()


def event_names(path):
    events = json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
    return [event.get("name") for event in events]


def test_a_profile_shows_each_workers_steps_and_kernels(served, tmp_path):
    folder = tmp_path / "new" / "traces"
    served.http.post("/start_profile", json={"output_dir": str(folder)}).raise_for_status()
    assert "already" in served.http.post("/start_profile").json()["error"]["message"]
    generate(served, seed=20)
    traces = served.http.post("/stop_profile").raise_for_status().json()["traces"]

    assert set(map(Path, traces.values())) == set(folder.iterdir())
    prefill, decode = (event_names(traces[served.worker(r)["id"]]) for r in ("prefill", "decode"))
    assert prefill.count("step: 39 rows, 0 sampled") == 1
    assert decode.count("step: 1 rows, 1 sampled") == 5
    assert decode.count("kvrelay::attention") == 5 * 30
    assert served.http.post("/stop_profile").status_code == 400


def test_a_profile_ends_by_itself_after_its_steps(served, tmp_path):
    with grpc.insecure_channel(served.grpc_target) as channel:
        admin = admin_pb2_grpc.AdminStub(channel)
        admin.StartProfile(admin_pb2.StartProfileRequest(output_dir=str(tmp_path), num_steps=2))
        generate(served, seed=21)
        (written,) = wait_for(lambda: list(tmp_path.iterdir()))
        traces = admin.StopProfile(admin_pb2.StopProfileRequest()).traces
    assert traces[served.worker("decode")["id"]] == str(written)
    assert event_names(written).count("step: 1 rows, 1 sampled") == 2


@pytest.mark.parametrize(
    "body",
    [{"num_steps": 0}, {"num_steps": 10**12}, {"output_dir": __file__}, {"with_stack": True}],
)
def test_a_profile_that_cannot_be_made_is_refused_by_name(served, body):
    response = served.http.post("/start_profile", json=body)
    assert response.status_code == 400
    assert next(iter(body)) in response.json()["error"]["message"]


@pytest.mark.slow
def test_a_config_alone_can_be_benchmarked(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with serving(tmp_path, "--model", tmp_path, "--load-format", "dummy") as cluster:
        body = {"prompt": "5 6 7 " * 10, "max_tokens": 3, "ignore_eos": True}
        answer = cluster.http.post("/v1/completions", json=body).raise_for_status().json()
        assert cluster.worker("prefill")["prompt_rows"] == 29
        bench = [KVRELAY, "bench", "--url", cluster.url, "--workload=single", "--vocab-size=500"]
        subprocess.run(bench, check=True, timeout=120)
    assert [word.isdigit() for word in answer["choices"][0]["text"].split()] == [True] * 3
