"""Steps are copied into tensors that never move, so that a captured step finds them again."""

from array import array

import torch
from torch import Tensor

from kvrelay.kernels.interface import NO_SLOT, Batch
from kvrelay.scheduler.step import Step


class _Buffer:
    def __init__(self, capacity: int, device: torch.device) -> None:
        self.tensor = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._host = self.tensor.cpu()
        self._items = self._host.numpy().data

    def write(self, values: "array[int]") -> None:
        self._items[: len(values)] = values
        if self._host is not self.tensor:
            self.tensor[: len(values)] = self._host[: len(values)]


class StepBuffers:
    def __init__(self, rows: int, sequences: int, pages: int, device: torch.device) -> None:
        self._tokens = _Buffer(rows, device)
        self._positions = _Buffer(rows, device)
        self._slots = _Buffer(rows, device)
        self._row_starts = _Buffer(sequences + 1, device)
        self._kv_lengths = _Buffer(sequences, device)
        self._page_starts = _Buffer(sequences + 1, device)
        self._pages = _Buffer(pages, device)
        self._draw_rows = _Buffer(sequences, device)

    def write(self, step: Step, padding: int, last_draws: Tensor | None) -> None:
        """Copy in `step` and `padding` idle sequences. `last_draws` settles its unknown tokens."""
        rows, zeros = len(step.tokens), array("i", [0]) * padding
        self._tokens.write(step.tokens + zeros)
        self._positions.write(step.positions + zeros)
        self._slots.write(step.slots + array("i", [NO_SLOT]) * padding)
        self._row_starts.write(step.row_starts + array("i", range(rows + 1, rows + padding + 1)))
        self._kv_lengths.write(step.kv_lengths + zeros)
        self._page_starts.write(step.page_starts + step.page_starts[-1:] * padding)
        self._pages.write(step.pages)
        self._draw_rows.write(step.draw_rows)
        if min(step.tokens) < 0:
            assert last_draws is not None
            tokens = self._tokens.tensor[:rows]
            tokens.copy_(torch.where(tokens < 0, last_draws[(~tokens).clamp(min=0)], tokens))

    def batch(self, rows: int, sequences: int, most_rows: int) -> Batch:
        return Batch(
            tokens=self._tokens.tensor[:rows],
            positions=self._positions.tensor[:rows],
            slots=self._slots.tensor[:rows],
            row_starts=self._row_starts.tensor[: sequences + 1],
            kv_lengths=self._kv_lengths.tensor[:sequences],
            page_starts=self._page_starts.tensor[: sequences + 1],
            pages=self._pages.tensor,
            most_rows=most_rows,
        )

    def draw_rows(self, count: int) -> Tensor:
        return self._draw_rows.tensor[:count]
