"""One forward pass as flat integer arrays. Prompt chunks, decodes and drafts are all just rows."""

from array import array
from itertools import accumulate

from kvrelay.media.layout import View
from kvrelay.sampling.draws import Draw
from kvrelay.scheduler.sequence import Sequence


class Step:
    """The arrays are those of `kernels.interface.Batch`, and never change once planned.

    A negative token `~i` stands for draw i of the step before, which is not known yet.
    """

    def __init__(self, page_size: int, hidden_size: int = 0) -> None:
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
        self.scored_rows = 0  # draws of a prompt's own tokens
        self.draw_starts = [0]  # each sequence's range of `draws`
        self.drafted: list[int] = []  # indexes of the sequences that bring guesses
        self.pooled_rows = 0  # those of the scored rows that need no logits
        self.adapter_rows: list[tuple[str, int, int]] = []  # an adapter's id, and a range of rows
        self.embedded_rows = array("i")
        self.embeds = bytearray()  # float32, for `embedded_rows`
        self.placed_rows = array("i")  # those with a position on each of three axes
        self.placed_positions = array("i")  # [row, axis]
        self.leads: dict[int, tuple[int, tuple[View, ...]]] = {}  # by index in `sequences`
        self._embed_bytes = 4 * hidden_size

    def fed(self, draw: int) -> int:
        """The token of the row that a draw samples from."""
        return self.tokens[self.draw_rows[draw]]

    def add_decode_rows(self, sequences: list[Sequence]) -> None:
        """One row and one draw each. Most of most steps, so each array is extended only once."""
        size, row, draws = self.page_size, len(self.tokens), self.draws
        tokens, positions, slots, draw = [], [], [], len(draws)
        for index, sequence in enumerate(sequences, draw):
            position, sampling = sequence.planned, sequence.sampling
            assert sampling is not None
            if position < len(sequence.tokens):
                follows, token = None, sequence.tokens[position]
            else:
                follows, token = sequence.draw_index, ~sequence.draw_index
            if sequence.adapter or sequence.input_embeds or sequence.media:
                place = len(self.sequences) + index - draw
                self._add_inputs(sequence, place, row + index - draw, position, position + 1)
            tokens.append(token)
            positions.append(sequence.media.position(position) if sequence.media else position)
            slots.append(sequence.pages[-1] * size + position % size)
            draws.append(Draw(sampling, position + 1, None, sequence.shaper, follows))
            sequence.planned, sequence.draw_index = position + 1, index
            sequence.steps_in_flight += 1

        tables = [sequence.pages for sequence in sequences]
        self.sequences += sequences
        self.tokens.fromlist(tokens)
        self.positions.fromlist(positions)
        self.slots.fromlist(slots)
        self.row_starts.fromlist([*range(row + 1, len(self.tokens) + 1)])
        self.kv_lengths.fromlist([sequence.planned for sequence in sequences])
        self.page_starts.extend(accumulate(map(len, tables), initial=self.page_starts.pop()))
        self.pages.frombytes(b"".join(tables))
        self.draw_rows.fromlist([*range(row, len(self.tokens))])
        self.draw_starts.extend(range(draw + 1, len(self.draws) + 1))

    def add_chunk(self, sequence: Sequence, rows: int) -> None:
        tokens, first, stop = sequence.tokens, sequence.planned, sequence.planned + rows
        draws = []
        if sequence.sampling is not None and stop == len(tokens):
            draws.append(Draw(sequence.sampling, stop, None, sequence.shaper))
        elif sequence.scoring is not None:
            scored = range(max(first + 1, sequence.next_to_score), stop + 1)
            if sequence.is_pooled:
                draws += (Draw(sequence.scoring, at, 0) for at in scored)
                self.pooled_rows += len(draws)
            else:
                draws += (
                    Draw(sequence.scoring, at, tokens[at]) for at in scored if at < len(tokens)
                )
            self.scored_rows += len(draws)
        self._add(sequence, tokens[first:stop], draws)

    def add_draft(self, sequence: Sequence, draft: list[int]) -> None:
        """A decode row, and one for each guess at the tokens that follow. Every row draws."""
        assert sequence.sampling is not None
        positions = range(len(sequence.tokens), len(sequence.tokens) + len(draft) + 1)
        draws = [Draw(sequence.sampling, at, None, sequence.shaper) for at in positions]
        self.drafted.append(len(self.sequences))
        self._add(sequence, [sequence.tokens[-1], *draft], draws)

    def _add(self, sequence: Sequence, tokens: list[int], draws: list[Draw]) -> None:
        size, row = self.page_size, len(self.tokens)
        first, stop = sequence.planned, sequence.planned + len(tokens)
        table = sequence.pages[: -(-stop // size)]
        for index in range(first // size, len(table)):
            start, offset = index * size, (table[index] - index) * size
            self.slots.extend(range(offset + max(first, start), offset + min(stop, start + size)))
        self._add_inputs(sequence, len(self.sequences), row, first, stop)
        self.sequences.append(sequence)
        self.tokens.fromlist(tokens)
        indexes = range(first, stop)
        self.positions.extend(map(sequence.media.position, indexes) if sequence.media else indexes)
        self.row_starts.append(len(self.tokens))
        self.kv_lengths.append(stop)
        self.pages.extend(table)
        self.page_starts.append(len(self.pages))
        self.most_rows = max(self.most_rows, len(tokens))
        self.draws += draws
        self.draw_rows.extend(row + draw.position - 1 - first for draw in draws)
        self.draw_starts.append(len(self.draws))
        sequence.planned = stop
        sequence.steps_in_flight += 1
        sequence.draw_index = len(self.draws) - 1

    def _add_inputs(self, sequence: Sequence, place: int, row: int, first: int, stop: int) -> None:
        """The adapter, embeddings and media of tokens `first` to `stop`, which start at `row`."""
        if sequence.adapter:
            self.adapter_rows.append((sequence.adapter, row, row + stop - first))
        if embeds := sequence.input_embeds[first * self._embed_bytes : stop * self._embed_bytes]:
            self.embedded_rows.extend(range(row, row + len(embeds) // self._embed_bytes))
            self.embeds += embeds
        if media := sequence.media:
            width, shift = self._embed_bytes, row - first
            for start, end, digest, at in media.runs_within(first, stop):
                self.embedded_rows.extend(range(start + shift, end + shift))
                self.embeds += sequence.features[digest][at * width : (at + end - start) * width]
            placed = range(max(first, media.first_placed), min(stop, media.placed_stop))
            self.placed_rows.extend(index + shift for index in placed)
            self.placed_positions.frombytes(media.placed(first, stop))
            if media.lead:
                self.leads[place] = media.lead, media.views
