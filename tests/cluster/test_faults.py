"""Real processes that die or freeze under a request. The launcher brings the dead ones back."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import serving, wait_for
from tests.support.tiny_models import random_tokens

PROMPT = random_tokens(500, seed=0)


def request_body(salt, **fields):
    sampling = {"max_new_tokens": 40, "sampling_seed": 7, "temperature": 1, "ignore_eos": True}
    body = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}
    return body | {"cache_salt": salt} | fields


def generate(cluster, salt):
    return cluster.http.post("/generate", json=request_body(salt)).raise_for_status().json()


def logprobs(answer):
    return answer["meta_info"]["output_token_logprobs"]


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    flags = ("--chunked-prefill-size", 32, "--max-total-tokens", 4096)
    with serving(tmp_path_factory.mktemp("faults"), *flags) as served:
        yield served


@pytest.fixture(scope="module")
def undisturbed(own_cluster):
    return logprobs(generate(own_cluster, "undisturbed"))


@pytest.fixture
def cluster(own_cluster):
    yield own_cluster
    own_cluster.wait_until_idle()


def disturb_mid_prefill(cluster, role, signal_number, salt):
    rows = cluster.worker("prefill")["prompt_rows"]
    victim = cluster.worker(role)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(generate, cluster, salt)
        wait_for(lambda: cluster.worker("prefill")["prompt_rows"] >= rows + 64)
        os.kill(victim["pid"], signal_number)
        return victim, answer.result()


def test_a_killed_prefill_worker_costs_only_time_and_comes_back(cluster, undisturbed):
    victim, answer = disturb_mid_prefill(cluster, "prefill", signal.SIGKILL, "a")
    assert logprobs(answer) == undisturbed
    assert answer["meta_info"]["transferred_tokens"] < len(PROMPT) - 1

    cluster.wait_until_idle()
    again, reborn = generate(cluster, "b"), cluster.worker("prefill")
    assert (reborn["address"], reborn["transport"]) == (victim["address"], "nixl")
    assert again["meta_info"]["prefill_worker"] == reborn["id"] != victim["id"]
    assert again["meta_info"]["transferred_tokens"] == len(PROMPT) - 1
    assert logprobs(again) == undisturbed


def test_prefill_outlives_a_decode_worker_killed_while_pulling(cluster, undisturbed):
    prefill = cluster.worker("prefill")["id"]
    _, answer = disturb_mid_prefill(cluster, "decode", signal.SIGKILL, "c")
    assert logprobs(answer) == undisturbed
    assert (answer["meta_info"]["migrations"], answer["meta_info"]["prefill_worker"]) == (
        1,
        prefill,
    )


def test_a_frozen_prefill_worker_is_left_behind(cluster, undisturbed):
    pid = cluster.worker("prefill")["pid"]
    try:
        _, answer = disturb_mid_prefill(cluster, "prefill", signal.SIGSTOP, "d")
        wait_for(lambda: cluster.worker("prefill")["state"] == "down")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert logprobs(answer) == undisturbed


def test_a_stream_survives_its_decode_worker(cluster, undisturbed):
    victim = cluster.worker("decode")
    with cluster.http.stream("POST", "/generate", json=request_body("e", stream=True)) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data: {"))
        next(lines)
        os.kill(victim["pid"], signal.SIGKILL)
        last = json.loads(list(lines)[-1].removeprefix("data: "))
    assert logprobs(last) == undisturbed
    assert last["meta_info"]["migrations"] == 1
    assert last["meta_info"]["decode_worker"] != victim["id"]
