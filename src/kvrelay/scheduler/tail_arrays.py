"""Adds the page tables of windows and recurrent states to a step."""

from array import array
from itertools import pairwise

from kvrelay.core.step_arrays import NO_SLOT, NO_STATE, StateArrays, WindowArrays
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.scheduler.step import Step
from kvrelay.scheduler.tail_manager import TailManager


def add_window_arrays(step: Step, group: int) -> None:
    size, arrays = step.page_size, WindowArrays(array("i"), array("i"), array("i"))
    spans = zip(step.sequences, step.kv_lengths, pairwise(step.row_starts), strict=True)
    for sequence, stop, (row, end) in spans:
        assert sequence.tail
        table = sequence.tail.windows[group]
        start = len(arrays.pages) // table.window.width - table.first
        arrays.block_starts.append(start)
        arrays.pages.extend(table.pages)
        first = stop - (end - row)
        if first < sequence.num_computed:  # these rows run again, for the recurrent state
            arrays.slots.extend([NO_SLOT] * (sequence.num_computed - first))
            first = sequence.num_computed
        arrays.slots.extend(range(start * size + first, start * size + stop))
    step.tail_arrays += arrays


def add_state_arrays(step: Step, tails: TailManager) -> None:
    arrays = StateArrays(array("i"), array("i"))

    def listed(pages: "array[int]") -> int:
        arrays.pages.extend(pages)
        return len(arrays.pages) - len(pages) if pages else NO_STATE

    spans = zip(step.sequences, step.kv_lengths, pairwise(step.row_starts), strict=True)
    for sequence, stop, (row, end) in spans:
        tail, first = sequence.tail, stop - (end - row)
        assert tail and tail.state_length == first
        tail.state_length = _certain_length(sequence, stop)
        source = live = listed(tail.state)
        if tail.origin and tail.origin.length == first:
            source = listed(tail.origin.pages)
        snapshot = tails.next_snapshot(sequence, first, tail.state_length)
        copy = (listed(snapshot.pages), snapshot.length - first) if snapshot else (NO_STATE, 0)
        arrays.moves.extend((source, live, tail.state_length - first, *copy))  # a `StateMove`
    step.tail_arrays += arrays


def _certain_length(sequence: Sequence, stop: int) -> int:
    """A state cannot go back, so it takes no row that may be rejected or may have to run again.
    The next step begins with those of them that counted."""
    if sequence.kind is Kind.GENERATE and sequence.sampling.processor:  # see `NO_TOKEN`
        return min(stop, sequence.prefix_length)
    return stop - sequence.unverified
