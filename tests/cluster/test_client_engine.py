"""`Engine` starts real processes, and must leave none."""

import subprocess
import sys

import httpx
import psutil
import pytest

import kvrelay
from kvrelay.errors import SetupError
from tests.support.processes import is_alive, wait_for

STARTED_IN_A_THREAD = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
import kvrelay

with ThreadPoolExecutor(1) as thread:
    engine = thread.submit(kvrelay.Engine, sys.argv[1], prefill=0, max_total_tokens=256).result()
time.sleep(0.3)
print(len(engine.generate([5], max_new_tokens=3, ignore_eos=True).output_ids), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def new_processes():
    """Lists the descendants of this process that the test has added."""
    earlier = set(psutil.Process().children(recursive=True))
    return lambda: [
        process
        for process in psutil.Process().children(recursive=True)
        if process not in earlier and is_alive(process)
    ]


def test_flags_apply_and_closing_stops_every_process(small_model, new_processes):
    with kvrelay.Engine(
        model_path=small_model,
        prefill=0,
        max_total_tokens=256,
        served_model_name="--small",
        disable_radix_cache=True,
        deterministic=False,
        revision=None,
    ) as engine:
        assert [(worker.role, worker.pages.total) for worker in engine.workers()] == [
            ("decode", 16)
        ]
        answers = [engine.generate([5] * 40, max_new_tokens=1) for _ in range(2)]
        assert answers[1].usage.cached_tokens == 0
        models = httpx.get(f"{engine.url}/v1/models", trust_env=False).json()["data"]
        assert [model["id"] for model in models] == ["--small"]
        processes = new_processes()
    assert len(processes) == 3
    assert not any(map(is_alive, processes))


@pytest.mark.slow
def test_the_cluster_outlives_its_thread_but_not_its_killed_program(small_model, new_processes):
    command = [sys.executable, "-c", STARTED_IN_A_THREAD, small_model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        try:
            assert program.stdout.readline() == b"3\n"
            processes = new_processes()
        finally:
            program.kill()
    assert len(processes) == 4
    wait_for(lambda: not any(map(is_alive, processes)), seconds=10)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"tp_sise": 2}, "no flag --tp-sise"),
        ({"page_size": 0}, "Invalid value for '--page-size'"),
        ({"prefill": 0, "backend": "flashinfer"}, "FlashInfer.*--backend"),
        ({"deterministic": "no"}, "--deterministic takes True or False"),
        ({"prefill": 0, "disaggregate": "always"}, "needs a prefill worker"),
        ({"port": 70000}, "--port takes a number"),
        ({"model_path": "other"}, "only one"),
        ({"start_timeout": 0}, "not ready within 0 s"),
    ],
)
def test_a_failed_start_is_one_line_and_leaves_nothing(small_model, new_processes, flags, words):
    with pytest.raises(SetupError, match=words) as failure:
        kvrelay.Engine(small_model, **flags)
    assert "\n" not in str(failure.value)
    assert not new_processes()


def test_a_server_already_on_the_port_is_not_taken_for_the_engines(small_model, served):
    with pytest.raises(SetupError, match=r"in use.*--grpc-port"):
        kvrelay.Engine(small_model, grpc_port=int(served.grpc_target.split(":")[1]))
