"""The reasoning parser (--reasoning-parser): splits off the text between think tags."""

import enum

from kvrelay.errors import SetupError
from kvrelay_router.core.chat import Chat
from kvrelay_router.parsers.cursor import WHITESPACE, Cursor, Reading

THINK_OPENER = "<think>"
THINK_CLOSER = "</think>"

_NEWLINE = frozenset("\n")


class ReasoningMode(enum.Enum):
    """Whether an answer begins with reasoning."""

    NEVER = enum.auto()  # the model does not reason, or the prompt has closed its reasoning
    OPTIONAL = enum.auto()  # it reasons if it begins with the opener
    ASSUMED = enum.auto()  # it reasons, with or without the opener
    OPENED = enum.auto()  # the prompt ends inside the reasoning


_REASONING_PARSERS = {
    "deepseek-r1": ReasoningMode.ASSUMED,
    "qwen3": ReasoningMode.OPTIONAL,
    "qwen3-thinking": ReasoningMode.ASSUMED,
}


def choose_reasoning_mode(name: str | None) -> ReasoningMode:
    """How answers begin where the prompt does not settle it."""
    if name is None:
        return ReasoningMode.NEVER
    if name not in _REASONING_PARSERS:
        raise SetupError(
            f"--reasoning-parser must be one of {', '.join(_REASONING_PARSERS)}, not {name!r}."
        )
    return _REASONING_PARSERS[name]


def reasoning_mode_after(chat: Chat, prompt_end: bytes, default: ReasoningMode) -> ReasoningMode:
    """Templates open the reasoning to force it, and close it to skip it."""
    if chat.continue_final_message and (begun := chat.messages[-1].content.strip()):
        is_open = begun.startswith(THINK_OPENER) and THINK_CLOSER not in begun
        return ReasoningMode.OPENED if is_open else ReasoningMode.NEVER
    prompt_end = prompt_end.rstrip()
    if prompt_end.endswith(THINK_OPENER.encode()):
        return ReasoningMode.OPENED
    return ReasoningMode.NEVER if prompt_end.endswith(THINK_CLOSER.encode()) else default


class ReasoningParser:
    def __init__(
        self, cursor: Cursor, output: list[str], *, keeps_tags: bool, streams: bool
    ) -> None:
        """It appends the reasoning to `output`: as it arrives if it `streams`, else once whole."""
        self._cursor = cursor
        self._output = output
        self._keeps_tags = keeps_tags
        self._streams = streams

    def read(self, mode: ReasoningMode) -> Reading[None]:
        """Reads up to the content, which may be at once."""
        if not (yield from self._read_start(mode)):
            return
        cursor = self._cursor
        held: list[str] = []
        collected = self._output if self._streams else held
        while True:
            yield from cursor.read_while(_NEWLINE)
            if (yield from cursor.accept(THINK_CLOSER)):
                self._output.extend(held)
                yield from self._read_end_of_tag()
                return
            has_ended = not cursor.read()
            collected.append(cursor.take())
            if has_ended:
                self._output.extend(held)
                return

    def _read_start(self, mode: ReasoningMode) -> Reading[bool]:
        if mode in (ReasoningMode.NEVER, ReasoningMode.OPENED):
            return mode is ReasoningMode.OPENED
        yield from self._cursor.read_while(WHITESPACE)
        if not (yield from self._cursor.accept(THINK_OPENER)):
            return mode is ReasoningMode.ASSUMED
        yield from self._read_end_of_tag()
        return True

    def _read_end_of_tag(self) -> Reading[None]:
        """The newlines beside a tag belong to it: templates put them back."""
        yield from self._cursor.read_while(_NEWLINE)
        tag = self._cursor.take()
        if self._keeps_tags:
            self._output.append(tag)
