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

_MOST_KEPT = 64  # each holds its calls, and a row of states for each of its rows


class PromptReplays:
    def __init__(
        self, decoder: Decoder[Any], kv_layers: Sequence[Tensor], on_layer: Callable[[], None]
    ) -> None:
        self._decoder = decoder
        self._kv_layers = kv_layers
        self._on_layer = on_layer
        self._by_shape: OrderedDict[tuple[int, int, bool], Callable[[], Tensor | None]]
        self._by_shape = OrderedDict()  # least recently used first

    def hidden_states(self, batch: Batch, rows: Tensor) -> Tensor | None:
        """As the decoder's, for a batch of plain tokens in the step buffers."""
        shape = len(batch.tokens), len(batch.kv_lengths), len(rows) > 0
        replay = self._by_shape.pop(shape, None) or self._capture(
            batch, None if len(rows) else rows
        )
        self._by_shape[shape] = replay
        if len(self._by_shape) > _MOST_KEPT:
            self._by_shape.popitem(last=False)
        states = replay()
        return None if states is None else states[rows]

    def _capture(self, batch: Batch, rows: Tensor | None) -> Callable[[], Tensor | None]:
        kernels, anything = self._decoder.kernels, torch.zeros(1)

        def on_layer() -> None:
            """A replay may run for minutes, so it still reports each layer."""
            kernels.apply_in_place(lambda _: self._on_layer(), anything)

        return kernels.capture(
            lambda: self._decoder.hidden_states(batch, self._kv_layers, rows, on_layer)
        )
