"""The search for `stop_regex`, checked by `re`."""

import random
import re

import pytest

from kvrelay.errors import InvalidRequest
from kvrelay_router.tokenizer.stop_regex import StopPatterns, StopSearch

ATOMS = [*"aabbAé1 .", r"\n", r"\d", r"\W", r"\s", "[a-b]", "[1-aA-Ba]", "[^a]", r"[^\dÉ]", "()"]
ANCHORS = ["^", "$", r"\b", r"\B", r"\A", r"\Z"]
REPEATS = ["*", "+", "?", "*?", "{2}", "{0}", "{,2}", "{1,3}", "{2,}"]


def random_pattern(draw, depth=2):
    def item():
        if draw.random() < 0.15:
            return draw.choice(ANCHORS)
        atom = draw.choice(ATOMS)
        if depth and draw.random() < 0.3:
            branches = (random_pattern(draw, depth - 1) for _ in range(draw.randint(1, 2)))
            atom = f"(?{draw.choice(['', '', 'i', 's', 'm', 'a', '-i'])}:{'|'.join(branches)})"
        return atom + (draw.choice(REPEATS) if draw.random() < 0.3 else "")

    return "".join(item() for _ in range(draw.randint(1, 4)))


def test_the_first_match_comes_with_the_piece_after_which_re_finds_it():
    draw, late_matches = random.Random(0), 0
    for _ in range(1500):
        flags = draw.choice(["", "", "(?i)", "(?m)", "(?s)"])
        patterns = [flags + random_pattern(draw) for _ in range(draw.randint(1, 2))]
        search, text = StopSearch(StopPatterns(patterns)), ""
        for _ in range(8):
            text += (piece := "".join(draw.choices("aabbABéÉ1 \n", k=draw.randint(1, 3))))
            # At each position, since `search` has a shortcut that overlooks a group's own flags.
            found = (
                each
                for each in patterns
                if any(re.compile(each).match(text, at) for at in range(len(text) + 1))
            )
            expected = next(found, None)
            assert search.feed(piece) == expected, (patterns, text)
            if expected:
                late_matches += text != piece
                break
    assert late_matches > 200


def test_a_match_may_be_of_any_length_and_is_reported_once():
    search = StopSearch(StopPatterns([r"(?s)<a>.*</a>"]))
    pieces = ["<a", ">", *["some text\n"] * 1000, "</", "a>", "", "x", "y"]
    assert [at for at, piece in enumerate(pieces) if search.feed(piece)] == [1003]


def test_a_pattern_that_would_make_re_backtrack_for_ever_is_searched():
    search = StopSearch(StopPatterns([r"(a+)+b", r"(a|a?){100}c"]))
    assert not any(search.feed("a" * 10) for _ in range(100))
    assert search.feed("b") == r"(a+)+b"


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("(", "is not valid"),
        ("a{99999999999}", "is not valid"),
        ("(?=a)", "look-around"),
        (r"(a)\1", "back-references"),
        ("a*+", "possessive"),
        ("(a{40}){40}", "at most 1024"),
        (r"(\b){129}", "at most 128"),
        ("((){999999}){999999}", "at most 4096"),
        ("(a{0}){999999999}", "at most 4096"),
    ],
)
def test_a_pattern_that_cannot_be_searched_in_bounded_time_is_refused(pattern, reason):
    with pytest.raises(InvalidRequest, match=reason) as refusal:
        StopPatterns([pattern])
    assert refusal.value.param == "stop_regex"
