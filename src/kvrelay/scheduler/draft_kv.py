"""Accounts for a proposer's KV, which lies beside the model's under the same page numbers.

It is an extra that a page may lack: one pulled from a worker without that proposer, or one written
while nothing was being drafted. A page's hash says what its draft KV is, if it has any.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable

from kvrelay.core.draws import NO_TOKEN
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.sequence import DraftKvSpan, Kind, Phase, Sequence
from kvrelay.scheduler.step import DraftFill, Step

# A draft model runs no more missed rows than this for each token that an answer may yet have.
_CATCH_UP_ROWS_PER_TOKEN = 16


class DraftKv(ABC):
    def __init__(self, config: SchedulerConfig, pages: int) -> None:
        # By page: how many of its first tokens have draft KV. Those bytes never change.
        self.filled = array("H", [0]) * pages
        self._size = config.page_size

    def forget(self, pages: Iterable[int]) -> None:
        """They have just been allocated."""
        for page in pages:
            self.filled[page] = 0

    def arrived(self, pages: Iterable[int], tokens: Iterable[int]) -> None:
        """They have come from a peer or the host tier, with draft KV for so many tokens each."""
        for page, count in zip(pages, tokens, strict=True):
            self.filled[page] = min(count, self._size)

    def is_usable(self, sequence: Sequence) -> bool:
        """Whether there is any context to draft from."""
        return len(sequence.tokens) - 1 > self._span(sequence).start

    @abstractmethod
    def catch_up(self, step: Step, sequence: Sequence) -> bool:
        """Before its decode row joins `step`. Returns whether it can draft in that step."""

    @abstractmethod
    def scheduled(self, step: Step) -> None:
        """`step` has all its rows."""

    @abstractmethod
    def completed(self, step: Step, tokens: list[int]) -> None:
        """Before the sequences take in the `tokens` of its draws."""

    @abstractmethod
    def _first_span(self, sequence: Sequence) -> DraftKvSpan:
        """Before any step has run it in its present pages."""

    def _span(self, sequence: Sequence) -> DraftKvSpan:
        sequence.draft_kv = sequence.draft_kv or self._first_span(sequence)
        return sequence.draft_kv

    def _mark(self, sequence: Sequence, stop: int) -> None:
        span, size = self._span(sequence), self._size
        if stop > span.complete:
            for index in range(span.complete // size, -(-stop // size)):
                page = sequence.pages[index]
                self.filled[page] = max(self.filled[page], min(size, stop - index * size))
            span.complete = stop

    @staticmethod
    def _kept_length(step: Step, index: int, tokens: list[int]) -> int:
        """Where the rows of a sequence end, without those that do not count."""
        sequence, drawn = step.sequences[index], tokens[slice(*step.draw_starts[index : index + 2])]
        if sequence.kind is not Kind.GENERATE or not drawn:
            return step.kv_lengths[index]
        return len(sequence.tokens) - 1 + len(drawn) - drawn.count(NO_TOKEN)


class DraftHeadKv(DraftKv):
    """Of EAGLE and MTP. It is made from the model's hidden states, so every step stores it for its
    own rows, and a gap cannot be filled. Drafts attend only to the pages after the last gap."""

    def catch_up(self, step: Step, sequence: Sequence) -> bool:
        return True

    def scheduled(self, step: Step) -> None:
        for sequence in step.sequences:
            self._span(sequence)

    def completed(self, step: Step, tokens: list[int]) -> None:
        for index, sequence in enumerate(step.sequences):
            if sequence.phase is not Phase.ENDED:
                self._mark(sequence, self._kept_length(step, index, tokens))

    def _first_span(self, sequence: Sequence) -> DraftKvSpan:
        length, size = sequence.num_stored, self._size
        start = pages = -(-length // size)
        while start and self.filled[sequence.pages[start - 1]] >= min(
            size, length - (start - 1) * size
        ):
            start -= 1
        if length and start == pages:  # its next row lacks the hidden state before it, too
            start = length // size + 1
        return DraftKvSpan(start * size, complete=max(start * size, length))


class DraftModelKv(DraftKv):
    """Of a standalone draft model. It is made from tokens alone, so it is computed only where it is
    wanted: in a prefill for another worker, and for a sequence that is about to draft. A worker
    that is too busy to draft pays nothing for it.

    A draft begins with the row before the decode row. No pass has run that one if the whole of the
    last draft was accepted, so it is left out of the count until then.
    """

    def __init__(self, config: SchedulerConfig, pages: int) -> None:
        super().__init__(config, pages)
        self._max_rows = 2 * config.chunk_rows  # a step's own prompt rows, and as many missed ones

    def catch_up(self, step: Step, sequence: Sequence) -> bool:
        wanted = sequence.num_scheduled - 1
        missing = wanted - self._skip_filled(sequence, wanted)
        if missing > _CATCH_UP_ROWS_PER_TOKEN * (
            sequence.sampling.max_new_tokens - sequence.generated
        ):
            return False
        self._fill(step, sequence, min(wanted, len(sequence.tokens)))
        return self._span(sequence).scheduled >= wanted

    def scheduled(self, step: Step) -> None:
        for sequence, length in zip(step.sequences, step.kv_lengths, strict=True):
            if sequence.kind is Kind.PREFILL:
                self._fill(step, sequence, length)
        for draft in step.drafts:
            if draft.is_proposed:
                self._span(step.sequences[draft.place]).scheduled = step.kv_lengths[draft.place] - 1

    def completed(self, step: Step, tokens: list[int]) -> None:
        for fill in step.draft_fills:
            self._mark(fill.sequence, fill.first + len(fill.tokens))
        for draft in step.drafts:
            sequence = step.sequences[draft.place]
            if draft.is_proposed and sequence.phase is not Phase.ENDED:
                self._mark(sequence, self._kept_length(step, draft.place, tokens) - 1)
                span = self._span(sequence)
                span.scheduled -= tokens[draft.draws].count(NO_TOKEN)

    def _first_span(self, sequence: Sequence) -> DraftKvSpan:
        return DraftKvSpan()

    def _skip_filled(self, sequence: Sequence, stop: int) -> int:
        """What came with its pages, or what a sequence that shares them has filled since."""
        span, size = self._span(sequence), self._size
        while span.scheduled <= stop and (index := span.scheduled // size) < len(sequence.pages):
            if (reach := index * size + self.filled[sequence.pages[index]]) <= span.scheduled:
                break
            span.scheduled = reach
        return span.scheduled

    def _fill(self, step: Step, sequence: Sequence, stop: int) -> None:
        span, size, first = self._span(sequence), self._size, self._skip_filled(sequence, stop)
        spare_rows = self._max_rows - sum(len(fill.tokens) for fill in step.draft_fills)
        span.scheduled = stop = max(first, min(stop, first + spare_rows))
        if first < stop:
            table = sequence.pages[: -(-stop // size)]
            step.draft_fills.append(DraftFill(sequence, first, sequence.tokens[first:stop], table))
