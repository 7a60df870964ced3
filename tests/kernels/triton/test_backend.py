import pytest
import torch

from kvrelay.errors import SetupError
from kvrelay.kernels.triton.backend import TritonKernels


def test_a_cpu_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(SetupError, match="needs a GPU"):
        TritonKernels(torch.float32, torch.device("cpu"))


def test_bfloat16_is_refused_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(SetupError, match="--dtype float16"):
        TritonKernels(torch.bfloat16, torch.device("cpu"))
