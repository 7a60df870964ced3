"""Services under an operator's signals, and `kvrelay serve` with processes that hang."""

import base64
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.processes import is_alive, serving, wait_for
from tests.support.stopping import (
    LONG,
    SHORT,
    assert_stopped_cleanly,
    family_of,
    half_sent,
    is_refusing,
    paused,
    post,
    seeded,
    signal_all,
    streaming,
)
from tests.support.tiny_models import random_tokens
from tests.support.vision_families import save_smolvlm
from tests.support.vision_models import attached, picture

PATIENT = ("--drain-timeout", 200)
# Its answer is larger than a socket's buffers.
BULKY = seeded(
    1,
    input_ids=[random_tokens(500, seed=1, vocab=256)] * 32,
    return_logprob=True,
    logprob_start_len=0,
    top_logprobs_num=20,
)


def test_sigterm_to_every_process_lets_every_accepted_request_finish(small_model, tmp_path):
    flags = ("--model", small_model, "--disaggregate", "always", "--max-running-requests", 1)
    texts = {"input": [[5, 6, 7], [8, 9]]}
    with serving(tmp_path, *flags, *PATIENT) as cluster, ThreadPoolExecutor() as pool:
        short, long = post(cluster, "/generate", SHORT), post(cluster, "/generate", LONG)
        vectors = post(cluster, "/v1/embeddings", texts)["data"]
        prefill, decode = cluster.worker("prefill"), cluster.worker("decode")
        everyone = family_of(cluster.process)
        with (
            half_sent(cluster, "/generate", SHORT | {"cache_salt": "cold"}) as send_prompt,
            half_sent(cluster, "/generate", SHORT) as send_queued,
            half_sent(cluster, "/v1/embeddings", texts) as send_texts,
            half_sent(cluster, "/generate", BULKY) as send_bulky,
            streaming(cluster, LONG) as finish_stream,
        ):
            with paused(psutil.Process(decode["pid"])):  # or the stream could end too soon
                queued = pool.submit(send_queued)
                signal_all(everyone, signal.SIGTERM)
                wait_for(lambda: is_refusing(cluster))
            assert finish_stream()["text"] == long["text"]
            assert json.load(queued.result())["text"] == short["text"]
            assert json.load(send_texts())["data"] == vectors
            late = json.load(send_prompt())
            unread = send_bulky()
            with pytest.raises(subprocess.TimeoutExpired):  # it waits for a slow reader
                cluster.process.wait(2.5)
            assert len(json.load(unread)) == len(BULKY["input_ids"])
        assert late["text"] == short["text"]
        route = late["meta_info"]
        assert (route["prefill_worker"], route["decode_worker"]) == (prefill["id"], decode["id"])
        assert_stopped_cleanly(cluster, everyone)


@pytest.mark.slow
def test_ranks_and_media_processes_outlast_the_signals_that_systemd_sends(tmp_path):
    model = save_smolvlm(tmp_path / "model")
    image = base64.b64encode(attached(picture(0)).data).decode()
    body = seeded(20, text="<image>What is this?", image_data=image)
    flags = ("--model", model, "--prefill", 0, "--tp-size", 2, "--router-processes", 2)
    with serving(tmp_path, *flags, *PATIENT) as cluster:
        wait_for(lambda: cluster.log_path.read_text().count("Listening on") == 2)
        everyone = family_of(cluster.process)
        helpers = [
            each
            for each in everyone
            if "kvrelay_router.multimodal.preprocess.forker" in each.cmdline()
        ]
        assert len(helpers) == 2
        with half_sent(cluster, "/generate", body) as send, ThreadPoolExecutor() as pool:
            with paused(helpers[0]), paused(helpers[1]):  # so that the picture is still to decode
                answer = pool.submit(send)
                signal_all(everyone, signal.SIGTERM)
                signal_all(everyone, signal.SIGHUP)
                wait_for(lambda: is_refusing(cluster))
                assert any(map(is_alive, helpers))
            assert len(json.load(answer.result())["output_ids"]) == 20
        assert_stopped_cleanly(cluster, everyone)
    assert "has died" not in cluster.log_path.read_text()


@pytest.mark.slow
def test_serve_replaces_what_hangs_or_is_told_alone_to_stop(small_model, tmp_path):
    with serving(tmp_path, "--model", small_model, "--router-processes", 2, *PATIENT) as cluster:
        wait_for(lambda: cluster.log_path.read_text().count("Listening on") == 2)
        long = post(cluster, "/generate", LONG)
        prefill, decode = (
            psutil.Process(cluster.worker(role)["pid"]) for role in ("prefill", "decode")
        )
        children = psutil.Process(cluster.process.pid).children()
        (supervisor,) = (each for each in children if each.cmdline()[-1] == "kvrelay_router")
        hung, survivor = sorted(supervisor.children(), key=lambda each: holds(each, cluster.http))
        hung.suspend()
        prefill.suspend()

        with streaming(cluster, LONG) as finish_stream:
            decode.terminate()
            assert finish_stream()["text"] == long["text"]
        wait_for(lambda: not any(map(is_alive, (hung, prefill, decode))))
        wait_for(lambda: cluster.log_path.read_text().count("Listening on") == 3)
        wait_for(lambda: {each["state"] for each in cluster.workers()} == {"ready"})
        assert is_alive(survivor)
        assert post(cluster, "/generate", LONG)["text"] == long["text"]

        everyone = family_of(cluster.process)
        with half_sent(cluster, "/generate", SHORT):  # which would hold a drain up
            cluster.process.terminate()
            wait_for(lambda: is_refusing(cluster))
            cluster.process.terminate()
            assert cluster.process.wait(60) == 0
        assert not any(map(is_alive, everyone))
    log = cluster.log_path.read_text()
    assert "A router process hung" in log and "A prefill process hung" in log
    assert "A decode process ended (exit status 0)" in log


def holds(router, client):
    """Whether that process took the client's connection."""
    ours = client.get("/health").extensions["network_stream"].get_extra_info("client_addr")
    return any(each.raddr == ours for each in router.net_connections())
