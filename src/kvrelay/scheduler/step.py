"""One forward pass as flat integer arrays. Prompt chunks, decodes and drafts are all just rows."""

from array import array

from kvrelay.sampling.draws import Draw
from kvrelay.scheduler.sequence import Sequence


class Step:
    """The arrays are those of `kernels.interface.Batch`, and never change once planned.

    A negative token `~i` stands for draw i of the step before, which is not known yet.
    """

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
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
        self.drawn_for: list[Sequence] = []

    def add_decode_row(self, sequence: Sequence) -> None:
        position = sequence.planned
        follows = None if position < len(sequence.tokens) else sequence.draw_index
        page, offset = divmod(position, self.page_size)
        self.tokens.append(sequence.tokens[position] if follows is None else ~follows)
        self.positions.append(position)
        self.slots.append(sequence.pages[page] * self.page_size + offset)
        self._close(sequence, position + 1)
        self._add_draw(sequence, position + 1, follows)

    def add_chunk(self, sequence: Sequence, rows: int) -> None:
        first = sequence.planned
        self._add_rows(sequence, sequence.tokens[first : first + rows])
        if sequence.sampling is not None and sequence.planned == len(sequence.tokens):
            self._add_draw(sequence, sequence.planned)
        elif sequence.scoring is not None:
            last = min(sequence.planned, len(sequence.tokens) - 1)
            for position in range(max(first + 1, sequence.next_to_score), last + 1):
                self._record(sequence, Draw(sequence.scoring, position, sequence.tokens[position]))

    def add_draft(self, sequence: Sequence, draft: list[int]) -> None:
        """A decode row, and one for each guess at the tokens that follow. Every row draws."""
        self._add_rows(sequence, [sequence.tokens[-1], *draft])
        for position in range(len(sequence.tokens), sequence.planned + 1):
            self._add_draw(sequence, position)

    def _add_rows(self, sequence: Sequence, tokens: list[int]) -> None:
        size, pages = self.page_size, sequence.pages
        positions = range(sequence.planned, sequence.planned + len(tokens))
        self.tokens.extend(tokens)
        self.positions.extend(positions)
        self.slots.extend(pages[at // size] * size + at % size for at in positions)
        self.most_rows = max(self.most_rows, len(tokens))
        self._close(sequence, positions.stop)

    def _close(self, sequence: Sequence, length: int) -> None:
        self.sequences.append(sequence)
        self.row_starts.append(len(self.tokens))
        self.kv_lengths.append(length)
        self.pages.extend(sequence.pages[: -(-length // self.page_size)])
        self.page_starts.append(len(self.pages))
        sequence.planned = length
        sequence.steps_in_flight += 1

    def _add_draw(self, sequence: Sequence, position: int, follows: int | None = None) -> None:
        assert sequence.sampling is not None
        sequence.draw_index = len(self.draws)
        self._record(sequence, Draw(sequence.sampling, position, None, sequence.shaper, follows))

    def _record(self, sequence: Sequence, draw: Draw) -> None:
        self.draws.append(draw)
        self.draw_rows.append(len(self.tokens) - 1 - (sequence.planned - draw.position))
        self.drawn_for.append(sequence)
