"""Searches a growing text for `stop_regex`, in a bounded time for each character.

Python's own engine backtracks, and would read the whole answer again for each token. So only its
parser is used, and the patterns run as a Glushkov automaton: each character test or anchor is a
position, and a set of positions is the bits of an int.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import xor
from re import _parser as syntax  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from kvrelay.errors import InvalidRequest
from kvrelay_router.core.field_checks import invalid

MAX_POSITIONS = 1024
MAX_ANCHORS = 128  # which are passed one by one

_MAX_GROUPS = 4 * MAX_POSITIONS  # empty and nested ones take time, and no position
_BYTES_PER_MASK = 300
_SECONDS_PER_CHARACTER, _SECONDS_PER_LINK = 2e-6, 1e-7
_SPECIAL = frozenset(r".^$*+?{}[]\|()")
_CHARACTER_TESTS = (syntax.LITERAL, syntax.NOT_LITERAL, syntax.ANY, syntax.IN)
# How to write what the parser has a code for.
_CLASSES = {code[0][1]: text for text, (op, code) in syntax.CATEGORIES.items() if op is syntax.IN}
_ANCHORS = {code: text for text, (op, code) in syntax.CATEGORIES.items() if op is syntax.AT}
_ANCHORS |= {syntax.AT_BEGINNING: "^", syntax.AT_END: "$"}

_Test = tuple[Any, Any, int]  # of a character: the parser's kind and value, and the flags


def is_plain_text(pattern: str) -> bool:
    return _SPECIAL.isdisjoint(pattern)


class _Part(NamedTuple):
    """A piece of a pattern: the positions that can start it and those that can end it."""

    first: int = 0
    last: int = 0
    may_be_empty: bool = True


class StopPatterns:
    """A request's patterns, which all its answers share. Bit `i` means that pattern `i` matched."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns
        self._next_position = len(patterns)
        self._groups = 0
        self._tests: dict[_Test, int] = {}  # the positions that make each
        self._anchors: dict[re.Pattern[str], int] = {}
        self._neighbours = 0  # positions that lead to the next one, as most do
        self._links: dict[int, int] = {}  # any of these positions leads to all of those
        self._start = 0
        for index, pattern in enumerate(patterns):
            try:
                parsed = syntax.parse(pattern)
            except (re.error, OverflowError, ValueError) as error:
                raise invalid("stop_regex", f"{pattern!r} is not valid: {error}") from None
            whole = self._sequence(parsed, parsed.state.flags)
            self._start |= self._joined(whole, _Part(1 << index, 0, False)).first
        if (anchors := sum(self._anchors.values())).bit_count() > MAX_ANCHORS:
            raise _too_large(f"{MAX_ANCHORS} anchors")
        self._after_anchor = {bit: self._after(bit) for bit in _bits(anchors)}
        self._alphabet = _Alphabet(self._tests)

    @property
    def held_bytes(self) -> int:
        masks = len(self._tests) + len(self._links) + len(self._after_anchor) + len(self._alphabet)
        return masks * _BYTES_PER_MASK

    def seconds_to_search(self, characters: int) -> float:
        """An estimate, for one piece of text. It is read with the character before it."""
        links = len(self._links) + len(self._after_anchor)
        return (characters + 1) * (_SECONDS_PER_CHARACTER + links * _SECONDS_PER_LINK)

    def reached(self, expected: int, text: str, at: int) -> int:
        """Adds the start of a new match, and what lies behind the anchors that hold at `at`."""
        expected |= self._start
        unpassed = sum(bits for anchor, bits in self._anchors.items() if anchor.match(text, at))
        while passed := expected & unpassed:
            unpassed ^= passed
            for bit in _bits(passed):
                expected |= self._after_anchor[bit]
        return expected

    def expected_after(self, reached: int, character: str) -> int:
        return self._after(reached & self._alphabet.passed_by(character))

    def _after(self, positions: int) -> int:
        following = (positions & self._neighbours) << 1
        if positions:
            for last, first in self._links.items():
                if positions & last:
                    following |= first
        return following

    def _sequence(self, items: Sequence[tuple[Any, Any]], flags: int) -> _Part:
        self._groups += 1
        if self._groups > _MAX_GROUPS:
            raise _too_large(f"{_MAX_GROUPS} groups")
        whole = _Part()
        for kind, value in items:
            whole = self._joined(whole, self._item(kind, value, flags))
        return whole

    def _item(self, kind: Any, value: Any, flags: int) -> _Part:
        if kind is syntax.SUBPATTERN:
            _, added, removed, items = value
            removed |= re.ASCII if added & re.UNICODE else 0
            return self._sequence(items, (flags | added) & ~removed)
        if kind is syntax.BRANCH:
            first, last, empty = zip(
                *(self._sequence(each, flags) for each in value[1]), strict=True
            )
            return _Part(sum(first), sum(last), any(empty))
        if kind in (syntax.MAX_REPEAT, syntax.MIN_REPEAT):
            least, most, items = value
            return self._repeated(partial(self._sequence, items, flags), least, most)
        bit = self._new_position()
        if kind is syntax.AT:
            anchor = re.compile(_ANCHORS[value], flags & (re.ASCII | re.MULTILINE))
            self._anchors[anchor] = self._anchors.get(anchor, 0) | bit
        elif kind in _CHARACTER_TESTS:
            test = kind, tuple(value) if kind is syntax.IN else value, flags
            self._tests[test] = self._tests.get(test, 0) | bit
        else:
            raise invalid(
                "stop_regex",
                "cannot have look-around, back-references, atomic groups or possessive repeats",
            )
        return _Part(bit, bit, False)

    def _repeated(self, copy: Callable[[], _Part], least: int, most: int) -> _Part:
        is_endless = most == syntax.MAXREPEAT
        whole, ends = _Part(), 0
        for count in range(1, (max(least, 1) if is_endless else most) + 1):
            whole = self._joined(whole, part := copy())
            if count >= least:
                ends |= whole.last
        if is_endless:
            self._link(part.last, part.first)
        return _Part(whole.first, ends, whole.may_be_empty or least == 0)

    def _joined(self, left: _Part, right: _Part) -> _Part:
        self._link(left.last, right.first)
        return _Part(
            left.first | (right.first if left.may_be_empty else 0),
            right.last | (left.last if right.may_be_empty else 0),
            left.may_be_empty and right.may_be_empty,
        )

    def _link(self, last: int, first: int) -> None:
        if last.bit_count() == 1 and first == last << 1:
            self._neighbours |= last
        elif last and first:
            self._links[last] = self._links.get(last, 0) | first

    def _new_position(self) -> int:
        if self._next_position == len(self.patterns) + MAX_POSITIONS:
            raise _too_large(f"{MAX_POSITIONS} characters, classes and anchors")
        self._next_position += 1
        return 1 << self._next_position - 1


