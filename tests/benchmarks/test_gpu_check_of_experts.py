"""The checks that the rehearsal leaves out."""

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import GridExecutor

from benchmarks.gpu_check import sparse
from benchmarks.gpu_check.stage import REHEARSAL
from tests.kernels.flashinfer import latent_stand_in, stand_in

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _rehearsing(monkeypatch):
    for owner, name in ((np, "matmul"), (GridExecutor, "__call__")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    REHEARSAL.prepare_process(torch.get_num_threads())


def test_a_whole_model():
    assert "logprobs within" in sparse.check_in_float32(REHEARSAL, sparse.FAMILIES[0])


def test_flashinfers_latent_attention(monkeypatch):
    latent_stand_in.install(monkeypatch, stream := stand_in.install(monkeypatch))
    sparse.check_flashinfer_latents(REHEARSAL, torch.float16)
    assert stream.launched
