"""Decode steps as CUDA graphs. This code has never run on a GPU."""

from collections.abc import Callable

import torch

from kvrelay.kernels.interface import Result


def graph_size(rows: int) -> int:
    """1, 2, 4, then multiples of 8, and past 128 of 32: a GPU hardly notices a padding row."""
    if rows <= 8:
        return 1 << (rows - 1).bit_length()
    return rows + -rows % (8 if rows <= 128 else 32)


class CudaGraphs:
    """The graphs share one memory pool. Capture the largest first: the rest add only results."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, step: Callable[[], Result]) -> Callable[[], Result]:
        # Compiling a kernel, or a library's first use of a stream, cannot happen during capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.synchronize()

        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = step()

        def replay() -> Result:
            graph.replay()
            return result

        return replay
