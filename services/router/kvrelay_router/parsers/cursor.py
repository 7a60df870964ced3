"""Lets a parser be written as if it had the whole text, which in fact arrives in pieces.

A parser is a generator that yields when it needs more. It goes back only over a call's short head,
and never learns where a piece ended, so its time is linear and its result the same for any split.
"""

from collections.abc import Container, Generator, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

WHITESPACE = frozenset(" \t\r\n")


class Cursor:
    """What is read stays pending until the parser knows what it was, and takes it."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_ended = False
        self._pending: list[str] = []

    def append(self, piece: str) -> None:
        self._text = self._text[self._position :] + piece
        self._position = 0

    def end(self) -> None:
        self._has_ended = True

    def take(self) -> str:
        """All that was read since the last `take`."""
        text = "".join(self._pending)
        self._pending.clear()
        return text

    def mark(self) -> int:
        """A place to `rewind` to, until the next `take`."""
        return len(self._pending)

    def rewind(self, mark: int) -> None:
        text = "".join(self._pending[mark:])
        del self._pending[mark:]
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def read(self, count: int = 1) -> str:
        """Up to `count` characters, of those that have arrived."""
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self._pending.append(text)
        return text

    def read_arrived(self) -> str:
        return self.read(len(self._text))

    def read_while(self, characters: Container[str], limit: int | None = None) -> Reading[str]:
        run: list[str] = []
        while len(run) != limit and (yield from self.peek()) in characters:
            run.append(self.read())
        return "".join(run)

    def sees(self, literal: str) -> Reading[bool]:
        while True:
            ahead = self._text[self._position : self._position + len(literal)]
            if ahead == literal or self._has_ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def accept(self, literal: str) -> Reading[bool]:
        """Reads `literal` if it comes next."""
        found = yield from self.sees(literal)
        if found:
            self.read(len(literal))
        return found

    def accept_words(self, words: Iterable[str]) -> Reading[bool]:
        """Reads all of `words`, with any whitespace before each, or else nothing."""
        start = self.mark()
        for word in words:
            yield from self.read_while(WHITESPACE)
            if not (yield from self.accept(word)):
                self.rewind(start)
                return False
        return True

    def sees_words(self, words: Iterable[str]) -> Reading[bool]:
        start = self.mark()
        found = yield from self.accept_words(words)
        self.rewind(start)
        return found
