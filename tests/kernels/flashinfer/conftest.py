import pytest
import torch

from tests.kernels.flashinfer import stand_in


@pytest.fixture
def stream(monkeypatch):
    """Puts the stand-in in place of FlashInfer's compiled module."""
    torch.manual_seed(0)
    return stand_in.install(monkeypatch)
