"""Reads tool calls.

A call begins once it names an offered tool and opens its arguments, which then pass on as the
model wrote them. Whatever goes wrong before that is left unclaimed, and so becomes content.
"""

import json
import string
from collections.abc import Callable, Container

from kvrelay.text.reply.cursor import WHITESPACE, Cursor, Reading
from kvrelay.text.reply.formats import ARGUMENTS_MARKER, ID_MARKER, CallFormat
from kvrelay.text.reply.parts import PartsCollector
from kvrelay.text.tools import NAME_PATTERN

_NAME_CHARACTERS = frozenset(filter(NAME_PATTERN.fullmatch, string.printable))
# Models of every family mix these up.
_ARGUMENTS_KEYS = ("arguments", "parameters")
_FRAMING_KEYS = ("id", "type")


class CallReader:
    def __init__(
        self,
        cursor: Cursor,
        found: PartsCollector,
        call_format: CallFormat,
        names: Container[str],
        allows_several: bool,
    ) -> None:
        self._cursor = cursor
        self._found = found
        self._format = call_format
        self._names = names
        self._allows_several = allows_several
        self.has_broken_call = False

    @property
    def has_all_calls(self) -> bool:
        return not self._allows_several and self._found.call_count > 0

    def read_group(self) -> Reading[bool]:
        """The calls after an opener. If true, nothing but whitespace is left unclaimed."""
        cursor = self._cursor
        yield from cursor.read_while(WHITESPACE)
        has_markers = ARGUMENTS_MARKER in self._format.markers
        if has_markers and (yield from cursor.peek()) in _NAME_CHARACTERS:
            return (yield from self._read_marked_call())
        is_list = yield from cursor.accept("[")
        while True:
            if not (yield from self._read_call_object()):
                return False
            if self.has_all_calls:
                return True
            if not (yield from self._accept_after_space("," if is_list else ";")):
                break
        for ending in filter(None, ["]" if is_list else "", self._format.closer]):
            if (yield from self._accept_after_space(ending)):
                cursor.claim()
        return True

    def _read_marked_call(self) -> Reading[bool]:
        cursor = self._cursor
        name = yield from cursor.read_while(_NAME_CHARACTERS)
        if (yield from cursor.accept(ID_MARKER)):
            yield from cursor.read_while(_NAME_CHARACTERS)
        if name not in self._names:
            return False
        yield from cursor.accept(ARGUMENTS_MARKER)  # some models go straight to the brace
        yield from cursor.read_while(WHITESPACE)
        if not (yield from cursor.sees("{")):
            return False
        yield from self._stream_call(name)
        return True

    def _read_call_object(self) -> Reading[bool]:
        cursor = self._cursor
        name: str | None = None
        held_arguments: str | None = None
        if not (yield from self._accept_after_space("{")):
            return False
        while True:
            key = yield from self._read_key()
            if key == "name" and name is None:
                name = yield from self._read_string()
                if name is None or name not in self._names:
                    return False
            elif key in _ARGUMENTS_KEYS and held_arguments is None:
                if name is not None and (yield from cursor.sees("{")):
                    yield from self._stream_call(name)
                    return (yield from self._read_end_of_object())
                held_arguments = yield from self._read_arguments_whole()
                if held_arguments is None:
                    return False
            elif key not in _FRAMING_KEYS or (yield from self._read_string()) is None:
                return False
            if not (yield from self._accept_after_space(",")):
                break
        if name is None or not (yield from cursor.accept("}")):
            return False
        cursor.claim()
        self._found.begin_call(name)
        self._found.add_arguments(held_arguments or "{}")
        return True

    def _read_end_of_object(self) -> Reading[bool]:
        """A missing brace is forgiven: the call has been sent."""
        while (yield from self._accept_after_space(",")):
            key = yield from self._read_key()
            if key not in _FRAMING_KEYS or (yield from self._read_string()) is None:
                return False
        yield from self._cursor.accept("}")
        self._cursor.claim()
        return True

    def _stream_call(self, name: str) -> Reading[None]:
        self._cursor.claim()
        self._found.begin_call(name)
        is_whole = yield from self._read_object(
            lambda _: self._found.add_arguments(self._cursor.claim())
        )
        self.has_broken_call |= not is_whole

    def _read_arguments_whole(self) -> Reading[str | None]:
        """For arguments that come before the name, or as a string of JSON."""
        if not (yield from self._cursor.sees("{")):
            return (yield from self._read_string())
        characters: list[str] = []
        is_whole = yield from self._read_object(characters.append)
        return "".join(characters) if is_whole else None

    def _read_object(self, pass_on: Callable[[str], None]) -> Reading[bool]:
        """Only counts braces: judging the JSON is the caller's job, as it is with OpenAI."""
        cursor = self._cursor
        boundary = self._format.closer or self._format.opener
        depth = 0
        in_string = is_escaped = False
        while (yield from cursor.peek()):
            if not in_string and (yield from cursor.sees(boundary)):
                break
            character = cursor.read()
            pass_on(character)
            if is_escaped:
                is_escaped = False
            elif character == '"':
                in_string = not in_string
            elif in_string:
                is_escaped = character == "\\"
            else:
                depth += (character == "{") - (character == "}")
                if depth == 0:
                    return True
        return False

    def _read_key(self) -> Reading[str | None]:
        yield from self._cursor.read_while(WHITESPACE)
        key = yield from self._read_string()
        if key is None or not (yield from self._accept_after_space(":")):
            return None
        yield from self._cursor.read_while(WHITESPACE)
        return key

    def _read_string(self) -> Reading[str | None]:
        cursor = self._cursor
        if not (yield from cursor.accept('"')):
            return None
        characters = []
        is_escaped = False
        while is_escaped or not (yield from cursor.accept('"')):
            if not (yield from cursor.peek()):
                return None
            characters.append(cursor.read())
            is_escaped = characters[-1] == "\\" and not is_escaped
        try:
            text: str = json.loads(f'"{"".join(characters)}"')
            text.encode()  # an escape can spell a lone surrogate, which no reply could carry
        except ValueError:
            return None
        return text

    def _accept_after_space(self, literal: str) -> Reading[bool]:
        yield from self._cursor.read_while(WHITESPACE)
        return (yield from self._cursor.accept(literal))
