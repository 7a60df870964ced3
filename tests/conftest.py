import os

# Read when triton is first imported. With 0, the Triton kernels' tests run on a GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")

import pytest

from kvrelay.hub import model_folder
from kvrelay.settings import DEFAULT_MODEL
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def real_model():
    return model_folder(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))
