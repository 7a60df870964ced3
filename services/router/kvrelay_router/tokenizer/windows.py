"""Tokenizes a long text a window at a time, with the result of tokenizing it whole.

Whole, it takes over 100 bytes for each of its own, and frees them with the GIL held. In BPE, a
token depends only on the text near it, so overlapping windows can be joined where they agree.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Encoding

WINDOW_BYTES = 2**17
# Far longer than any token. So much at each edge of a window is not trusted.
MARGIN_CHARACTERS = 1024

# A tokenizer may put a space before each window, which shifts the tokens of one long word.
_STARTS_TO_TRY = 64
_SPACE = re.compile(r"[^\S\x1c-\x1f]{1,65536}")  # as Unicode has it, in slices
_DIGIT_TRIPLES = re.compile(r"(?:\d\d\d){1,16384}+")
_LONGEST_ADDED_TOKEN = 256

Encode = Callable[[str], "Encoding"]


class _Window(NamedTuple):
    start: int
    stop: int
    encoding: "Encoding"

    def span(self, index: int) -> tuple[int, int]:
        characters = self.encoding.token_to_chars(index)
        assert characters  # None is for a token added around the text
        return self.start + characters[0], self.start + characters[1]

    def first_from(self, character: int) -> int:
        """The index of the first token that starts there or later."""
        return bisect_left(range(len(self.encoding)), character, key=lambda at: self.span(at)[0])

    def spans_between(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [self.span(at) for at in range(self.first_from(start), self.first_from(stop))]


def encode_in_windows(encode: Encode, text: str) -> Iterator[tuple[list[int], bool]]:
    """Each step tokenizes one window, and gives its ids, if any, and whether it is the last."""
    usual = WINDOW_BYTES if text.isascii() else WINDOW_BYTES // 4
    start, size, given = 0, usual, 0  # the tokens that start before `given` have been given
    while True:
        stop = min(start + size, len(text))
        ending = _end_of_run(text, stop)
        window = _Window(start, stop, encode(text[start:stop] + ending))
        first = window.first_from(given)
        if stop == len(text):
            yield window.encoding.ids[first:], True
            return
        seam = stop - 3 * MARGIN_CHARACTERS
        if (following := _start_that_agrees(encode, text, ending, window, seam)) is None:
            ids, size = [], 2 * (stop - start)
        else:
            ids = window.encoding.ids[first : window.first_from(seam)]
            start, size, given = following, usual, seam
        del window  # it would be kept between steps
        yield ids, False


def _start_that_agrees(
    encode: Encode, text: str, ending: str, window: _Window, seam: int
) -> int | None:
    """A start for the next window, from which it has this window's tokens after `seam`."""
    trusted = window.stop - MARGIN_CHARACTERS
    index = window.first_from(seam - MARGIN_CHARACTERS)
    if not (expected := window.spans_between(seam, trusted)):
        return None
    boundary = min(window.span(index)[0], seam)
    for start in range(boundary, max(boundary - _STARTS_TO_TRY, window.start), -1):
        probe = _Window(start, window.stop, encode(text[start : window.stop] + ending))
        if probe.spans_between(seam, trusted) == expected:
            return start
    return None


def _end_of_run(text: str, start: int) -> str:
    """Stands for the white space or the digits from `start` on, however many they are.

    How white space is split depends on its last line break, and on the token that follows it.
    Some tokenizers group digits in threes from the right.
    """
    run, stop = _DIGIT_TRIPLES if text[start : start + 1].isdecimal() else _SPACE, start
    while found := run.match(text, stop):
        stop = found.end()
    has_break = text.find("\n", start, stop) >= 0 or text.find("\r", start, stop) >= 0
    return "\n" * has_break + text[stop : stop + _LONGEST_ADDED_TOKEN]
