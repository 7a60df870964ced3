"""A conversation, as chat templates take it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrelay.errors import InvalidRequest
from kvrelay.media.source import Source, interleaved
from kvrelay.text.parts import mark_of
from kvrelay.text.tools import ToolUse

# Parsing holds the interpreter's lock, so this bounds the pause that one call gives other streams.
MAX_ARGUMENTS_CHARACTERS = 2**20

# "developer" is OpenAI's newer name for "system", which is the one that templates know.
_TEMPLATE_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str | Mapping[str, Any]  # a JSON object, or its text

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self._parsed_arguments()}
        return {"id": self.id, "type": "function", "function": function}

    def _parsed_arguments(self) -> Mapping[str, Any]:
        """Templates write them with `tojson`, which would quote a string again."""
        if not isinstance(self.arguments, str):
            return self.arguments
        if len(self.arguments) > MAX_ARGUMENTS_CHARACTERS:
            raise _invalid(f"arguments may have at most {MAX_ARGUMENTS_CHARACTERS} characters")
        try:
            arguments = json.loads(self.arguments.strip() or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise _invalid(f"the arguments of the call to {self.name[:200]} must be a JSON object")
        return arguments


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    name: str | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # the call that a `tool` message answers
    media: Sequence[Source] = ()  # in order, each at its place in `content`

    def for_template(self) -> dict[str, Any]:
        """Without empty fields: templates test whether a key is there."""
        role = _TEMPLATE_ROLES.get(self.role)
        if role is None:
            raise InvalidRequest(
                f"Each role in messages must be one of {', '.join(_TEMPLATE_ROLES)}.", "messages"
            )
        if role != "assistant" and (self.tool_calls or self.reasoning):
            raise _invalid("only the assistant may have tool_calls or reasoning_content")
        if role != "tool" and self.tool_call_id:
            raise _invalid("only the role tool may have a tool_call_id")
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        given = {key: value for key, value in optional.items() if value}
        content = "".join(
            piece if isinstance(piece, str) else mark_of(piece.kind)
            for piece in interleaved(self.content, self.media)
        )
        return {"role": role, "content": content, **given}


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_use: ToolUse = field(default_factory=ToolUse)
    continue_final_message: bool = False
    separate_reasoning: bool = True  # False leaves it in the content, with its markers
    stream_reasoning: bool = True  # False holds it until it is complete
    opens_reply: bool = True  # False ends with the last message, as for a reward

    def __post_init__(self) -> None:
        if self.continue_final_message and self.messages:
            last = self.messages[-1]
            if last.role != "assistant" or last.tool_calls:
                raise InvalidRequest(
                    "continue_final_message needs the last message to be the assistant's, "
                    "without tool_calls.",
                    "continue_final_message",
                )


def _invalid(complaint: str) -> InvalidRequest:
    return InvalidRequest(f"In messages, {complaint}.", "messages")
