"""Placeholders of two kinds, side by side, with tokens that take no row."""

import pytest

from kvrelay.core.media_layout import Run
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.media import MediaFile
from kvrelay_router.multimodal.messages import prompt_message, read_prompt
from kvrelay_router.multimodal.splicing import Prepared, check_counts, splice
from tests.support.preparing import as_sent

IMAGE, VIDEO, BREAK = 8, 9, 7
MARKERS = {"image": IMAGE, "video": VIDEO}


def item(name, tokens, kind="image"):
    return name, Prepared(kind, b"", name.encode(), tokens, MARKERS[kind], {"name": name})


def test_each_kind_keeps_its_own_order():
    items = [item("a", [8, 8, 7, 8]), item("b", [8]), item("v", [9, 9], "video")]
    prompt = splice([1, VIDEO, IMAGE, IMAGE, 2], MARKERS, items)
    assert prompt.tokens == [1, 9, 9, 8, 8, 7, 8, 8, 2]
    runs = Run(1, 3, b"v"), Run(3, 5, b"a"), Run(6, 7, b"a", 2), Run(7, 8, b"b")
    assert prompt.layout.runs == runs
    assert [(one.start, one.stop) for one in prompt.items] == [(1, 3), (3, 7), (7, 8)]
    assert splice(prompt.tokens, MARKERS, items) == prompt
    assert read_prompt(as_sent(prompt_message(prompt))) == prompt


def test_neighbouring_placeholders_are_not_taken_for_an_expansion():
    prompt = splice([IMAGE, IMAGE], MARKERS, [item("a", [8, 8]), item("b", [8, 8])])
    assert prompt.layout.runs == (Run(0, 2, b"a"), Run(2, 4, b"b"))


@pytest.mark.parametrize("tokens", [[IMAGE, BREAK], [IMAGE, BREAK, IMAGE, BREAK]])
def test_an_image_one_token_wide_is_expanded_once(tokens):
    check_counts(tokens, MARKERS, [MediaFile("image", b"", "a")])
    assert splice(tokens, MARKERS, [item("a", tokens)]).tokens == tokens
    assert splice([IMAGE], MARKERS, [item("a", tokens)]).tokens == tokens


def test_an_item_without_tokens_needs_no_placeholder():
    prompt = splice([1, 2], MARKERS, [item("grid", [])])
    assert (prompt.tokens, prompt.layout.runs) == ([1, 2], ())
    assert [one.facts for one in prompt.items] == [{"name": "grid"}]
    with pytest.raises(InvalidRequest, match=r"1 image placeholder\(s\) for 0"):
        splice([IMAGE], MARKERS, [item("grid", [])])
