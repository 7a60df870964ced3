import shutil

import pytest

from tests.support.processes import serving
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served"), "--max-total-tokens", 16384) as served:
        yield served


@pytest.fixture(scope="session")
def small_model(real_model, tmp_path_factory):
    """A tiny model with a tokenizer. Its vocabulary and MLP do not divide evenly among ranks."""
    odd = {"vocab_size": 501, "intermediate_size": 101, "attention_bias": True, "mlp_bias": True}
    folder = save_tiny_model(tmp_path_factory.mktemp("small"), **odd)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_model / name, folder)
    return folder


@pytest.fixture
def served(shared_cluster):
    """`kvrelay serve` with the real model. After each test, no page may be in use."""
    yield shared_cluster
    shared_cluster.wait_until_idle()
