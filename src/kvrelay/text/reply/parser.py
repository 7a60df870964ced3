"""Splits a reply into reasoning, content and tool calls while it arrives."""

from kvrelay.text.reply.calls import CallReader
from kvrelay.text.reply.cursor import WHITESPACE, Cursor, Reading
from kvrelay.text.reply.formats import THINK_CLOSER, THINK_OPENER, Thinking
from kvrelay.text.reply.parts import PartsCollector, ReplyParts
from kvrelay.text.reply.shape import ReplyShape

_NEWLINE = frozenset("\n")


class ReplyParser:
    """Drops only markers, the JSON around a call's arguments, and the whitespace beside them."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._cursor = Cursor()
        self._found = PartsCollector()
        self._names = {tool.name for tool in shape.tool_use.callable}
        self._calls = CallReader(
            self._cursor, self._found, shape.call_format, self._names, shape.tool_use.allows_several
        )
        self._reading = self._read_reply()
        # True early if the reply has made the only call that it may. Later text is not read.
        self.is_complete = False

    @property
    def made_whole_calls(self) -> bool:
        return self._found.call_count > 0 and not self._calls.has_broken_call

    def feed(self, piece: str, *, is_last: bool = False) -> ReplyParts:
        """What is now certain. With the last piece, that is everything."""
        if not self.is_complete:
            self._cursor.append(piece)
            if is_last:
                self._cursor.end()
            try:
                next(self._reading)
            except StopIteration:
                self.is_complete = True
        return self._found.drain()

    def _read_reply(self) -> Reading[None]:
        if (yield from self._read_start_of_reasoning()):
            yield from self._read_reasoning()
        if self._names:
            yield from self._read_content_and_calls()
        else:
            yield from self._read_rest_as_content()

    def _read_start_of_reasoning(self) -> Reading[bool]:
        thinking, cursor = self._shape.thinking, self._cursor
        if thinking in (Thinking.NEVER, Thinking.OPENED):
            return thinking is Thinking.OPENED
        yield from cursor.read_while(WHITESPACE)
        if not (yield from cursor.accept(THINK_OPENER)):
            return thinking is Thinking.ASSUMED
        yield from self._read_end_of_marker()
        return True

    def _read_reasoning(self) -> Reading[None]:
        shape, cursor = self._shape, self._cursor
        reasoning = self._found.reasoning if shape.separate_reasoning else self._found.content
        held: list[str] = []
        collected = reasoning if shape.stream_reasoning else held
        while True:
            yield from cursor.read_while(_NEWLINE)
            if (yield from cursor.accept(THINK_CLOSER)):
                reasoning.extend(held)
                yield from self._read_end_of_marker()
                return
            has_ended = not cursor.read()
            collected.append(cursor.claim())
            if has_ended:
                reasoning.extend(held)
                return

    def _read_end_of_marker(self) -> Reading[None]:
        """The newlines beside a marker belong to it: templates put them back."""
        yield from self._cursor.read_while(_NEWLINE)
        marker = self._cursor.claim()
        if not self._shape.separate_reasoning:
            self._found.content.append(marker)

    def _read_content_and_calls(self) -> Reading[None]:
        shape, cursor, found = self._shape, self._cursor, self._found
        may_omit_opener = shape.may_omit_opener
        while True:
            yield from cursor.read_while(WHITESPACE)
            following = yield from cursor.peek()
            if not following:
                break
            is_bare = may_omit_opener and following == "{"
            if is_bare or (yield from cursor.accept(shape.call_format.opener)):
                is_whole = yield from self._calls.read_group()
                if not is_whole:
                    found.content.append(cursor.claim())
                    may_omit_opener = False
                if self._calls.has_all_calls:
                    return
            elif shape.has_constrained_content:
                yield from self._read_rest_as_content()
            else:
                cursor.read()
                found.content.append(cursor.claim())
                may_omit_opener = False
        if not found.call_count:
            found.content.append(cursor.claim())

    def _read_rest_as_content(self) -> Reading[None]:
        while True:
            self._cursor.read_arrived()
            self._found.content.append(self._cursor.claim())
            if not (yield from self._cursor.peek()):
                return
