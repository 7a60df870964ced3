"""One forward pass as flat integer arrays. Prompt chunks and decodes are alike just rows."""

from array import array
from typing import NamedTuple

from kvrelay.sampling.params import SamplingParams
from kvrelay.scheduler.sequence import Sequence


class Draw(NamedTuple):
    sequence: Sequence
    sampling: SamplingParams
    position: int  # of the token to sample


class Step:
    """The arrays are those of `kernels.interface.Batch`, and never change once planned.

    A negative token `~i` stands for draw i of the step before, which is not known yet.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self.sequences: list[Sequence] = []
        self.tokens = array("i")
        self.positions = array("i")
        self.slots = array("i")
        self.row_starts = array("i", [0])
        self.kv_lengths = array("i")
        self.page_starts = array("i", [0])
        self.pages = array("i")
        self.most_rows = 1
        self.draws: list[Draw] = []
        self.draw_rows = array("i")

    def add_decode_row(self, sequence: Sequence) -> None:
        position = sequence.planned
        known = position < len(sequence.tokens)
        page, offset = divmod(position, self._page_size)
        self.tokens.append(sequence.tokens[position] if known else ~sequence.draw_index)
        self.positions.append(position)
        self.slots.append(sequence.pages[page] * self._page_size + offset)
        self._close(sequence, position + 1, sequence.pages)

    def add_chunk(self, sequence: Sequence, rows: int) -> None:
        size, pages = self._page_size, sequence.pages
        positions = range(sequence.planned, sequence.planned + rows)
        self.tokens.extend(sequence.tokens[positions.start : positions.stop])
        self.positions.extend(positions)
        self.slots.extend(pages[at // size] * size + at % size for at in positions)
        self.most_rows = max(self.most_rows, rows)
        self._close(sequence, positions.stop, pages[: -(-positions.stop // size)])

    def _close(self, sequence: Sequence, length: int, pages: "array[int]") -> None:
        self.sequences.append(sequence)
        self.row_starts.append(len(self.tokens))
        self.kv_lengths.append(length)
        self.pages.extend(pages)
        self.page_starts.append(len(self.pages))
        sequence.planned = length
        sequence.steps_in_flight += 1
        if sequence.sampling is not None and length >= len(sequence.tokens):
            sequence.draw_index = len(self.draws)
            self.draws.append(Draw(sequence, sequence.sampling, length))
            self.draw_rows.append(len(self.tokens) - 1)
