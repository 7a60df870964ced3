"""Splits a chat's output into reasoning, content and tool calls while it arrives."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.core.sampling_params import Grammar
from kvrelay_router.core.chat import ToolUse
from kvrelay_router.parsers.cursor import WHITESPACE, Cursor, Reading
from kvrelay_router.parsers.formats import HERMES, ToolCallFormat
from kvrelay_router.parsers.reasoning_parser import (
    THINK,
    ReasoningFormat,
    ReasoningMode,
    ReasoningParser,
)
from kvrelay_router.parsers.response_template import ResponseTemplate
from kvrelay_router.parsers.template_parser import TemplateParser
from kvrelay_router.parsers.tool_call_parser import ToolCallDelta, ToolCallParser, join_tool_calls


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What one chat's output may hold. Its parser and its grammar are both built from this."""

    reasoning_mode: ReasoningMode = ReasoningMode.NEVER
    tool_use: ToolUse = field(default_factory=ToolUse)
    call_format: ToolCallFormat = HERMES
    # Content under the caller's grammar is data: nothing in it can start a call.
    has_constrained_content: bool = False
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    reasoning_format: ReasoningFormat = THINK
    # If set, it reads all that follows the reasoning, in place of `call_format`.
    response_template: ResponseTemplate | None = None
    prompt_end: str = ""  # for that template
    # These follow from the fields above and the vocabulary: see `Tokenizer.output_format`.
    grammar: Grammar | None = None  # for the whole output
    marker_ids: frozenset[int] = frozenset()

    @property
    def needs_parser(self) -> bool:
        return bool(self.markers or self.response_template)

    @property
    def may_omit_opener(self) -> bool:
        """Without its opener, a call could not be told from content that is JSON."""
        return self.call_format.may_omit_opener and not self.has_constrained_content

    @property
    def markers(self) -> tuple[str, ...]:
        """The parser must see these, even where they are special tokens."""
        has_tags = self.reasoning_mode is not ReasoningMode.NEVER or self.reasoning_format.framing
        tags = self.reasoning_format.markers if has_tags else ()
        calls = (self.call_format.trigger, *self.call_format.markers)
        return (*tags, *(calls if self.tool_use.shown else ()))


class ParsedText(NamedTuple):
    """What the parser has found since it was last fed."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()


def join_parsed(parts: Iterable[ParsedText]) -> ParsedText:
    """With one delta for each call."""
    listed = list(parts)
    if len(listed) == 1 and not listed[0].calls:
        return listed[0]
    calls, characters = [], 0
    for each in listed:
        calls += [call._replace(text_offset=characters + call.text_offset) for call in each.calls]
        characters += len(each.content)
    return ParsedText(
        "".join(each.content for each in listed),
        "".join(each.reasoning for each in listed),
        join_tool_calls(calls),
    )


class OutputParser:
    """Drops only markers, the JSON around a call's arguments, and the whitespace beside them."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        self._cursor = Cursor()
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._deltas: list[ToolCallDelta] = []
        use = output_format.tool_use
        self._calls = ToolCallParser(
            self._cursor,
            output_format.call_format,
            use.callable,
            use.allows_several,
            has_grammar=output_format.grammar is not None,
        )
        self._reading = self._read_output()
        # True early if the model has made the only call that it may. Later text is not read.
        self.is_complete = False

    @property
    def made_whole_calls(self) -> bool:
        return self._calls.call_count > 0 and not self._calls.has_broken_call

    def feed(self, piece: str, *, is_last: bool = False) -> ParsedText:
        """What is now certain. With the last piece, that is everything."""
        if not self.is_complete:
            self._cursor.append(piece)
            if is_last:
                self._cursor.end()
            try:
                next(self._reading)
            except StopIteration:
                self.is_complete = True
        self._place_calls()
        calls, self._deltas = tuple(self._deltas), []
        content, reasoning = "".join(self._content), "".join(self._reasoning)
        self._content.clear()
        self._reasoning.clear()
        return ParsedText(content, reasoning, calls)

    def _place_calls(self) -> None:
        """Puts the newest calls after the content so far."""
        if deltas := self._calls.take_deltas():
            offset = sum(map(len, self._content))
            self._deltas += [delta._replace(text_offset=offset) for delta in deltas]

    def _read_output(self) -> Reading[None]:
        is_separate = self._format.separate_reasoning
        reasoning = ReasoningParser(
            self._cursor,
            self._format.reasoning_format,
            self._calls,
            self._reasoning if is_separate else self._content,
            keeps_tags=not is_separate,
            streams=self._format.stream_reasoning,
        )
        yield from reasoning.read(self._format.reasoning_mode)
        if template := self._format.response_template:
            yield from self._read_by_template(template)
        else:
            yield from self._read_content_and_calls()

    def _read_by_template(self, template: ResponseTemplate) -> Reading[None]:
        def add_call(name: str, arguments: str, is_whole: bool) -> None:
            self._calls.add_call(name, arguments, is_whole)
            self._place_calls()

        form = self._format
        parser = TemplateParser(
            template,
            form.tool_use.callable,
            self._content,
            self._reasoning if form.separate_reasoning else self._content,
            add_call,
            streams_reasoning=form.stream_reasoning,
        )
        # Reasoning that the prompt opened has been closed by now.
        prompt_end = "" if form.reasoning_mode is ReasoningMode.OPENED else form.prompt_end
        yield from parser.read(self._cursor, prompt_end, lambda: self._calls.has_all_calls)

    def _read_content_and_calls(self) -> Reading[None]:
        cursor, framing = self._cursor, self._format.reasoning_format.framing
        may_call = bool(self._format.tool_use.callable)
        may_omit_opener = self._format.may_omit_opener
        while may_call or framing:
            yield from cursor.read_while(WHITESPACE)
            if not (yield from cursor.peek()):
                if not self._calls.call_count:
                    self._content.append(cursor.take())
                return
            if framing and (yield from self._drop_any(framing)):
                continue
            start, call_count = cursor.mark(), self._calls.call_count
            is_group = may_call and (yield from self._calls.read_group(may_omit_opener))
            if self._calls.call_count > call_count:
                self._place_calls()
            if not is_group:
                if cursor.mark() == start and self._calls.call_count == call_count:
                    cursor.read()
                self._content.append(cursor.take())
                may_omit_opener = False
                may_call &= not self._format.has_constrained_content
            if self._calls.has_all_calls:
                return
        yield from self._read_rest_as_content()

    def _drop_any(self, texts: Iterable[str]) -> Reading[bool]:
        for text in texts:
            if (yield from self._cursor.accept(text)):
                self._cursor.take()
                return True
        return False

    def _read_rest_as_content(self) -> Reading[None]:
        while True:
            self._cursor.read_arrived()
            self._content.append(self._cursor.take())
            if not (yield from self._cursor.peek()):
                return
