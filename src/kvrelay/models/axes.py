"""M-RoPE: each section of a head's rotary pairs turns with one of time, height and width."""

import torch
from torch import Tensor

from kvrelay.media.layout import AXES


class AxisAngles:
    """Rows with a position on each axis get spare rows of the rotary table, filled before the step.

    So the kernels and captured steps need not know, and equal axes give the plain angles exactly.
    """

    def __init__(self, table: Tensor, sections: tuple[int, ...]) -> None:
        self._table = table
        self._first_spare = len(table)
        axes = [index % AXES for index, pairs in enumerate(sections) for _ in range(pairs)]
        self._axes = torch.tensor(axes * 2, device=table.device)  # of the cosines, then the sines

    def reserve(self, rows: int) -> None:
        """Before any step is captured, since the table may move."""
        table = self._table
        if (lacking := self._first_spare + rows - len(table)) > 0:
            table.data = torch.cat([table, table.new_zeros(lacking, table.shape[1])])

    def place(self, positions: Tensor, rows: Tensor, placed: Tensor) -> None:
        """Point `positions[rows]` at the angles of `placed`, which is `[row, axis]`."""
        first, stop = self._first_spare, self._first_spare + len(rows)
        self._table[first:stop] = self._table.gather(0, placed.long()[:, self._axes])
        positions[rows] = torch.arange(first, stop, dtype=positions.dtype, device=rows.device)
