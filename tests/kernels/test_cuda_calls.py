"""That our calls bind to torch.cuda's real signatures, in the order that its documentation asks.
What CUDA then does is for `make gpu-check` to show."""

import inspect
from unittest import mock

import pytest
import torch

from kvrelay.kernels.cuda_graphs import CudaGraphs, graph_size
from kvrelay.kernels.devices import fence

REAL_GRAPH, REAL_EVENT = torch.cuda.graph, torch.cuda.Event


@pytest.fixture
def cuda(monkeypatch):
    """Records, in order, the calls to stand-ins that accept only what torch's own would."""
    calls = mock.Mock()
    functions = ("graph_pool_handle", "current_stream", "stream", "synchronize")
    for name in (*functions, "Stream", "CUDAGraph", "graph", "Event"):
        stand_in = mock.create_autospec(getattr(torch.cuda, name))
        calls.attach_mock(stand_in, name)
        monkeypatch.setattr(torch.cuda, name, stand_in)
    calls.attach_mock(mock.MagicMock(), "side")
    calls.stream.return_value = calls.side
    return calls


def bound(function, call):
    return inspect.signature(function).bind(None, *call.args, **call.kwargs).arguments


def test_a_size_holds_its_rows_and_is_its_own_size():
    sizes = [graph_size(rows) for rows in range(1, 257)]
    assert all(rows <= size == graph_size(size) for rows, size in enumerate(sizes, 1))
    assert sorted(set(sizes)) == [1, 2, 4, *range(8, 129, 8), 160, 192, 224, 256]


def test_a_step_is_warmed_up_on_the_side_stream_then_captured_and_never_run_again(cuda):
    cuda.step.side_effect = ["warm-up", "captured"]
    replay = CudaGraphs().capture(cuda.step)
    assert [replay(), replay()] == ["captured", "captured"]

    assert [name for name, _, _ in cuda.mock_calls] == [
        *("graph_pool_handle", "Stream", "current_stream", "Stream().wait_stream"),
        *("stream", "side.__enter__", "step", "side.__exit__", "synchronize"),
        *("CUDAGraph", "graph", "graph().__enter__", "step", "graph().__exit__"),
        *("CUDAGraph().replay", "CUDAGraph().replay"),
    ]
    cuda.stream.assert_called_once_with(cuda.Stream.return_value)


def test_all_graphs_share_one_pool_and_the_stream_that_they_warmed_up_on(cuda):
    graphs = CudaGraphs()
    graphs.capture(cuda.step)
    graphs.capture(cuda.step)
    assert cuda.graph_pool_handle.call_count == cuda.Stream.call_count == 1
    assert cuda.graph.call_count == 2
    for call in cuda.graph.call_args_list:
        arguments = bound(REAL_GRAPH.__init__, call)
        assert arguments["cuda_graph"] is cuda.CUDAGraph.return_value
        assert arguments["pool"] is cuda.graph_pool_handle.return_value
        assert arguments["stream"] is cuda.Stream.return_value
        assert f'"{arguments["capture_error_mode"]}"' in REAL_GRAPH.__doc__


def test_a_fence_is_placed_at_once_on_its_own_device_and_waited_for_asleep(cuda):
    device, event = torch.device("cuda", 1), cuda.Event.return_value
    wait = fence(device)
    assert bound(REAL_EVENT.__new__, cuda.Event.call_args)["blocking"]
    cuda.current_stream.assert_called_once_with(device)
    event.record.assert_called_once_with(cuda.current_stream.return_value)
    event.synchronize.assert_not_called()
    wait()
    event.synchronize.assert_called_once_with()
