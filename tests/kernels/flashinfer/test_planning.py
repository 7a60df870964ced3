"""Planning runs ahead of the device, and its memory does not grow with the replay sizes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvrelay.kernels.cuda_graphs import graph_size
from kvrelay.kernels.flashinfer.backend import FlashInferKernels
from tests.kernels.flashinfer import stand_in
from tests.kernels.flashinfer.static_steps import CPU, SMALL, StaticBuffers, attention_shape
from tests.kernels.triton.steps import PADDING, Shape, Span, make_batch

HALF = torch.float16
META = torch.device("meta")
LAYERS = [attention_shape(), attention_shape(window=8)]
eager_and_replayed = pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])


def decode_step(length):
    return make_batch([Span(list(range(20)), length - 1, length), PADDING], SMALL.page_size, CPU)


class Uploads(TorchDispatchMode):
    """Whether each copy from the host could return without waiting for the stream."""

    def __init__(self):
        super().__init__()
        self.asynchronous = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation == torch.ops.aten.copy_.default:
            source, non_blocking = args[1], args[2:] == (True,)
        elif operation == torch.ops.aten._to_copy.default:
            source, non_blocking = args[0], kwargs.get("non_blocking", False)
        else:
            return result
        if source.is_cpu and result.is_meta:
            self.asynchronous.append(non_blocking and source.is_pinned())
        return result


@pytest.fixture
def plans(monkeypatch):
    """The partials, schedule and pinned buffer of each plan."""
    buffers = []
    plan = stand_in.Module.plan

    def recording(module, *arguments):
        buffers.append(arguments[:3])
        return plan(module, *arguments)

    monkeypatch.setattr(stand_in.Module, "plan", recording)
    return buffers


def distinct(tensors):
    return list({id(tensor): tensor for tensor in tensors}.values())


@eager_and_replayed
def test_planning_neither_reads_the_device_nor_blocks_on_a_copy(stream, replayed):
    kernels = FlashInferKernels(HALF, META)  # whose tensors raise when they are read
    host = decode_step(40)
    batch = StaticBuffers(META).load(host)
    stream.held = True

    with Uploads() as uploads:
        for _ in range(2):
            kernels.plan_attention(batch, host, LAYERS, replayed)

    assert uploads.asynchronous and all(uploads.asynchronous)


@eager_and_replayed
def test_a_plan_leaves_those_of_queued_steps_intact(stream, plans, replayed):
    kernels = FlashInferKernels(HALF, CPU)
    buffers = StaticBuffers()

    def run_three_steps_ahead():
        stream.held = True
        for length in (10, 100, 200):
            host = decode_step(length)
            kernels.plan_attention(buffers.load(host), host, LAYERS, replayed)
        stream.release()  # each queued copy checks its bytes
        return len(distinct(pinned for _, _, pinned in plans))

    pinned_buffers = run_three_steps_ahead()
    assert run_three_steps_ahead() == pinned_buffers


def test_graph_sizes_share_their_workspaces(stream, plans):
    kernels = FlashInferKernels(HALF, META)
    llama_8b = attention_shape(Shape(32, 8, 128, 16))
    buffers = StaticBuffers(META)
    for size in sorted({graph_size(rows) for rows in range(1, 513)}, reverse=True):
        host = make_batch([PADDING] * size, 16, CPU)
        kernels.plan_attention(buffers.load(host), host, [llama_8b], replayed=True)

    held = sum(buffer.nbytes for buffer in distinct(sum(plans, ())))
    assert 128 << 20 < held < 200 << 20
