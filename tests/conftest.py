import os
import signal
import sys

# Read when triton is first imported. With 0, the Triton kernels' tests run on a GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores are taken, and OpenMP would spin on them
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from kvrelay.config.hub import model_folder
from kvrelay.config.settings import DEFAULT_MODEL
from tests.support.sentencepiece import save_sentencepiece_tokenizer
from tests.support.tiny_models import save_tiny_model

# A background job ignores SIGINT, and so would the programs that tests start and then interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The same goes for SIGHUP under nohup. A handler still ignores it here, but is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

# These start first, so that the run does not end with one core waiting for the other.
SLOWEST_FIRST = ["cluster", "benchmarks", "models", "kernels", "engine", "sampling", "kv_transfer"]


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Under xdist a file runs in one process, as do all the files that use the shared cluster."""
    if not hasattr(config, "workerinput"):
        return
    sharing = {item.path for item in items if "shared_cluster" in item.fixturenames}
    places = {folder: place for place, folder in enumerate(SLOWEST_FIRST)}

    def turn(item):
        folder = item.nodeid.removeprefix("tests/").partition("/")[0]
        return item.path not in sharing, places.get(folder, len(places))

    for item in items:
        group = (
            "served" if item.path in sharing else item.nodeid.partition(".py")[0].replace("/", ".")
        )
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=turn)


@pytest.fixture(scope="module", autouse=True)
def _no_process_group_is_left():
    """After an engine with several ranks, other libraries would wait for ranks that have gone."""
    yield
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


@pytest.fixture(scope="session")
def real_model():
    return model_folder(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def byte_level_folder():
    return model_folder(DEFAULT_MODEL, weights=False)


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    return save_sentencepiece_tokenizer(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def newer_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("newer"), seed=1)
