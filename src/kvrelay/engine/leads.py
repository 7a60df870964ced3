"""Takes apart a step whose sequences have leads, which hold the KV of cross-attention.

To the scheduler a lead is tokens like any others. The model sees its rows only as keys and values
to store, and then a step of text whose page tables start after the lead.
"""

from array import array
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, compress

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.buffers import as_tensor, row_adapters
from kvrelay.kernels.devices import uploaded
from kvrelay.kernels.interface import Batch, Crossing, Embeds
from kvrelay.media.layout import view_of
from kvrelay.scheduler.step import Step


class SplitStep:
    def __init__(self, step: Step, adapter_slots: Mapping[str, int], device: torch.device) -> None:
        self._step, self._device = step, device
        self._adapters = row_adapters(step, 0, adapter_slots)
        self._is_text = [True] * len(step.tokens)
        self._crossing_rows: list[int] = []
        self._ahead: list[bool] = []
        self._lengths: list[int] = []  # of what each of those rows sees
        self._tables: list[array[int]] = []
        self.text = Step(step.page_size)
        for index in range(len(step.kv_lengths)):
            self._add_sequence(index)
        self._text_rows = array("i", accumulate(self._is_text, initial=0))  # by the step's rows
        self._add_text_rows()

    def lead(self) -> Batch | None:
        """Its rows are all `embeds`. Those that only fill up a lead are never read, nor stored."""
        step = self._step
        if not step.embedded_rows:
            return None
        rows = as_tensor(step.embedded_rows)
        in_lead = ~torch.tensor(self._is_text)[rows]
        if not in_lead.any():
            return None
        values = torch.frombuffer(step.embeds, dtype=torch.float32).view(len(rows), -1)[in_lead]
        batch = self._single_rows(rows[in_lead], [0] * len(values), [array("i")] * len(values))
        return replace(batch, embeds=Embeds(batch.row_starts[:-1], uploaded(values, self._device)))

    def crossing(self) -> Crossing | None:
        if not self._crossing_rows:
            return None
        rows = torch.tensor(self._crossing_rows)
        return Crossing(
            uploaded(as_tensor(self._text_rows)[rows], self._device),
            uploaded(torch.tensor(self._ahead), self._device),
            self._single_rows(rows, self._lengths, self._tables),
        )

    def _add_sequence(self, index: int) -> None:
        step, text, size = self._step, self.text, self._step.page_size
        lead, views = step.leads.get(index, (0, ()))
        first, stop = step.row_starts[index : index + 2]
        table = step.pages[step.page_starts[index] : step.page_starts[index + 1]]
        row_to_token = step.kv_lengths[index] - stop
        first_text = min(max(first, lead - row_to_token), stop)
        self._is_text[first:first_text] = [False] * (first_text - first)
        if first_text == stop:
            return
        text.row_starts.append(text.row_starts[-1] + stop - first_text)
        text.kv_lengths.append(step.kv_lengths[index] - lead)
        text.pages += table[lead // size :]
        text.page_starts.append(len(text.pages))
        text.most_rows = max(text.most_rows, stop - first_text)
        for row in range(first_text, stop) if lead else ():
            view = view_of(views, row + row_to_token)
            self._crossing_rows.append(row)
            self._ahead.append(view.is_ahead)
            self._lengths.append(view.stop - view.first)
            self._tables.append(table[view.first // size : -(-view.stop // size)])

    def _add_text_rows(self) -> None:
        step, text, moved = self._step, self.text, self._text_rows
        text.tokens.extend(compress(step.tokens, self._is_text))
        text.positions.extend(compress(step.positions, self._is_text))
        text.slots.extend(compress(step.slots, self._is_text))
        text.draw_rows.extend(moved[row] for row in step.draw_rows)
        text.pooled_rows = step.pooled_rows
        text.adapter_rows = [(name, moved[a], moved[b]) for name, a, b in step.adapter_rows]
        for index, row in enumerate(step.embedded_rows):
            if self._is_text[row]:
                width = len(step.embeds) // len(step.embedded_rows)
                text.embedded_rows.append(moved[row])
                text.embeds += step.embeds[index * width : (index + 1) * width]

    def _single_rows(self, rows: Tensor, lengths: list[int], tables: "list[array[int]]") -> Batch:
        """Each is a sequence of its own, so that causal attention shows it all of its table."""

        def on_device(values: object) -> Tensor:
            return uploaded(torch.from_numpy(np.asarray(values, np.int32)), self._device)

        zeros = on_device([0] * len(rows))
        return Batch(
            tokens=zeros,
            positions=zeros,
            slots=on_device(as_tensor(self._step.slots)[rows]),
            row_starts=on_device(range(len(rows) + 1)),
            kv_lengths=on_device(lengths),
            page_starts=on_device([*accumulate(map(len, tables), initial=0)]),
            pages=on_device(array("i", b"".join(tables))),
            most_rows=1,
            adapters=None if self._adapters is None else on_device(self._adapters[rows]),
            is_planned=False,
        )
