"""A shorter way into the buffers of a decode step that is replayed on the host.

A CPU step leaves the caches cold and does not overlap with Python, and every torch operation lets
the event loop take the interpreter lock. So this way uses none.
"""

from array import array

from torch import Tensor

from kvrelay.kernels.interface import Batch
from kvrelay.scheduler.step import Step

_COPIED = ("positions", "slots", "row_starts", "kv_lengths", "page_starts", "pages")


class DirectBatch:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._tokens = batch.tokens.numpy().data
        self._buffers = {name: getattr(batch, name).numpy().data for name in _COPIED}

    def write(self, step: Step, last_draws: Tensor | None) -> None:
        """`step` has as many rows as the batch, and nothing but tokens."""
        drawn = [] if last_draws is None else last_draws.tolist()
        self._tokens[:] = array("i", [each if each >= 0 else drawn[~each] for each in step.tokens])
        for name, buffer in self._buffers.items():
            values = getattr(step, name)
            buffer[: len(values)] = values
