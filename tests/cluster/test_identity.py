"""Which weights answer, through real processes."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.support.processes import KVRELAY, free_ports, running, serving, wait_for
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

FLAGS = ("--skip-tokenizer-init", "--max-total-tokens", 1024)


def answer_of(served):
    sampling = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": list(range(3, 43)), "sampling_params": sampling}
    reply = served.http.post("/generate", json=body).raise_for_status().json()
    return reply["meta_info"]["weight_version"], reply["output_ids"]


def test_weights_overwritten_under_a_server_get_a_version_of_their_own(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "served")
    newer = save_tiny_model(tmp_path / "newer", seed=1)
    with serving(tmp_path, "--model", folder, *FLAGS) as served:
        old = answer_of(served)
        shutil.copy(newer / "model.safetensors", folder)
        assert answer_of(served) == old

        os.kill(served.worker("decode")["pid"], signal.SIGKILL)
        wait_for(lambda: "changed while they were served" in served.worker("decode")["reason"])
        new = answer_of(served)
        assert new[0] != old[0]
        assert new[1] != old[1]
        command = [KVRELAY, "status", "--url", served.url]
        shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        for words in (old[0], new[0], "/update_weights_from_disk"):
            assert words in shown

        update = served.http.post("/update_weights_from_disk", json={"model_path": str(folder)})
        assert update.json()["weight_version"] == new[0]
        assert {(x["weight_version"], x["reason"]) for x in served.workers()} == {(new[0], "")}
        assert answer_of(served) == new


def test_a_dummy_worker_is_refused_beside_a_real_one(tiny_model, tmp_path):
    model = ("--model", tiny_model, *FLAGS)
    with (
        free_ports(2) as (dummy, real),
        running(tmp_path / "dummy.log", "decode", "--port", dummy, *model, "--load-format=dummy"),
        running(tmp_path / "real.log", "decode", "--port", real, *model),
        serving(
            tmp_path,
            f"--model={tiny_model}",
            "--skip-tokenizer-init",
            f"--decode-workers=127.0.0.1:{dummy},127.0.0.1:{real}",
            command="router",
        ) as served,
    ):
        wait_for(lambda: "A router refuses this worker" in (tmp_path / "dummy.log").read_text())
        refused, used = served.workers()
        assert (refused["state"], used["state"]) == ("down", "ready")
        assert "--load-format dummy" in refused["reason"]
        assert {answer_of(served)[0] for _ in range(4)} == {used["weight_version"]}
