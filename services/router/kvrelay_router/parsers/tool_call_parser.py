"""The tool call parser (--tool-call-parser), which reads any of the formats in `formats`.

A call begins once it names an offered tool and opens its arguments, which then stream as
JSON. Text that goes wrong before that is left pending, and so becomes content.
"""

import json
import re
import secrets
import string
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from kvrelay.errors import SetupError
from kvrelay_router.core.chat import TOOL_NAME_PATTERN, Tool
from kvrelay_router.parsers import formats
from kvrelay_router.parsers.arguments import ArgumentsReader, read_json_object
from kvrelay_router.parsers.cursor import WHITESPACE, Cursor, Reading
from kvrelay_router.parsers.formats import (
    HERMES,
    ID,
    LLAMA3,
    MISTRAL,
    MISTRAL_MARKED,
    LiteralArguments,
    TaggedArguments,
    ToolCallFormat,
    words,
)

_NAME_CHARACTERS = frozenset(filter(TOOL_NAME_PATTERN.fullmatch, string.printable))
_MAX_NAME_CHARACTERS = 128
# Models of every family mix these up.
_NAME_KEYS = ("name", "tool_name")
_ARGUMENTS_KEYS = ("arguments", "parameters")
_FRAMING_KEYS = ("id", "type", "tool_call_id")

# With SGLang's and vLLM's. Each may be spelled with hyphens or with underscores.
CALL_FORMATS: dict[str, tuple[ToolCallFormat, ...]] = {
    **dict.fromkeys(["hermes", "qwen", "qwen25", "trinity"], (HERMES,)),
    "llama3": (LLAMA3,),
    "mistral": (MISTRAL_MARKED, MISTRAL),
    **dict.fromkeys(["apertus", "apertus2509"], (formats.APERTUS,)),
    **dict.fromkeys(["cohere_command3", "cohere_command4"], (formats.COMMAND_R, formats.COMMAND_A)),
    **dict.fromkeys(["deepseekv3", "deepseek_v3"], (formats.DEEPSEEK_V3,)),
    **dict.fromkeys(["deepseekv31", "deepseek_v31"], (formats.DEEPSEEK_V31,)),
    **dict.fromkeys(["deepseekv32", "deepseek_v32"], (formats.DEEPSEEK_V32,)),
    **dict.fromkeys(["deepseekv4", "deepseek_v4"], (formats.DEEPSEEK_V4,)),
    "functionary": (formats.FUNCTIONARY,),
    "gemma4": (formats.GEMMA4,),
    "gigachat3": (formats.GIGACHAT31, formats.GIGACHAT3),
    **dict.fromkeys(["glm", "glm45", "poolside_v1"], (formats.GLM47, formats.GLM45)),
    "glm47": (formats.GLM47,),
    **dict.fromkeys(["gpt_oss", "openai"], (formats.HARMONY,)),
    "granite": (formats.GRANITE,),
    "granite4": (HERMES,),
    **dict.fromkeys(["jamba", "hunyuan_a13b"], (formats.JAMBA,)),
    "kimi_k2": (formats.KIMI_K2,),
    "lfm2": (formats.LFM2,),
    **dict.fromkeys(["llama3_json", "llama4_json"], (LLAMA3,)),
    "longcat": (formats.LONGCAT,),
    "minimax_m2": (formats.MINIMAX_M2,),
    "olmo3": (formats.OLMO3,),
    "phi4_mini_json": (formats.PHI4_MINI,),
    **dict.fromkeys(["pythonic", "llama4_pythonic"], (formats.PYTHONIC,)),
    **dict.fromkeys(["qwen3_coder", "qwen3_xml", "mimo", "step3p5"], (formats.QWEN3_CODER,)),
    "seed_oss": (formats.SEED_OSS,),
    **dict.fromkeys(formats.TEMPLATE_PARSERS, ()),
}


def choose_tool_call_format(name: str, sample: str) -> ToolCallFormat | None:
    """`sample` is the chat template's rendering of a call. None if no format here applies."""
    family = formats.FORMATS if name == "auto" else CALL_FORMATS.get(name.replace("-", "_"))
    if family is None:
        raise SetupError(
            f"--tool-call-parser must be one of auto, {', '.join(CALL_FORMATS)}, not {name!r}."
        )
    default = family[-1] if family and name != "auto" else None
    return next((each for each in family if re.search(each.signature, sample)), default)


class ToolCallDelta(NamedTuple):
    """Only the first delta of a call has its id and name."""

    position: int  # among the answer's calls
    arguments: str
    id: str | None = None
    name: str | None = None
    text_offset: int = 0  # how much of the content that it comes with was written before it


