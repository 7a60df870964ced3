"""The messages and tools of `/v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, model_validator

from kvrelay.errors import InvalidRequest
from kvrelay.media.source import Source
from kvrelay.text.chat import Chat, Message, ToolCall
from kvrelay.text.tools import MAX_TOOLS, Tool, ToolUse
from kvrelay_router.field_checks import invalid
from kvrelay_router.http.body import Fields, Items
from kvrelay_router.http.media_fields import MediaOptionFields, MediaUrl
from kvrelay_router.request import MAX_MESSAGES, check_earlier_calls

_PART_TYPES: list[Any] = ["text", "image_url", "video_url"]
_ECHOED = "Has no effect. OpenAI's clients add it to a reply, and send it back."


class ContentPart(Fields):
    type: str = Field(json_schema_extra={"enum": _PART_TYPES})
    text: str | None = None
    image_url: str | MediaUrl | None = None
    video_url: str | MediaUrl | None = None
    modalities: str | None = Field(None, description="Has no effect.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type", "text") not in _PART_TYPES:
            raise InvalidRequest(
                "messages may hold only text, image_url and video_url, not content of type "
                f"{part['type']!r:.100}.",
                "messages",
            )
        return part

    def read(self, field: str, at: int) -> str | Source:
        field = f"{field}.{self.type}"
        if [name for name in _PART_TYPES if getattr(self, name) is not None] != [self.type]:
            raise invalid(field, "is required, and must be the part's only content")
        given: str | MediaUrl = getattr(self, self.type)
        content = given if isinstance(given, str) else given.url
        if self.type == "text":
            return content
        return Source("image" if self.type == "image_url" else "video", content, field, at=at)


TextPart = ContentPart


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] | None = Field(None, description="A JSON object, or its text.")
    parsed_arguments: Any = Field(None, description=_ECHOED)


class EarlierCall(Fields):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction
    index: int | None = Field(None, description=_ECHOED)

    def to_call(self) -> ToolCall:
        return ToolCall(self.id or "", self.function.name, self.function.arguments or "")


class ChatMessage(Fields):
    model_config = ConfigDict(
        json_schema_extra={
            "additionalProperties": False,
            "anyOf": [
                {"required": ["content"], "properties": {"content": {"type": ["string", "array"]}}},
                {"properties": {"role": {"const": "assistant"}}},
            ],
        }
    )
    # Clients send an earlier reply back as they got it.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"annotations": ([],)}

    role: str = Field(
        json_schema_extra={"enum": ["system", "developer", "user", "assistant", "tool"]}
    )
    content: str | Items[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[EarlierCall] | None = None
    tool_call_id: str | None = Field(None, description="The call that a tool message answers.")
    parsed: Any = Field(None, description=_ECHOED)

    def to_message(self, field: str = "message") -> Message:
        if self.content is None and self.role != "assistant":
            raise InvalidRequest("In messages, only the assistant may have no content.", "messages")
        text, media = self._content(f"{field}.content")
        calls = [call.to_call() for call in self.tool_calls or ()]
        return Message(
            self.role,
            text,
            self.name,
            self.reasoning_content or "",
            calls,
            self.tool_call_id,
            media,
        )

    def _content(self, field: str) -> tuple[str, Sequence[Source]]:
        if not isinstance(self.content, list):
            return self.content or "", ()
        texts, media, at = [], [], 0
        for index, part in enumerate(self.content):
            if isinstance(piece := part.read(f"{field}[{index}]", at), str):
                texts.append(piece)
                at += len(piece)
            else:
                media.append(piece)
        return "".join(texts), tuple(media)


def to_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    check_earlier_calls("messages", (len(each.tool_calls or ()) for each in messages))
    return [each.to_message(f"messages[{index}]") for index, each in enumerate(messages)]


class OfferedFunction(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = Field(None, description="A JSON schema of an object.")
    strict: bool | None = Field(None, description="Enforce the schema for optional calls too.")


class OfferedTool(Fields):
    type: Literal["function"] | None = None
    function: OfferedFunction

    def to_tool(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, bool(function.strict))


class FunctionName(Fields):
    name: str


class NamedChoice(Fields):
    type: Literal["function"] | None = None
    function: FunctionName


class ChatFields(MediaOptionFields):
    messages: Items[ChatMessage] = Field(max_length=MAX_MESSAGES, json_schema_extra={"minItems": 1})
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Extra variables for the chat template."
    )
    tools: Items[OfferedTool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = Field(None, description="False allows at most one call.")
    continue_final_message: bool | None = Field(
        None, description="Go on with the assistant's last message instead of starting a new one."
    )
    add_generation_prompt: bool | None = Field(
        None, description="If given, it must be the opposite of continue_final_message."
    )
    separate_reasoning: bool | None = Field(None, description="False leaves it in the content.")
    stream_reasoning: bool | None = Field(None, description="False sends it once it is complete.")

    def to_chat(self) -> Chat:
        continues = bool(self.continue_final_message)
        if self.add_generation_prompt is continues:
            raise InvalidRequest(
                "add_generation_prompt must be the opposite of continue_final_message.",
                "add_generation_prompt",
            )
        return Chat(
            to_messages(self.messages),
            self.chat_template_kwargs or {},
            self._tool_use(),
            continue_final_message=continues,
            separate_reasoning=self.separate_reasoning is not False,
            stream_reasoning=self.stream_reasoning is not False,
        )

    def _tool_use(self) -> ToolUse:
        tools = [tool.to_tool() for tool in self.tools or ()]
        choice = self.tool_choice or "auto"
        if isinstance(choice, NamedChoice):
            return ToolUse(tools, "required", choice.function.name)
        return ToolUse(tools, choice, parallel=self.parallel_tool_calls is not False)
