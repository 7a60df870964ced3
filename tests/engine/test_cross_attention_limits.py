from dataclasses import replace

import pytest

from kvrelay.core.media_layout import MediaLayout, Run, View
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.engine.limits import check_cross_prefix
from kvrelay.errors import InvalidRequest
from kvrelay.scheduler.sequence import Kind, Sequence

LAYOUT = MediaLayout((Run(0, 40, b"picture"),), 128, cross_prefix=128, views=(View(128, 0, 40),))


def check(tokens=130, page_size=16, **changes):
    media = replace(LAYOUT, **changes)
    check_cross_prefix(
        Sequence(Kind.GENERATE, [0] * tokens, SamplingParams(1), media=media), page_size
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"views": ()}, "do not fit"),
        ({"views": (View(128, 0, 41),)}, "do not fit"),  # a slot that nothing writes
        ({"views": (View(128, 8, 40),)}, "do not fit"),
        ({"views": (View(128, 16, 16),)}, "do not fit"),
        ({"views": (View(129, 0, 40),)}, "do not fit"),
        ({"tokens": 128}, "no logits"),
        ({"page_size": 0}, "which the model lacks"),
    ],
)
def test_a_cross_attention_prefix_that_would_be_misread_is_refused(changes, cause):
    check()
    with pytest.raises(InvalidRequest, match=cause):
        check(**changes)
