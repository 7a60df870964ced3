"""Accepts or rejects draft tokens on the device, and carries the result into the next step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.draws import NO_TOKEN
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.devices import uploaded_ints
from kvrelay.scheduler.step import Step


@dataclass(frozen=True, slots=True)
class LastDraws:
    """What a step leaves on the device for the next, which was scheduled before it ended.

    The tensors have an entry for each draw. Only that of a sequence's last draw is meaningful.
    """

    newest: Tensor  # its last token that counted
    # Only after a step with drafts:
    before_newest: Tensor | None = None
    rejected: Tensor | None = None  # how many of its draft tokens

    def write_rewinds(self, step: Step, back: Tensor) -> None:
        """Into `back`, by sequence: how far before its scheduled place each one of `step` is."""
        assert self.rejected is not None
        places, draws = uploaded_ints(step.rewinds, back.device).view(-1, 2).unbind(1)
        back[places] = self.rejected[draws]


def with_future_tokens(tokens: Tensor, drawn: Tensor) -> Tensor:
    """`tokens`, with `drawn[i]` in place of each `~i`."""
    return torch.where(tokens < 0, drawn[(~tokens).clamp(min=0)], tokens)


def verify(step: Step, inputs: Tensor, tokens: Tensor) -> tuple[Tensor, LastDraws]:
    """`inputs` has the token of each draw's row, and `tokens` what was drawn from it.

    Returns `tokens`, with `NO_TOKEN` from each draft's first wrong token on.
    """
    indexes = np.tile(np.arange(len(step.draws), dtype=np.int32), (2, 1))
    for draft in step.drafts:
        indexes[1, draft.draws] = draft.draw
    own, first = uploaded_ints(indexes, tokens.device)

    def count_since_first(flags: Tensor) -> Tensor:
        totals = flags.cumsum(0, dtype=torch.int32)
        return totals - totals[first]

    is_rejected = count_since_first((inputs != tokens.roll(1)) | (tokens == NO_TOKEN)) > 0
    rejected = count_since_first(is_rejected)
    last_kept = own - rejected
    last = LastDraws(tokens[last_kept], inputs[last_kept], rejected)
    return tokens.masked_fill(is_rejected, NO_TOKEN), last


def rewind(batch: ForwardBatch, back: Tensor, page_size: int) -> Tensor:
    """Move each sequence's rows `back` by so many positions, in place. Returns that by row."""
    rows = torch.arange(len(batch.tokens), dtype=torch.int32, device=back.device)
    stops = batch.row_starts[1:]
    owners = torch.searchsorted(stops, rows, right=True)
    batch.kv_lengths -= back
    batch.positions -= (rows_back := back[owners])
    moves, indexes = rows_back > 0, (batch.kv_lengths - stops)[owners] + rows
    blocks, offsets = indexes // page_size, indexes % page_size
    # A window has page tables of its own, which several layers may share.
    tables = {id(each.slots): each for each in (batch, *(batch.by_layer or {}).values())}
    for table in tables.values():
        pages = table.pages[(table.page_starts[owners] + blocks) * moves]
        table.slots.copy_(torch.where(moves, pages * page_size + offsets, table.slots))
    return rows_back
