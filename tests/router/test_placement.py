from types import SimpleNamespace

import pytest

from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.placement import Placement


def link(name, streams=0, backlog=0, running=0, weights="w"):
    return SimpleNamespace(
        description=pb.WorkerDescription(id=name, weights_id=weights),
        status=pb.WorkerStatus(running=running),
        stream=[None] * streams,
        prefill_backlog=backlog,
    )


def test_the_least_loaded_decode_worker_is_chosen():
    workers = [link("a", streams=2), link("b", streams=1, running=9), link("c", streams=1)]
    assert Placement("auto").decode_worker(workers) is workers[2]


def test_prefill_passes_over_the_busy_the_failed_and_the_different():
    workers = [link("busy", backlog=900), link("failed"), link("other", weights="x")]
    workers.append(link("fine", backlog=10))
    miss = pb.SequenceMiss(length=500, missing=500, failed_worker_id="failed")
    assert Placement("always").prefill_worker(workers, link("decode"), miss) is workers[3]


@pytest.mark.parametrize(
    ("length", "missing", "backlog", "is_remote"),
    [(30, 30, 0, True), (30, 30, 2000, False), (900, 30, 0, False), (900, 300, 2000, True)],
)
def test_auto_decides_by_uncached_length_and_load(length, missing, backlog, is_remote):
    miss, workers = pb.SequenceMiss(length=length, missing=missing), [link("p", backlog=backlog)]
    assert (Placement("auto").prefill_worker(workers, link("d"), miss) is not None) == is_remote
    assert Placement("always").prefill_worker(workers, link("d"), miss) is not None
