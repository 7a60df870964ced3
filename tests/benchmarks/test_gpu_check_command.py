"""The command as a whole, and how it goes on after a failure."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check.isolation import Check, run_checks

ROOT = Path(__file__).parents[2]
NOT_ON_A_GPU_HOST = (
    *("pytest", "fastapi", "starlette", "pydantic", "uvicorn", "uvloop", "aiohttp", "orjson"),
    *("grpc_health", "grpc_reflection", "prometheus_client", "psutil", "flashinfer", "nixl", "ray"),
    *("opentelemetry", "cachetools"),
)


def make_gpu_check(tmp_path, arguments):
    """With those packages blocked, in every process that it starts."""
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({NOT_ON_A_GPU_HOST}))\n"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    del environment["TRITON_INTERPRET"]
    make = ["make", "gpu-check", f"GPU_PYTHON={sys.executable}", f"ARGS={arguments}"]
    return subprocess.run(make, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_rehearsal_passes_with_only_what_a_gpu_host_has(tmp_path):
    result = make_gpu_check(tmp_path, f"--rehearse --json {tmp_path}/saved.json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "REHEARSAL" in result.stdout
    assert "TB/s" not in result.stdout
    assert "skipped disaggregated over NIXL: nixl is not installed" in result.stdout

    saved = json.loads((tmp_path / "saved.json").read_text())
    assert saved["speed"] is None
    assert saved["checks"][-1]["name"] == "speed of kvrelay"
    for check in saved["checks"]:
        needs_more = "flashinfer" in check["name"] or "NIXL" in check["name"]
        assert check["status"] == ("skipped" if needs_more else "ok"), check


@pytest.mark.slow
def test_it_fails_where_there_is_no_gpu(tmp_path):
    result = make_gpu_check(tmp_path, "")
    assert result.returncode != 0
    assert "finds no GPU" in result.stderr


@pytest.fixture
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.mark.usefixtures("own_environment")
@pytest.mark.slow
def test_a_failed_check_is_named_and_fails_the_command(monkeypatch, tmp_path, capsys):
    checks = [Check("a bad toy", partial(int, "one")), Check("a good toy", partial(str, "fine"))]
    monkeypatch.setattr(command, "all_checks", lambda stage: checks)
    assert command.main(["--rehearse", "--only", "toy", "--json", f"{tmp_path}/saved.json"]) == 1
    printed = capsys.readouterr().out
    assert "ValueError" in printed
    assert "1 passed, 1 failed, 0 skipped.\nFAILED  a bad toy" in printed


def test_a_process_is_reused_until_a_check_fails_crashes_or_spoils_it():
    pid = Check("pid", os.getpid)
    raises, crashes = Check("raises", partial(int, "one")), Check("dies", partial(os._exit, 3))
    spoils = Check("spoils", os.getpid, spoils_process=True)
    outcomes = list(run_checks([pid, pid, raises, pid, crashes, spoils, pid], 1, 120, int))

    assert [each.name for each in outcomes if each.status == "FAILED"] == ["raises", "dies"]
    assert "status 3" in outcomes[4].detail
    first, *others = (each.detail for each in outcomes if each.status == "ok")
    assert first == others[0]
    assert len(set(others)) == 4


def test_a_check_that_hangs_fails_when_the_time_is_up():
    checks = [Check("hangs", partial(time.sleep, 3600)), Check("after it", os.getpid)]
    assert [each.status for each in run_checks(checks, 1, 0.5, int)] == ["FAILED", "FAILED"]
