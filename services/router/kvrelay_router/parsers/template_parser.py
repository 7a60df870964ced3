"""Reads one reply by the checkpoint's `response_template`, for a format that is not built in."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from kvrelay.errors import RequestError
from kvrelay_router.core.chat import Chat, Tool
from kvrelay_router.core.field_checks import invalid
from kvrelay_router.parsers.cursor import Cursor, Reading
from kvrelay_router.parsers.response_template import CALLS_FIELD, REASONING_FIELDS, ResponseTemplate
from kvrelay_router.runtime.cpu_limit import CpuAllowance, OutOfTime

_BURST_SECONDS = 0.1
_SECONDS_PER_TOKEN = 0.0005
_MAX_CLOSER_CHARACTERS = 256
_MAX_REREAD_CHARACTERS = 32_768


def check_rereading(chat: Chat, n: int) -> None:
    """Each choice's parser reads a continued message, and all in one turn of the event loop."""
    if chat.continue_final_message:
        last = chat.messages[-1]
        characters = len(last.content) + len(last.reasoning or "")
        if n > 1 and n * characters > _MAX_REREAD_CHARACTERS:
            raise invalid(
                "n",
                f"must be at most {max(_MAX_REREAD_CHARACTERS // characters, 1)} to continue a "
                f"message of {characters} characters, since this model's response_template reads "
                "it again for each choice",
            )


class _Trimmed:
    """Passes text on without the whitespace at its start and at its end."""

    def __init__(self, output: list[str]) -> None:
        self._output = output
        self._spaces: list[str] = []
        self.has_begun = False

    def add(self, text: str) -> None:
        text = text if self.has_begun else text.lstrip()
        if visible := text.rstrip():
            self._output += [*self._spaces, visible]
            self._spaces.clear()
            self.has_begun = True
        self._spaces.append(text[len(visible) :])


class TemplateParser:
    def __init__(
        self,
        template: ResponseTemplate,
        tools: Iterable[Tool],
        content: list[str],
        reasoning: list[str],
        add_call: Callable[[str, str, bool], None],
        *,
        streams_reasoning: bool,
    ) -> None:
        """`add_call` is given a name, arguments, and whether the call was whole."""
        self._template = template
        self._schemas = {tool.name: tool.parameters or {} for tool in tools}
        self._add_call = add_call
        self._content = _Trimmed(content)
        self._reasoning_output, self._held = reasoning, list[str]()
        self._reasoning = _Trimmed(reasoning if streams_reasoning else self._held)
        self._has_called = False
        self._reply_end = ""
        self._allowance = CpuAllowance(_BURST_SECONDS, _SECONDS_PER_TOKEN)

    def read(self, cursor: Cursor, prompt_end: str, is_done: Callable[[], bool]) -> Reading[None]:
        try:
            parser = self._allowance.run(partial(self._begin, prompt_end))
            while not is_done():
                if not (yield from cursor.peek()):
                    self._allowance.run(partial(self._finish, parser))
                    return
                cursor.read_arrived()
                self._allowance.run(partial(self._feed, parser, cursor.take()))
        except OutOfTime:
            raise RequestError("The model's response_template is too slow on this reply.") from None

    def _begin(self, prompt_end: str) -> Any:
        parser = self._template.parser_after(prompt_end)
        for event in parser.initial_events[-1:]:  # a message that is being continued
            self._content.has_begun = event["field"] == "content" and bool(
                event.get("text", "").strip()
            )
        return parser

    def _feed(self, parser: Any, text: str) -> None:
        self._reply_end = (self._reply_end + text)[-_MAX_CLOSER_CHARACTERS:]
        for event in parser.feed(text):
            self._handle(event, is_last=False)

    def _finish(self, parser: Any) -> None:
        _, events = parser.finalize()
        for event in events:
            self._handle(event, is_last=event is events[-1])

    def _handle(self, event: dict[str, Any], is_last: bool) -> None:
        kind, field = event["type"], event["field"]
        if field == CALLS_FIELD and self._template.has_calls:
            if kind == "region_close":
                self._end_calls(event["value"], is_last)
        elif kind == "region_chunk":
            # Reasoning comes first or not at all, so that blocks have one order, streamed or not.
            is_early = not (self._content.has_begun or self._has_called)
            is_reasoning = field in REASONING_FIELDS and is_early
            self._add(self._reasoning if is_reasoning else self._content, event["text"])
        elif kind == "region_close":
            self._reasoning_output += self._held
            self._held.clear()

    def _end_calls(self, region: dict[str, str], is_last: bool) -> None:
        if not (calls := self._template.calls_in(region, self._schemas)):
            self._add(self._content, self._template.text_of(region))
        for name, arguments in calls:
            self._has_called = True
            self._add_call(
                name, arguments, not is_last or self._template.is_closed(self._reply_end)
            )

    def _add(self, output: _Trimmed, text: str) -> None:
        output.add(self._template.special_tokens.sub("", text))
