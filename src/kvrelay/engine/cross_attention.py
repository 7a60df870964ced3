"""Splits a step whose sequences have a cross-attention prefix, as Llama 3.2 Vision's do.

That prefix is a run of placeholder tokens whose pages hold the KV of the images. The scheduler
treats them like any other tokens. The model sees their rows only as keys and values to store, and
then a step of text whose page tables start after the prefix.
"""

from array import array
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.media_layout import view_of
from kvrelay.core.step_arrays import STEP_ARRAYS, Per
from kvrelay.engine.input_buffers import as_tensor, row_adapters
from kvrelay.kernels.batch import CrossAttentionRows, Embeds, ForwardBatch
from kvrelay.kernels.devices import uploaded, uploaded_ints
from kvrelay.scheduler.step import ExtraInputs, Step

_Indexes = NDArray[np.integer[Any]]


class SplitStep:
    def __init__(self, step: Step, adapter_slots: Mapping[str, int], device: torch.device) -> None:
        self._step, self._device = step, device
        self._adapters = row_adapters(step, 0, adapter_slots)
        self._is_text = [True] * len(step.tokens)
        # The text rows that attend to images, and the length and page table of what each sees.
        self._attending_rows: list[int] = []
        self._is_ahead: list[bool] = []
        self._lengths: list[int] = []
        self._tables: list[array[int]] = []
        self.text = Step(step.page_size)
        with_text = [index for index in range(len(step.kv_lengths)) if self._add_sequence(index)]
        self._text_rows = array("i", accumulate(self._is_text, initial=0))  # by the step's rows
        self._copy_text_rows(with_text)

    def cross_prefix(self) -> ForwardBatch | None:
        """The image rows to store, all as `embeds`. The prefix's padding is never read."""
        extras = self._step.extras
        if not extras.embedded_rows:
            return None
        rows = as_tensor(extras.embedded_rows)
        in_prefix = ~torch.tensor(self._is_text)[rows]
        if not in_prefix.any():
            return None
        values = torch.frombuffer(extras.embeds, dtype=torch.float32).view(len(rows), -1)[in_prefix]
        batch = self._single_rows(rows[in_prefix], [0] * len(values), [array("i")] * len(values))
        batch.embeds = Embeds(batch.row_starts[:-1], uploaded(values, self._device))
        return batch

    def attending_rows(self) -> CrossAttentionRows | None:
        if not self._attending_rows:
            return None
        rows = torch.tensor(self._attending_rows)
        return CrossAttentionRows(
            uploaded(as_tensor(self._text_rows)[rows], self._device),
            uploaded(torch.tensor(self._is_ahead), self._device),
            self._single_rows(rows, self._lengths, self._tables),
        )

    def _add_sequence(self, index: int) -> bool:
        """Returns whether it has any text rows in this step."""
        step, text, size = self._step, self.text, self._step.page_size
        cross_prefix, views = step.extras.cross_prefixes.get(index, (0, ()))
        first, stop = step.row_starts[index : index + 2]
        table = step.pages[step.page_starts[index] : step.page_starts[index + 1]]
        row_to_token = step.kv_lengths[index] - stop
        first_text = min(max(first, cross_prefix - row_to_token), stop)
        self._is_text[first:first_text] = [False] * (first_text - first)
        if first_text == stop:
            return False
        text.row_starts.append(text.row_starts[-1] + stop - first_text)
        text.kv_lengths.append(step.kv_lengths[index] - cross_prefix)
        text.pages += table[cross_prefix // size :]
        text.page_starts.append(len(text.pages))
        text.max_rows = max(text.max_rows, stop - first_text)
        for row in range(first_text, stop) if cross_prefix else ():
            view = view_of(views, row + row_to_token)
            self._attending_rows.append(row)
            self._is_ahead.append(view.is_ahead)
            self._lengths.append(view.stop - view.first)
            self._tables.append(table[view.first // size : -(-view.stop // size)])
        return True

    def _copy_text_rows(self, sequences: list[int]) -> None:
        step, text, moved = self._step, self.text, self._text_rows
        selected = _select(step, np.flatnonzero(self._is_text), np.array(sequences, np.intp))
        for name, values in selected.items():
            if not (target := getattr(text, name)):  # or `_add_sequence` has adjusted it
                target.frombytes(values.tobytes())
        text.draw_rows.extend(moved[row] for row in step.draw_rows)
        text.pooled_rows, text.draft_tokens = step.pooled_rows, step.draft_tokens
        extras = step.extras
        text.extras = ExtraInputs()
        text.extras.adapter_rows = [
            (name, moved[a], moved[b]) for name, a, b in extras.adapter_rows
        ]
        for index, row in enumerate(extras.embedded_rows):
            if self._is_text[row]:
                width = len(extras.embeds) // len(extras.embedded_rows)
                text.extras.embedded_rows.append(moved[row])
                text.extras.embeds += extras.embeds[index * width : (index + 1) * width]

    def _single_rows(
        self, rows: Tensor, lengths: list[int], tables: "list[array[int]]"
    ) -> ForwardBatch:
        """Each row is a sequence of its own, so that causal attention shows it all of its table."""

        def on_device(values: object) -> Any:
            return uploaded_ints(values, self._device)

        step, indexes, zeros = self._step, rows.numpy(), np.zeros(len(rows), np.int32)
        owners = np.searchsorted(step.row_starts, indexes, "right") - 1
        arrays = _select(step, indexes, owners) | {
            "tokens": zeros,
            "positions": zeros,
            "row_starts": range(len(rows) + 1),
            "kv_lengths": lengths,
            "page_starts": [*accumulate(map(len, tables), initial=0)],
            "pages": array("i", b"".join(tables)),
        }
        return ForwardBatch(
            **{name: on_device(values) for name, values in arrays.items()},
            max_rows=1,
            adapters=None if self._adapters is None else on_device(self._adapters[rows]),
            is_planned=False,
        )


def _select(step: Step, rows: _Indexes, sequences: _Indexes) -> dict[str, Any]:
    """Those entries of every per-row and per-sequence array."""
    indexes = {Per.ROW: rows, Per.SEQUENCE: sequences}
    return {
        name: np.asarray(getattr(step, name))[indexes[layout.per]]
        for name, layout in STEP_ARRAYS.items()
        if layout.per in indexes
    }
