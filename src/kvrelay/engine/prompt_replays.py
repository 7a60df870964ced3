"""Steps with prompt rows, replayed on the host.

Between two kernels, Python finds the caches cold and may wait for the interpreter lock. Recording
a step costs little more than that, so each shape is recorded when it first comes.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvrelay.kernels.interface import Batch
from kvrelay.models.decoder import Decoder

_MOST_KEPT = 64  # each holds its calls, and no activations


class PromptReplays:
    def __init__(
        self, decoder: Decoder[Any], kv_layers: Sequence[Tensor], on_layer: Callable[[], None]
    ) -> None:
        self._decoder = decoder
        self._kv_layers = kv_layers
        self._on_layer = on_layer
        self._by_shape: OrderedDict[tuple[int, int, bool], Callable[[], None]]
        self._by_shape = OrderedDict()  # least recently used first
        self._rows = torch.empty(0)  # those that the running replay is asked for
        self._states: Tensor | None = None  # and its answer

    def hidden_states(self, batch: Batch, rows: Tensor) -> Tensor | None:
        """As the decoder's, for a batch of plain tokens in the step buffers."""
        shape = len(batch.tokens), len(batch.kv_lengths), len(rows) > 0
        replay = self._by_shape.pop(shape, None) or self._capture(
            batch, None if len(rows) else rows
        )
        self._by_shape[shape] = replay
        if len(self._by_shape) > _MOST_KEPT:
            self._by_shape.popitem(last=False)
        self._rows, self._states = rows, None
        replay()
        return self._states

    def _capture(self, batch: Batch, rows: Tensor | None) -> Callable[[], None]:
        kernels, anything = self._decoder.kernels, torch.zeros(1)

        def on_layer() -> None:
            """A replay may run for minutes, so it still reports each layer."""
            kernels.apply_in_place(lambda _: self._on_layer(), anything)

        def step() -> None:
            """A result would keep its block from every other replay, so rows are copied out."""
            states = self._decoder.hidden_states(batch, self._kv_layers, rows, on_layer)
            if states is not None:
                kernels.apply_in_place(self._copy_out, states)

        return kernels.capture(step)

    def _copy_out(self, states: Tensor) -> None:
        self._states = states[self._rows]
