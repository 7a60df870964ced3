"""`kvrelay serve` with small file systems mounted over its folders, in a namespace of its own."""

import os
from pathlib import Path

import pytest

from tests.support.namespaces import call_isolated, ip, mount_small_disk
from tests.support.processes import serving

REQUEST = {"input_ids": list(range(5, 105)), "sampling_params": {"max_new_tokens": 4}}


def serve_with_full_disks(model, folder):
    ip()
    temporary, traces = Path(folder, "tmp"), Path(folder, "traces")
    for full in (temporary, traces, Path("/dev/shm")):
        full.mkdir(exist_ok=True)
        mount_small_disk(full)
    env = os.environ | {"TMPDIR": str(temporary)}
    with serving(Path(folder), "--model", model, "--disaggregate", "always", env=env) as served:
        served.http.post("/start_profile", json={"output_dir": str(traces)}).raise_for_status()
        answer = served.http.post("/generate", json=REQUEST).json()
        profile = served.http.post("/stop_profile")
        return {
            "answer": answer,
            "transports": [worker["transport"] for worker in served.workers()],
            "profile": [profile.status_code, profile.text, os.listdir(traces)],
            "log": served.log_path.read_text(),
        }


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(small_model, tmp_path_factory):
    return call_isolated(serve_with_full_disks, small_model, tmp_path_factory.mktemp("full"))


def test_it_serves_over_nixl_with_dev_shm_and_tmpdir_full(seen):
    assert len(seen["answer"]["output_ids"]) == 4
    assert seen["answer"]["meta_info"]["transferred_tokens"] == 99
    assert seen["transports"] == ["nixl", "nixl"]
    assert "Restarting" not in seen["log"]


def test_a_profile_that_does_not_fit_is_an_error_and_leaves_no_file(seen):
    status, text, files = seen["profile"]
    assert "The profile could not be written" in text
    assert (status, files) == (400, ["filler"])
    assert "Traceback" not in seen["log"]
