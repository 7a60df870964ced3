"""Each check meets a fault of the kind that it is there for. The rehearsal shows them passing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import GridExecutor

from benchmarks.gpu_check import answers, changes, kernels, speculation
from benchmarks.gpu_check.stage import REHEARSAL
from kvrelay.engine import model_runner
from kvrelay.kernels.flashinfer import backend
from kvrelay.kernels.triton.backend import TritonKernels
from kvrelay.kv_transfer.grpc_transport import GrpcReader
from kvrelay.kv_transfer.transport import PullFailed
from kvrelay.speculative.eagle import EagleProposer
from tests.kernels.flashinfer import stand_in

pytestmark = pytest.mark.slow

HALF = torch.float16
ONE_REQUEST = replace(REHEARSAL, requests=((3, 2),))


@pytest.fixture(autouse=True)
def _rehearsing(monkeypatch):
    for owner, name in ((np, "matmul"), (GridExecutor, "__call__")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    REHEARSAL.prepare_process(torch.get_num_threads())


@pytest.fixture
def fault(monkeypatch):
    """Replaces a kernel by `faulty(real, *arguments)`."""

    def install(name, faulty):
        real = getattr(TritonKernels, name)
        monkeypatch.setattr(TritonKernels, name, lambda self, *a: faulty(real.__get__(self), *a))

    return install


def one_percent_more(real, *arguments):
    return real(*arguments) * 1.01


def last_bit_follows_the_batch(real, x, *arguments):
    result = real(x, *arguments)
    return (result.view(torch.int16) ^ (len(x) == 1)).view(HALF)


@pytest.mark.parametrize(
    ("check", "kernel", "faulty", "named"),
    [
        (kernels.check_layers, "embed", one_percent_more, "embed"),
        (kernels.check_layers, "add_norm", one_percent_more, "not close"),
        (kernels.check_layers, "gated_activation", one_percent_more, "not close"),
        (kernels.check_linear, "linear", one_percent_more, "not close"),
        (kernels.check_linear, "linear", last_bit_follows_the_batch, "depends on its batch"),
        (
            kernels.check_low_rank,
            "add_low_rank",
            lambda real, *a: real(*a[:-1], a[-1].clamp(min=0)),
            "close",
        ),
        (kernels.check_sampling, "nucleus", one_percent_more, "nucleus"),
        (
            kernels.check_sampling,
            "sample",
            lambda real, logits, batch: real(logits, replace(batch, top_p=batch.top_p * 0 + 1)),
            "other tokens",
        ),
    ],
)
def test_a_wrong_row_kernel(fault, check, kernel, faulty, named):
    fault(kernel, faulty)
    with pytest.raises(AssertionError, match=named):
        check(REHEARSAL, HALF)


def test_a_padding_row_that_is_stored(fault):
    fault(
        "rotate_and_store",
        lambda real, *a: real(*a[:-1], replace(a[-1], slots=a[-1].slots.clamp(min=0))),
    )
    with pytest.raises(AssertionError, match="not close"):
        kernels.check_store(REHEARSAL, HALF, kernels.E4M3)


@pytest.mark.parametrize(
    "faulty",
    [
        lambda real, *a: real(*a[:-2], a[-2] + 1, a[-1]),
        lambda real, *a: real(*a[:-1], None),
    ],
    ids=["a window one too wide", "no soft cap"],
)
def test_wrong_attention(fault, faulty):
    fault("attention", faulty)
    with pytest.raises(AssertionError, match="not close"):
        kernels.check_attention(REHEARSAL, HALF, kernels.WINDOWED, "triton")


def test_flashinfer_with_a_window_one_too_wide(monkeypatch):
    """The rehearsal skips FlashInfer, so its checks first pass here, on the stand-in."""
    stand_in.install(monkeypatch)
    for case in (kernels.PLAIN, kernels.WINDOWED, kernels.E4M3):
        kernels.check_attention(REHEARSAL, HALF, case, "flashinfer")

    planned = backend.PlannedAttention
    monkeypatch.setattr(
        backend,
        "PlannedAttention",
        lambda shape, *rest: planned(replace(shape, window=shape.window + 1), *rest),
    )
    with pytest.raises(AssertionError, match="not close"):
        kernels.check_attention(REHEARSAL, HALF, kernels.WINDOWED, "flashinfer")


def test_a_replay_that_repeats_what_it_saw_when_captured(fault):
    fault("capture", lambda real, step: step().clone)
    with pytest.raises(AssertionError, match="not close"):
        kernels.check_attention(REHEARSAL, HALF, kernels.PLAIN, "triton")


def test_attention_that_depends_on_its_step(fault):
    fault("attention", last_bit_follows_the_batch)
    with pytest.raises(AssertionError, match="depends on its step"):
        kernels.check_attention_invariance(REHEARSAL, HALF, kernels.PLAIN)


def test_a_model_that_differs_from_transformers(fault):
    fault("gated_activation", lambda real, *arguments: real(*arguments) * 2)
    with pytest.raises(AssertionError, match="logprobs within"):
        answers.check_accuracy(ONE_REQUEST, HALF)


def test_new_weights_that_leave_the_matrices_as_they_were(fault):
    fault("overwrite", lambda real, *arguments: None)
    with pytest.raises(AssertionError, match="logprobs are off"):
        changes.check_changes(ONE_REQUEST)


def test_overlap_that_loses_the_drawn_tokens(monkeypatch):
    monkeypatch.setattr(model_runner, "with_future_tokens", lambda tokens, _: tokens.clamp(min=0))
    with pytest.raises(AssertionError, match="token 1 of request 0"):
        answers.check_replay(ONE_REQUEST)


def test_pages_that_never_arrive(monkeypatch):
    async def read(*arguments):
        pass

    monkeypatch.setattr(GrpcReader, "read", read)
    with pytest.raises(AssertionError, match="token 0 of request 0"):
        answers.check_disaggregation(ONE_REQUEST, "grpc", "auto")


def test_a_right_answer_that_was_not_pulled(monkeypatch):
    async def read(*arguments):
        raise PullFailed("no route")

    monkeypatch.setattr(GrpcReader, "read", read)
    with pytest.raises(AssertionError, match="prompt rows itself"):
        answers.check_accuracy(ONE_REQUEST, HALF, "grpc")


def test_a_head_that_is_given_the_wrong_states(monkeypatch):
    monkeypatch.setattr(EagleProposer, "_keep_last_states", lambda *arguments: None)
    with pytest.raises(AssertionError, match=r"only \d of"):
        speculation.check_speculation(REHEARSAL, "eagle")
