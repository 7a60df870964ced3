"""Reads a call's arguments in the model's own syntax, and passes them on as JSON.

Strings stream. Any other value is held until it ends, since its text decides its type.
"""

import ast
import json
import string
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kvrelay_router.parsers.cursor import WHITESPACE, Cursor, Reading
from kvrelay_router.parsers.formats import END, LiteralArguments, TaggedArguments, words
from kvrelay_router.parsers.schema import Schema, argument_types, declared_keys, type_name

_MAX_KEY_CHARACTERS = 256
_MAX_PYTHON_CHARACTERS = 2**14  # `literal_eval` is far slower than `json.loads`
_STRING = frozenset(["string"])
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_EXACT_CONSTANTS = frozenset(["true", "false", "null", "True", "False", "None"])
_PUNCTUATION = {"[": "[", "(": "[", "{": "{", "]": "]", ")": "]", "}": "}", ",": ",", ":": ":"}


def read_json_object(cursor: Cursor, boundary: str, emit: Callable[[str], None]) -> Reading[bool]:
    """Only counts braces: judging the JSON is the caller's job, as it is with OpenAI."""
    depth = 0
    in_string = is_escaped = False
    while (yield from cursor.peek()):
        if not in_string and (yield from cursor.sees(boundary)):
            break
        character = cursor.read()
        emit(character)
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


def _read_key(cursor: Cursor, closer: str) -> Reading[str | None]:
    key = ""
    while not (yield from cursor.sees(closer)):
        if len(key) == _MAX_KEY_CHARACTERS or not (yield from cursor.peek()):
            return None
        key += cursor.read()
    return key


class _MissingCloser:
    """Finds where a model has left out a value's closer.

    vLLM and SGLang end a value at any tag that could follow it, which cuts a value that quotes one.
    Here the tag must start a line, and either open an argument that the call still lacks, or end
    the call. That is `ending` and then one of `sequels`.
    """

    def __init__(
        self,
        cursor: Cursor,
        schema: Schema,
        tags: TaggedArguments,
        ending: str,
        sequels: Sequence[str],
    ) -> None:
        self._cursor = cursor
        self._tags = tags
        self._ending = ending
        self._sequels = sequels
        self.unwritten = declared_keys(schema)

    def is_here(self, is_value_empty: bool = False) -> Reading[bool]:
        """It reads nothing."""
        cursor, start = self._cursor, self._cursor.mark()
        starts_line = (yield from cursor.accept(self._tags.spacing)) or is_value_empty
        found = starts_line and (yield from cursor.sees("<")) and (yield from self._sees_tag())
        cursor.rewind(start)
        return found

    def _sees_tag(self) -> Reading[bool]:
        cursor, tags = self._cursor, self._tags
        if (yield from cursor.accept_words(words(tags.key_opener))):
            return (yield from _read_key(cursor, words(tags.key_closer)[0])) in self.unwritten
        if (yield from cursor.accept_words(words(self._ending))):
            after_ending = cursor.mark()
            for sequel in self._sequels:
                if (yield from cursor.accept_words(words(sequel.removesuffix(END)))):
                    yield from cursor.read_while(WHITESPACE)
                    if not (sequel.endswith(END) and (yield from cursor.peek())):
                        return True
                cursor.rewind(after_ending)
        return False


