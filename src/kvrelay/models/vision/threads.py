"""Runs a tower on several cores, with sums that do not depend on how many.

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
from kvrelay.models.vision.tower import Encoder

Piece = TypeVar("Piece")
Result = TypeVar("Result")


class _Work(NamedTuple):
    on_progress: Callable[[], None]
    pool: ThreadPoolExecutor | None  # None on a thread of the pool
    threads: int


_WORK: ContextVar[_Work] = ContextVar("tower_work")


class ThreadedTower:
    def __init__(
        self, encode: Encoder, device: torch.device, dtype: torch.dtype, threads: int | None
    ) -> None:
        """With no `threads`, torch is left to itself."""
        self._encode = encode
        self._device = device
        self._dtype = dtype
        self._threads = threads

    def features(self, tensors: Mapping[str, Tensor], on_progress: Callable[[], None]) -> Tensor:
        if self._threads is None:
            return self._features(tensors, _Work(on_progress, None, 1))
        # One more thread, which hands out the pieces and does what lies between them.
        with ThreadPoolExecutor(self._threads + 1, "tower", torch.set_num_threads, (1,)) as pool:
            work = _Work(on_progress, pool if self._threads > 1 else None, self._threads)
            return pool.submit(self._features, tensors, work).result()

    def _features(self, tensors: Mapping[str, Tensor], work: _Work) -> Tensor:
        with _doing(work):
            rows = self._encode({name: self._placed(each) for name, each in tensors.items()})
            if not rows.isfinite().all():
                raise InvalidRequest("The pixel values give features that are NaN or infinite.")
            return rows.float()

    def _placed(self, tensor: Tensor) -> Tensor:
        """Always a copy, since a BLAS may sum by the alignment that it finds."""
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._device, dtype, copy=True)


def each_tile(encode: Callable[[Piece], Result], tiles: Sequence[Piece]) -> list[Result]:
    """A thread takes a whole tile. One that would run alone has its products spread instead."""
    together = len(tiles) - (len(tiles) % _WORK.get().threads == 1)
    return spread(encode, tiles[:together]) + [encode(tile) for tile in tiles[together:]]


def spread(compute: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    work = _WORK.get()

    def run(piece: Piece) -> Result:
        with _doing(work._replace(pool=None)):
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
def _doing(work: _Work) -> Iterator[None]:
    token = _WORK.set(work)
    try:
        with torch.inference_mode():
            yield
    finally:
        _WORK.reset(token)
