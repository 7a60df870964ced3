"""The norms, activations and scales that Llama does not use, against `reference`."""

from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from kvrelay.config.layer_specs import Activation
from kvrelay.kernels.cpu.backend import CpuKernels
from kvrelay.kernels.reference.backend import ReferenceKernels
from kvrelay.kernels.triton.backend import TritonKernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = torch.tensor([[0.01], [1], [5], [500]])

pytestmark = [
    pytest.mark.parametrize("width", [1, 37, 1100]),
    pytest.mark.filterwarnings("ignore:overflow encountered in exp"),  # as on a GPU, it saturates
]


@pytest.fixture(params=["cpu", "triton"])
def check(request):
    """Compares a call's result, and what it left in its arguments."""
    torch.manual_seed(0)
    is_cpu = request.param == "cpu"
    kernels = CpuKernels(torch.float32) if is_cpu else TritonKernels(torch.float32, DEVICE)
    reference = ReferenceKernels(torch.float32, kernels.device)

    def run(backend, name, arguments):
        own = [x.to(backend.device, copy=True) if torch.is_tensor(x) else x for x in arguments]
        return [x for x in (getattr(backend, name)(*own), *own) if torch.is_tensor(x)]

    def compare(name, *arguments):
        ours, theirs = (run(backend, name, arguments) for backend in (kernels, reference))
        assert_close(ours, theirs, atol=2e-5, rtol=2e-5)

    return compare


def rows(width):
    return (torch.randn(4, width) + 1) * SIZES


def test_layer_norm(check, width):
    gain, bias = torch.randn(2, width)
    check("add_norm", rows(width), rows(width), gain, 0.1, True, bias)
    check("add_norm", rows(width), None, gain, 0.1, True, None)


@pytest.mark.parametrize("centered", [False, True])
def test_norms_of_spans_leave_the_other_columns(check, width, centered):
    check("norm_spans", rows(3 * width + 9), 4, torch.randn(3, width), 0.1, centered)


@pytest.mark.parametrize("kind", get_args(Activation))
def test_activations(check, width, kind):
    check("activation", rows(width), kind)
    check("gated_activation", torch.cat([rows(width), torch.randn(4, width)], dim=1), kind)


def test_a_gate_on_some_columns(width):
    for kernels in (CpuKernels(torch.float32), TritonKernels(torch.float32, DEVICE)):
        gates, wide = (rows(each).to(kernels.device) for each in (width, 3 * width))
        values = wide[:, width : 2 * width]
        assert_close(kernels.gate(gates, values, "relu"), gates.relu() * values)


def test_sums_and_scales(check, width):
    check("add", rows(width), rows(width))
    for soft_cap, limit in [(None, None), (30.0, None), (None, 2.0), (3.0, 2.0)]:
        check("rescale", rows(width), 0.7, soft_cap, limit)
    check("scale_columns", rows(width), torch.randn(width))
    positions = torch.tensor([6, 0, 3, 3], dtype=torch.int32)
    check("scale_by_position", rows(width), torch.randn(7), positions)


def test_concat(check, width):
    check("concat", rows(width), rows(5))


def test_concat_is_replayed_on_the_columns_of_a_wider_activation(width):
    kernels, x = CpuKernels(torch.float32), torch.zeros(4, width + 3)
    replay = kernels.capture(lambda: kernels.concat(x[:, 3:], x[:, :2]))
    x.normal_()
    assert torch.equal(replay(), torch.cat([x[:, 3:], x[:, :2]], dim=1))
