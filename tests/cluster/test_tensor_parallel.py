"""Workers of several ranks, as real processes on gloo, with other sizes for prefill and decode."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvrelay.core.sampling_params import SampledToken
from tests.support.processes import is_alive, serving, wait_for
from tests.support.tiny_models import logprob_errors, random_tokens

PROMPT = random_tokens(70, seed=0)


def split(folder, model, prefill, decode, *flags):
    sizes = ("--prefill-tp-size", prefill, "--decode-tp-size", decode)
    small = ("--max-total-tokens", 2048, "--chunked-prefill-size", 40, "--disaggregate", "always")
    return serving(folder, "--model", model, *sizes, *small, *flags)


def generate(cluster, prompt, salt=""):
    sampling = {"max_new_tokens": 12, "temperature": 1, "sampling_seed": 1, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    response = cluster.http.post("/generate", json=body | {"cache_salt": salt})
    meta = response.raise_for_status().json()["meta_info"]
    assert meta["transferred_tokens"] == len(prompt) - 1
    return [SampledToken(token, logprob) for logprob, token, _ in meta["output_token_logprobs"]]


def assert_a_batch_changes_no_bit(cluster, alone):
    prompts = [random_tokens(20 + 7 * n, seed=n + 1) for n in range(4)] + [PROMPT]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda each: generate(cluster, each, "batch"), prompts))[-1] == alone


@pytest.mark.parametrize(("prefill", "decode"), [(3, 1), (1, 3)])
@pytest.mark.slow
def test_the_real_model(real_model, tmp_path, prefill, decode):
    with split(tmp_path, real_model, prefill, decode) as cluster:
        tokens = generate(cluster, PROMPT)
        assert_a_batch_changes_no_bit(cluster, tokens)
        cluster.wait_until_idle()
    errors = logprob_errors(real_model, PROMPT, tokens)
    assert max(errors) < 0.15
    assert statistics.mean(errors) < 0.02


@pytest.mark.slow
def test_more_ranks_than_kv_heads(small_model, tmp_path):
    with split(tmp_path, small_model, 2, 4, "--dtype", "float32") as cluster:
        tokens = generate(cluster, PROMPT)
        assert_a_batch_changes_no_bit(cluster, tokens)
        cluster.wait_until_idle()
        processes = psutil.Process(cluster.process.pid).children(recursive=True)
        assert len(processes) == 1 + 2 + 4
        cluster.process.kill()
        wait_for(lambda: not any(map(is_alive, processes)), seconds=20)
    assert max(logprob_errors(small_model, PROMPT, tokens)) < 0.005


@pytest.mark.slow
def test_over_grpc_and_through_the_death_and_the_freezing_of_a_rank(small_model, tmp_path):
    with split(tmp_path, small_model, 2, 2, "--dtype", "float32", "--transport", "grpc") as cluster:
        tokens = generate(cluster, PROMPT)
        before = cluster.worker("decode")
        leader = psutil.Process(before["pid"])
        (follower,) = leader.children()
        follower.kill()
        wait_for(lambda: not is_alive(leader), seconds=20)
        wait_for(lambda: cluster.worker("decode")["id"] != before["id"])
        assert generate(cluster, PROMPT) == tokens
        cluster.wait_until_idle()

        (follower,) = psutil.Process(cluster.worker("decode")["pid"]).children()
        follower.suspend()
        assert generate(cluster, PROMPT, "frozen") == tokens
        assert not is_alive(follower)
        cluster.wait_until_idle()
    assert "Rank 1 ended" in cluster.log_path.read_text()
    assert max(logprob_errors(small_model, PROMPT, tokens)) < 0.005