class ArgumentsReader:
    """Each `read_*` says whether the arguments were whole. If not, the JSON is left open."""

    def __init__(self, cursor: Cursor, schema: Schema, emit: Callable[[str], None]) -> None:
        self._cursor = cursor
        self._schema = schema
        self._emit = emit
        self._comma = ""

    def read_tagged(
        self, tags: TaggedArguments, ending: str, sequels: Sequence[str]
    ) -> Reading[bool]:
        """`sequels` are for `_MissingCloser`. With none, a value ends only at its closer."""
        cursor = self._cursor
        missing = _MissingCloser(cursor, self._schema, tags, ending, sequels) if sequels else None
        self._emit("{")
        while (yield from cursor.accept_words(words(tags.key_opener))):
            key = yield from _read_key(cursor, words(tags.key_closer)[0])
            if key is None:
                return False
            types = argument_types(self._schema, key)
            if (yield from cursor.accept_words(words(tags.key_closer))):
                if tags.json_key_closer and (not types or "string" in types):
                    types = _STRING
            elif not tags.json_key_closer or not (
                yield from cursor.accept_words(words(tags.json_key_closer))
            ):
                return False
            if tags.key_closer.endswith("\n"):
                yield from cursor.accept("\n")
            self._begin_value(key)
            if missing:
                missing.unwritten.discard(key)
            if not (yield from self._read_bare_value(tags.value_closer, types, missing)):
                return False
        return (yield from self._close(ending))

    def read_literals(self, syntax: LiteralArguments, ending: str) -> Reading[bool]:
        cursor = self._cursor
        self._emit("{")
        while not (yield from self._close(ending)):
            key = yield from _read_key(cursor, syntax.assignment)
            if key is None:
                return False
            yield from cursor.accept(syntax.assignment)
            yield from cursor.read_while(WHITESPACE)
            key = key.strip().removeprefix(syntax.quote).removesuffix(syntax.quote).strip("\"'")
            self._begin_value(key)
            if not (yield from self._read_literal(syntax, argument_types(self._schema, key))):
                return False
            yield from cursor.accept_words([","])
            cursor.take()
        return True

    def _close(self, ending: str) -> Reading[bool]:
        yield from self._cursor.read_while(WHITESPACE)
        is_closed = yield from self._cursor.sees_words(words(ending))
        if is_closed:
            self._emit("}")
        return is_closed

    def _begin_value(self, key: str) -> None:
        self._cursor.take()
        self._emit(f"{self._comma}{_json(key)}: ")
        self._comma = ", "

    def _read_bare_value(
        self, closer: str, types: frozenset[str], missing: _MissingCloser | None
    ) -> Reading[bool]:
        if types == _STRING:
            return (yield from self._read_raw_string(closer, self._emit, missing))
        held: list[str] = []
        is_whole = yield from self._read_through(closer, held.append, missing)
        self._emit(typed_json("".join(held), types) if is_whole else "".join(held))
        return is_whole

    def _read_raw_string(
        self, closer: str, emit: Callable[[str], None], missing: _MissingCloser | None = None
    ) -> Reading[bool]:
        emit('"')
        is_whole = yield from self._read_through(
            closer, lambda text: emit(_json(text)[1:-1]), missing
        )
        emit('"' if is_whole else "")
        return is_whole

    def _read_through(
        self, closer: str, emit: Callable[[str], None], missing: _MissingCloser | None
    ) -> Reading[bool]:
        """A newline that pads the closer may be missing."""
        cursor, unpadded = self._cursor, closer.lstrip()
        if missing and (yield from missing.is_here(is_value_empty=True)):
            return True
        while following := (yield from cursor.peek()):
            if following in closer[0] + "<\n" and (
                (yield from cursor.accept(closer))
                or (yield from cursor.accept(unpadded))
                or (missing and (yield from missing.is_here()))
            ):
                cursor.take()
                return True
            emit(cursor.read())
            cursor.take()
        return False

    def _read_literal(self, syntax: LiteralArguments, types: frozenset[str]) -> Reading[bool]:
        quote = yield from self._accept_quote(syntax)
        if quote and (not types or "string" in types):
            return (yield from self._read_string(syntax, quote, self._emit))
        held: list[str] = []
        if quote:
            is_whole = yield from self._read_string(syntax, quote, held.append)
        else:
            is_whole = yield from self._read_unquoted(syntax, held)
        self._cursor.take()
        text = "".join(held)
        if is_whole:
            text = typed_json(
                json.loads(text) if quote else text, types, fallback=text * bool(quote)
            )
        self._emit(text)
        return is_whole

    def _read_unquoted(self, syntax: LiteralArguments, held: list[str]) -> Reading[bool]:
        """Rewrites a number, a constant or a container as JSON, up to the comma after it."""
        cursor, depth = self._cursor, 0
        word: list[str] = []
        while following := (yield from cursor.peek()):
            if not word and (quote := (yield from self._accept_quote(syntax))):
                yield from self._read_string(syntax, quote, held.append)
            elif (mark := _PUNCTUATION.get(following)) and (depth or mark != ":"):
                text = "".join(word).strip()
                word.clear()
                if not depth and mark in ",]}":
                    held.append(text)
                    return True
                if text:
                    held.append(_json(text) if mark == ":" else typed_json(text, frozenset()))
                elif mark in "]}" and held[-1] == ",":
                    held.pop()
                depth += (mark in "[{") - (mark in "]}")
                held.append(mark)
                cursor.read()
            elif cursor.read() not in WHITESPACE or word:
                word.append(following)
        held += word
        return False

    def _accept_quote(self, syntax: LiteralArguments) -> Reading[str]:
        for quote in filter(None, (syntax.quote, '"""', "'''", '"', "'")):
            if (yield from self._cursor.accept(quote)):
                return quote
        return ""

    def _read_string(
        self, syntax: LiteralArguments, quote: str, emit: Callable[[str], None]
    ) -> Reading[bool]:
        if quote == syntax.quote:
            return (yield from self._read_raw_string(quote, emit))
        cursor = self._cursor
        emit('"')
        while (yield from cursor.peek()):
            if (yield from self._accept_closing(quote)):
                emit('"')
                return True
            character = cursor.read()
            emit((yield from self._read_escape()) if character == "\\" else _json(character)[1:-1])
            cursor.take()
        return False

    def _accept_closing(self, quote: str) -> Reading[bool]:
        """Some templates escape no quotes, so one ends a string only where a value can end."""
        cursor, start = self._cursor, self._cursor.mark()
        if not (yield from cursor.accept(quote)):
            return False
        yield from cursor.read_while(WHITESPACE)
        if (yield from cursor.peek()) in ",:)]}":
            cursor.take()
            return True
        cursor.rewind(start)
        return False

    def _read_escape(self) -> Reading[str]:
        """Python's, after its backslash, as JSON's."""
        cursor = self._cursor
        letter = yield from cursor.peek()
        if not letter or letter not in "'\"\\/bfnrtuxU":
            return "\\\\"
        cursor.read()
        if letter == "U":
            digits = yield from cursor.read_while(frozenset(string.hexdigits), 8)
            if len(digits) == 8 and (code := int(digits, 16)) <= sys.maxunicode:
                return json.dumps(chr(code))[1:-1]
            return f"\\\\U{digits}"
        if length := {"u": 4, "x": 2}.get(letter):
            digits = yield from cursor.read_while(frozenset(string.hexdigits), length)
            return f"\\u{digits:0>4}" if len(digits) == length else f"\\\\{letter}{digits}"
        return letter if letter == "'" else f"\\{letter}"


def typed_json(text: str, types: frozenset[str], fallback: str = "") -> str:
    """As JSON: the value that `text` spells, unless the schema wants a string in its place."""
    word = text.strip()
    may_be_text = not types or "string" in types
    if may_be_text and word.lower() in _CONSTANTS and word not in _EXACT_CONSTANTS:
        return fallback or _json(text)  # such as "none", which many an enum has
    try:
        value = _literal(word)
        written = _json(value)
        written.encode()  # an escape can spell a lone surrogate, which no reply could carry
        kind = type_name(json.loads(written))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return fallback or _json(text)
    fits = kind in types or (kind == "integer" and "number" in types)
    if "string" in types and (kind == "string" or not fits):
        return fallback or _json(text)
    return written


def _literal(text: str) -> Any:
    """Templates that write values with Jinja's `string` teach their models Python's spelling."""
    try:
        return json.loads(_CONSTANTS.get(text.lower(), text))
    except ValueError:
        if len(text) > _MAX_PYTHON_CHARACTERS or not text.startswith(("[", "{")):
            raise
        return ast.literal_eval(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