class _Alphabet:
    """The positions that a character passes. `re` would take milliseconds to compile a wide range,
    and a call for each test."""

    def __init__(self, tests: Mapping[_Test, int]) -> None:
        self._negated = self._any_case = self._ascii_case = 0
        self._classes: defaultdict[re.Pattern[str], int] = defaultdict(int)
        changes: defaultdict[int, int] = defaultdict(int, {0: 0})  # by code point
        for (kind, value, flags), positions in tests.items():
            items = value if kind is syntax.IN else [(syntax.LITERAL, value)]
            if kind is syntax.ANY:
                items = [] if flags & re.DOTALL else [(syntax.LITERAL, ord("\n"))]
            if kind in (syntax.ANY, syntax.NOT_LITERAL) or items[0][0] is syntax.NEGATE:
                self._negated |= positions
            if flags & re.IGNORECASE:
                self._ascii_case |= positions
                self._any_case |= 0 if flags & re.ASCII else positions
            for code in (code for op, code in items if op is syntax.CATEGORY):
                self._classes[re.compile(_CLASSES[code], flags & re.ASCII)] |= positions
            ranges = [each for op, each in items if op is syntax.RANGE]
            ranges += [(each, each) for op, each in items if op is syntax.LITERAL]
            covered = 0
            for low, high in sorted(ranges):
                start, covered = max(low, covered), max(high + 1, covered)
                changes[start] ^= positions
                changes[covered] ^= positions
        self._starts = sorted(changes)
        self._listed: list[int] = list(accumulate(map(changes.__getitem__, self._starts), xor))

    def __len__(self) -> int:
        return len(self._starts)

    def passed_by(self, character: str) -> int:
        passed = self._listing(character)
        if caseless := self._ascii_case if character.isascii() else self._any_case:
            for other in (character.lower(), character.upper()):
                passed |= self._listing(other) & caseless if len(other) == 1 else 0
        for members, positions in self._classes.items():
            if members.match(character):
                passed |= positions
        return passed ^ self._negated

    def _listing(self, character: str) -> int:
        return self._listed[bisect_right(self._starts, ord(character)) - 1]


class StopSearch:
    """For one answer, what `re.search` would find in its text after each piece."""

    def __init__(self, patterns: StopPatterns) -> None:
        self._patterns = patterns
        # The last character is read again with the next piece, since `$` holds before a newline
        # only while that ends the text. The one before it is kept for anchors to look back at.
        self._ending = ""
        self._expected = 0  # before the last character
        self._seen = [0, 0]  # the matches that ended before that character, and after it

    def feed(self, piece: str) -> str | None:
        """The first of the patterns that has a new match."""
        if not piece:
            return None
        patterns, text, expected = self._patterns, self._ending + piece, self._expected
        every_match = (1 << len(patterns.patterns)) - 1
        matches = []
        for at in range(max(len(self._ending) - 1, 0), len(text)):
            self._expected = expected
            reached = patterns.reached(expected, text, at)
            matches.append(reached & every_match)
            expected = patterns.expected_after(reached, text[at])
        matches.append(patterns.reached(expected, text, len(text)) & every_match)
        new = matches[0] & ~self._seen[0] | matches[1] & ~self._seen[1]
        for each in matches[2:]:
            new |= each
        self._ending, self._seen = text[-2:], matches[-2:]
        return patterns.patterns[next(_bits(new)).bit_length() - 1] if new else None


def _too_large(limit: str) -> InvalidRequest:
    return invalid("stop_regex", f"may hold at most {limit}, with counted repeats written out")


def _bits(mask: int) -> Iterator[int]:
    """Lowest first."""
    while mask:
        yield (bit := mask & -mask)
        mask ^= bit
