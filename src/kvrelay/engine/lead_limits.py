"""What a lead must keep to, so that cross-attention reads only KV that was written for it."""

from kvrelay.errors import InvalidRequest
from kvrelay.media.layout import LEAD_ALIGNMENT, MediaLayout, View
from kvrelay.scheduler.sequence import Sequence


def check_lead(sequence: Sequence, page_size: int) -> None:
    """`page_size` is 0 for a model with no cross-attention."""
    layout = sequence.media
    if not (layout and layout.lead):
        return
    if not page_size:
        raise InvalidRequest("The media are laid out for cross-attention, which the model lacks.")
    if LEAD_ALIGNMENT % page_size:
        raise InvalidRequest(
            f"Pictures for this model need a --page-size that divides {LEAD_ALIGNMENT}."
        )
    starts = [view.token for view in layout.views]
    if not (
        layout.lead % page_size == 0
        and starts[:1] == [layout.lead]
        and starts == sorted(starts)
        and all(view.first % page_size == 0 and _is_stored(layout, view) for view in layout.views)
    ):
        raise InvalidRequest("The media's views do not fit their lead.")
    first_drawn = sequence.next_to_score if sequence.scoring else len(sequence.tokens)
    if (sequence.sampling or sequence.scoring) and first_drawn <= layout.lead:
        raise InvalidRequest("The tokens of a lead have no logits or states to give.")


def _is_stored(layout: MediaLayout, view: View) -> bool:
    stored = sum(run.stop - run.start for run in layout.runs_within(view.first, view.stop))
    return 0 <= view.first < view.stop <= layout.lead and stored == view.stop - view.first
