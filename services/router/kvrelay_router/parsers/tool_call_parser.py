"""The tool call parser (--tool-call-parser), and the formats that model families write calls in.

A call begins once it names an offered tool and opens its arguments, which then stream as the
model wrote them. Text that goes wrong before that is left pending, and so becomes content.
"""

import json
import re
import secrets
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple

from kvrelay.errors import SetupError
from kvrelay_router.core.chat import TOOL_NAME_PATTERN, ToolUse
from kvrelay_router.parsers.cursor import WHITESPACE, Cursor, Reading

_NAME_CHARACTERS = frozenset(filter(TOOL_NAME_PATTERN.fullmatch, string.printable))
# Models of every family mix these up.
_ARGUMENTS_KEYS = ("arguments", "parameters")
_FRAMING_KEYS = ("id", "type")
ID_MARKER = "[CALL_ID]"
ARGUMENTS_MARKER = "[ARGS]"


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    # tagged:  OPENER {"name": …, "arguments": …} CLOSER, for each call
    # single:  OPENER {"name": …, "parameters": …}
    # listed:  OPENER [{"name": …, "arguments": …}, …]
    # marked:  OPENER name [ARGS] {…}, for each call
    layout: Literal["tagged", "single", "listed", "marked"]
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    may_omit_opener: bool = False  # at the start of a reply
    has_short_ids: bool = False  # its templates take only ids of nine letters and digits

    @property
    def markers(self) -> tuple[str, ...]:
        if self.layout in ("listed", "marked"):
            return (self.opener, ID_MARKER, ARGUMENTS_MARKER)
        return (self.opener, self.closer) if self.closer else (self.opener,)

    def object_head(self, name: str) -> str:
        """A call's JSON object, up to its arguments."""
        return f'{{"name": "{name}", "{self.arguments_key}": '

    def write(self, name: str, arguments: str) -> str:
        call = f"{self.object_head(name)}{arguments}}}"
        return {
            "tagged": f"{self.opener}\n{call}\n{self.closer}",
            "single": call,
            "listed": f"{self.opener}[{call}]",
            "marked": f"{self.opener}{name}{ARGUMENTS_MARKER}{arguments}",
        }[self.layout]


HERMES = ToolCallFormat("tagged", "<tool_call>", "</tool_call>")
LLAMA3 = ToolCallFormat(
    "single", "<|python_tag|>", arguments_key="parameters", may_omit_opener=True
)
MISTRAL = ToolCallFormat("listed", "[TOOL_CALLS]", has_short_ids=True)
MISTRAL_MARKED = replace(MISTRAL, layout="marked")  # since Mistral Small 3.2

# The names are SGLang's.
_CALL_FORMATS = {
    "hermes": HERMES,
    "qwen": HERMES,
    "qwen25": HERMES,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
}
_TEMPLATE_PATTERNS = {
    HERMES: re.compile(r'<tool_call>\s*\{\s*"(name|arguments)"'),
    MISTRAL: re.compile(r"\[TOOL_CALLS\]"),
    LLAMA3: re.compile(r'<\|end_header_id\|>\s*\{"name": "[^"]*", "parameters": '),
}


def choose_tool_call_format(name: str, sample: str) -> ToolCallFormat | None:
    """`sample` is the chat template's rendering of a call. None if `auto` does not know it."""
    if name == "auto":
        chosen = next(
            (each for each, pattern in _TEMPLATE_PATTERNS.items() if pattern.search(sample)), None
        )
    elif name in _CALL_FORMATS:
        chosen = _CALL_FORMATS[name]
    else:
        raise SetupError(
            f"--tool-call-parser must be one of auto, {', '.join(_CALL_FORMATS)}, not {name!r}."
        )
    return MISTRAL_MARKED if chosen is MISTRAL and ARGUMENTS_MARKER in sample else chosen


class ToolCallDelta(NamedTuple):
    """Only the first delta of a call has its id and name."""

    position: int  # among the answer's calls
    arguments: str
    id: str | None = None
    name: str | None = None


def join_tool_calls(deltas: Iterable[ToolCallDelta]) -> tuple[ToolCallDelta, ...]:
    calls = (list(group) for _, group in groupby(deltas, lambda delta: delta.position))
    return tuple(
        call[0]._replace(arguments="".join(delta.arguments for delta in call)) for call in calls
    )


class ToolCallParser:
    def __init__(self, cursor: Cursor, call_format: ToolCallFormat, tool_use: ToolUse) -> None:
        self._cursor = cursor
        self._format = call_format
        self._names = {tool.name for tool in tool_use.callable}
        self._allows_several = tool_use.allows_several
        self._deltas: list[ToolCallDelta] = []
        self.call_count = 0
        self.has_broken_call = False

    @property
    def has_all_calls(self) -> bool:
        return not self._allows_several and self.call_count > 0

    def take_deltas(self) -> tuple[ToolCallDelta, ...]:
        """What it has found since it was last asked."""
        deltas, self._deltas = self._deltas, []
        return join_tool_calls(deltas)

    def read_group(self) -> Reading[bool]:
        """The calls after an opener. If true, nothing but whitespace is left pending."""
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
                cursor.take()
        return True

    def _begin_call(self, name: str) -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        self._deltas.append(ToolCallDelta(self.call_count, "", call_id, name))
        self.call_count += 1

    def _add_arguments(self, text: str) -> None:
        self._deltas.append(ToolCallDelta(self.call_count - 1, text))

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
        cursor.take()
        self._begin_call(name)
        self._add_arguments(held_arguments or "{}")
        return True

    def _read_end_of_object(self) -> Reading[bool]:
        """A missing brace is forgiven: the call has been sent."""
        while (yield from self._accept_after_space(",")):
            key = yield from self._read_key()
            if key not in _FRAMING_KEYS or (yield from self._read_string()) is None:
                return False
        yield from self._cursor.accept("}")
        self._cursor.take()
        return True

    def _stream_call(self, name: str) -> Reading[None]:
        self._cursor.take()
        self._begin_call(name)
        is_whole = yield from self._read_object(lambda _: self._add_arguments(self._cursor.take()))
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
