"""Runs a vision encoder on several cores, with sums that do not depend on how many.

Torch's own threads would split a sum by their number. Here each piece of work has a fixed shape
and runs on one thread, and only the choice of that thread varies.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kvrelay.errors import InvalidRequest

Encode = Callable[[Mapping[str, Tensor]], Tensor]  # a family's part of `VisionEncoder.features`
Piece = TypeVar("Piece")
Result = TypeVar("Result")


class _Work(NamedTuple):
    on_progress: Callable[[], None]
    pool: ThreadPoolExecutor | None  # None on a thread of the pool
    threads: int


_WORK: ContextVar[_Work] = ContextVar("encoder_work")


class VisionEncoder:
    def __init__(
        self, encode: Encode, device: torch.device, dtype: torch.dtype, threads: int | None
    ) -> None:
        """With no `threads`, as on a GPU, the work runs on the calling thread."""
        self._encode = encode
        self._device = device
        self._dtype = dtype
        self._threads = threads

    def features(self, tensors: Mapping[str, Tensor], on_progress: Callable[[], None]) -> Tensor:
        """One image or video as `[rows, hidden]`, the same bit for bit whatever else is running.

        It runs on a thread beside the steps. `on_progress` is called many times in each layer, from
        any thread, and raises to stop the work. Tensors that do not fit raise `InvalidRequest`.
        """
        if self._threads is None:
            return self._features(tensors, _Work(on_progress, None, 1))
        # One more thread, which hands out the pieces and does what lies between them.
        with ThreadPoolExecutor(self._threads + 1, "vision", torch.set_num_threads, (1,)) as pool:
            work = _Work(on_progress, pool if self._threads > 1 else None, self._threads)
            return pool.submit(self._features, tensors, work).result()

    def _features(self, tensors: Mapping[str, Tensor], work: _Work) -> Tensor:
        with _running(work):
            rows = self._encode({name: self._placed(each) for name, each in tensors.items()})
            if not rows.isfinite().all():
                raise InvalidRequest("The pixel values give features that are NaN or infinite.")
            return rows.float()

    def _placed(self, tensor: Tensor) -> Tensor:
        """Always a copy, since a BLAS may sum by the alignment that it finds."""
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._device, dtype, copy=True)


def each_tile(encode: Callable[[Piece], Result], tiles: Sequence[Piece]) -> list[Result]:
    """Each thread takes whole tiles. A tile that would run alone is split among the threads."""
    together = len(tiles) - (len(tiles) % _WORK.get().threads == 1)
    return spread(encode, tiles[:together]) + [encode(tile) for tile in tiles[together:]]


def spread(compute: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    work = _WORK.get()

    def run(piece: Piece) -> Result:
        with _running(work._replace(pool=None)):
            work.on_progress()
            return compute(piece)

    if work.pool is None or len(pieces) == 1:
        return [run(piece) for piece in pieces]
    futures = [work.pool.submit(run, piece) for piece in pieces]
    try:
        wait(futures, return_when="FIRST_EXCEPTION")
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


@contextmanager
def _running(work: _Work) -> Iterator[None]:
    token = _WORK.set(work)
    try:
        with torch.inference_mode():
            yield
    finally:
        _WORK.reset(token)