def join_tool_calls(deltas: Iterable[ToolCallDelta]) -> tuple[ToolCallDelta, ...]:
    calls = (list(group) for _, group in groupby(deltas, lambda delta: delta.position))
    return tuple(
        call[0]._replace(arguments="".join(delta.arguments for delta in call)) for call in calls
    )


class ToolCallParser:
    def __init__(
        self,
        cursor: Cursor,
        call_format: ToolCallFormat,
        tools: Iterable[Tool],
        allows_several: bool,
        has_grammar: bool,
    ) -> None:
        self._cursor = cursor
        self._format = call_format
        self._spellings = (call_format, *call_format.variants)
        self._first_characters = {each.trigger[0] for each in self._spellings}
        self._tools = {tool.name: tool for tool in tools}
        self._allows_several = allows_several
        self._has_grammar = has_grammar
        self.trigger = call_format.trigger if self._tools else ""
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

    def reading_from(self, cursor: Cursor) -> "ToolCallParser":
        """A parser for the same tools, which does not stop after one call."""
        return ToolCallParser(
            cursor, self._format, self._tools.values(), allows_several=True, has_grammar=False
        )

    def adopt(self, other: "ToolCallParser") -> None:
        """Takes the calls of a parser from `reading_from`, while it has none of its own."""
        self._deltas = list(other.take_deltas()[: None if self._allows_several else 1])
        self.call_count = len(self._deltas)
        self.has_broken_call = other.has_broken_call

    def add_call(self, name: str, arguments: str, is_whole: bool) -> None:
        """One that another parser has read."""
        if not self.has_all_calls:
            self._begin_call(name)
            self._add_arguments(arguments)
            self.has_broken_call |= not is_whole

    def read_group(self, may_omit_opener: bool = False) -> Reading[bool]:
        """The calls that begin here, if any. If true, nothing but whitespace is left pending."""
        cursor = self._cursor
        following = yield from cursor.peek()
        is_bare = may_omit_opener and following == self._format.bare_start
        if not is_bare and following not in self._first_characters:
            return False
        start = cursor.mark()
        for each in self._spellings:
            if is_bare or (yield from cursor.accept_words(words(each.trigger))):
                if not each.is_object:
                    if name := (yield from self._read_head(each, each.after_trigger)):
                        yield from self._read_calls(each, name)
                        return True
                elif (yield from cursor.sees_words("{")) or (yield from cursor.sees_words("[{")):
                    return (yield from self._read_call_objects(each))
            cursor.rewind(start)
        return False

    def _read_head(self, spelling: ToolCallFormat, lead: str) -> Reading[str | None]:
        """The name of the call whose arguments begin after this. If none, it reads nothing."""
        cursor, start = self._cursor, self._cursor.mark()
        if (yield from self._accept_text(lead + spelling.before_name)) and (
            name := (yield from self._read_name())
        ):
            after_name = cursor.mark()
            for text in spelling.after_name:
                if (yield from self._accept_text(text)) and (
                    yield from self._sees_arguments(spelling)
                ):
                    return name
                cursor.rewind(after_name)
        cursor.rewind(start)
        return None

    def _accept_text(self, text: str) -> Reading[bool]:
        for word in words(text):
            if word == ID:
                yield from self._cursor.read_while(_NAME_CHARACTERS, _MAX_NAME_CHARACTERS)
            elif not (yield from self._accept_after_space(word)):
                return False
        return True

    def _read_name(self) -> Reading[str]:
        """The longest that is offered: in some formats, what follows could be part of a name."""
        cursor = self._cursor
        yield from cursor.read_while(WHITESPACE)
        start = cursor.mark()
        name = yield from cursor.read_while(_NAME_CHARACTERS, _MAX_NAME_CHARACTERS)
        while name and name not in self._tools:
            name = name[:-1]
        cursor.rewind(start)
        cursor.read(len(name))
        return name

    def _sees_arguments(self, spelling: ToolCallFormat) -> Reading[bool]:
        cursor, syntax = self._cursor, spelling.arguments
        yield from cursor.read_while(WHITESPACE)
        if isinstance(syntax, TaggedArguments):
            return (yield from cursor.sees_words(words(syntax.key_opener))) or (
                yield from cursor.sees_words(words(spelling.tail or spelling.closer))
            )
        if syntax is None:
            return (yield from cursor.sees("{"))
        if syntax.quote:
            return True
        # Only keyword arguments make a call of Python's: "[f(x) for x in y]" is text.
        start, key = cursor.mark(), ""
        while len(key) < _MAX_NAME_CHARACTERS and (yield from cursor.peek()) not in "=()[]\n":
            key += cursor.read()
        ending = [syntax.assignment] if key else words(spelling.tail or spelling.closer)[:1]
        is_call = yield from cursor.sees_words(ending)
        cursor.rewind(start)
        return is_call

    def _read_calls(self, spelling: ToolCallFormat, name: str | None) -> Reading[None]:
        while name:
            yield from self._stream_call(spelling, name)
            if self.has_all_calls:
                return
            yield from self._drop(spelling.tail)
            if not spelling.shares_opener:
                break
            name = yield from self._read_head(spelling, spelling.separator or "")
        yield from self._drop(spelling.closer)

    def _drop(self, text: str) -> Reading[None]:
        """What is missing of it is forgiven: the call has been sent."""
        for word in words(text):
            if (yield from self._accept_after_space(word)):
                self._cursor.take()

    def _read_call_objects(self, spelling: ToolCallFormat) -> Reading[bool]:
        is_list = yield from self._accept_after_space("[")
        while True:
            if not (yield from self._read_call_object(spelling)):
                return False
            if self.has_all_calls:
                return True
            if not (yield from self._accept_after_space("," if is_list else ";")):
                break
        yield from self._drop(("]" if is_list else "") + spelling.closer.lstrip("\n]"))
        return True

    def _begin_call(self, name: str) -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        self._deltas.append(ToolCallDelta(self.call_count, "", call_id, name))
        self.call_count += 1

    def _add_arguments(self, text: str) -> None:
        self._deltas.append(ToolCallDelta(self.call_count - 1, text))

    def _read_call_object(self, spelling: ToolCallFormat) -> Reading[bool]:
        cursor = self._cursor
        name: str | None = None
        held_arguments: str | None = None
        if not (yield from self._accept_after_space("{")):
            return False
        while True:
            key = yield from self._read_key()
            if key in _NAME_KEYS and name is None:
                name = yield from self._read_string()
                if name is None or name not in self._tools:
                    return False
            elif key in _ARGUMENTS_KEYS and held_arguments is None:
                if name is not None and (yield from cursor.sees("{")):
                    yield from self._stream_call(spelling, name)
                    return (yield from self._read_end_of_object())
                held_arguments = yield from self._read_arguments_whole(spelling)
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

    def _stream_call(self, spelling: ToolCallFormat, name: str) -> Reading[None]:
        cursor, syntax = self._cursor, spelling.arguments
        cursor.take()
        self._begin_call(name)
        reader = ArgumentsReader(cursor, self._tools[name].parameters or {}, self._add_arguments)
        if isinstance(syntax, TaggedArguments):
            # A grammar leaves out no closer, and lets a string hold any other tag.
            sequels = () if self._has_grammar else spelling.sequels
            ending = spelling.tail or spelling.closer
            is_whole = yield from reader.read_tagged(syntax, ending, sequels)
        elif isinstance(syntax, LiteralArguments):
            is_whole = yield from reader.read_literals(syntax, spelling.tail)
        else:
            is_whole = yield from read_json_object(
                cursor, _boundary(spelling), lambda _: self._add_arguments(cursor.take())
            )
        self.has_broken_call |= not is_whole

    def _read_arguments_whole(self, spelling: ToolCallFormat) -> Reading[str | None]:
        """For arguments that come before the name, or as a string of JSON."""
        if not (yield from self._cursor.sees("{")):
            return (yield from self._read_string())
        held: list[str] = []
        is_whole = yield from read_json_object(self._cursor, _boundary(spelling), held.append)
        return "".join(held) if is_whole else None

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


def _boundary(spelling: ToolCallFormat) -> str:
    """What ends arguments whose braces do not balance."""
    after = words(spelling.tail + spelling.closer)
    return next((word for word in after if word not in ("}", "]")), spelling.trigger)


class TrailingCalls:
    """Calls inside the reasoning. They are made only if the reply ends with them, unclosed."""

    def __init__(self, calls: ToolCallParser) -> None:
        self._calls = calls
        self._cursor = Cursor()
        self._trial = calls.reading_from(self._cursor)
        self._reading = self._read()
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def feed(self, piece: str) -> bool:
        """False once the text is more than calls."""
        self._pieces.append(piece)
        self._cursor.append(piece)
        return next(self._reading, False) is None

    def commit(self) -> bool:
        """At the end of the reply. False if there was no call."""
        self._cursor.end()
        next(self._reading, None)
        self._calls.adopt(self._trial)
        return self._calls.call_count > 0

    def _read(self) -> Reading[None]:
        while True:
            yield from self._cursor.read_while(WHITESPACE)
            if not (yield from self._trial.read_group()):
                return
