"""The request of `/v1/responses`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvrelay_router.core.chat import MAX_TOOLS, Chat, Tool, ToolUse
from kvrelay_router.core.constraints import Constraint, FormatKind, format_constraints
from kvrelay_router.core.field_checks import check_size, invalid
from kvrelay_router.core.request import (
    MAX_ID_CHARACTERS,
    MAX_MESSAGES,
    FieldNames,
    InferenceRequest,
)
from kvrelay_router.core.request_state import RequestKind
from kvrelay_router.entrypoints.http.blocks.requests import (
    BY_TYPE,
    SingleAnswerBody,
    no_effect,
    only_types,
)
from kvrelay_router.entrypoints.http.fields import Fields, Items, example
from kvrelay_router.entrypoints.http.responses.items import InputItem, MessageItem, to_turns

_LOGPROBS = "message.output_text.logprobs"
_MetadataKey = Annotated[str, Field(max_length=64)]  # OpenAI's limits
_MetadataValue = Annotated[str, Field(max_length=512)]


class FunctionTool(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "defer_loading": (False,),
        "allowed_callers": (["direct"],),
        "async": (False,),
    }
    elsewhere: ClassVar[Mapping[str, str]] = {"function": "fields of the tool itself"}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = Field(None, description="A JSON schema of an object.")
    strict: bool | None = Field(None, description="Enforce the schema for optional calls too.")
    output_schema: dict[str, Any] | None = Field(None, exclude=True, description="Has no effect.")


class FunctionChoice(Fields):
    type: Literal["function"]
    name: str


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FunctionChoice] = Field(max_length=MAX_TOOLS)


_Choice = Annotated[
    FunctionChoice | AllowedFunctions,
    BY_TYPE,
    only_types("tool_choice", "function", "allowed_tools"),
]


class TextFormat(Fields):
    type: FormatKind
    body: dict[str, Any] | None = Field(None, alias="schema")
    name: str = Field("output", description="A label that the model does not see.")
    description: str | None = Field(None, description="A label that the model does not see.")
    strict: bool | None = Field(None, description="The schema is enforced either way.")

    def to_constraints(self) -> list[Constraint]:
        return format_constraints("text.format", self.type, self.body)


class TextOptions(Fields):
    format: TextFormat | None = None
    verbosity: str | None = no_effect()


class ReasoningOptions(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "context": ("auto",),
        "mode": ("standard",),
    }

    effort: str | None = Field(None, description="The chat template's reasoning_effort.")
    summary: str | None = no_effect()
    generate_summary: str | None = no_effect()


class ResponsesBody(SingleAnswerBody):
    api = "responses"
    model_config = example(input="Hello", max_output_tokens=32)
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SingleAnswerBody.neutral,
        "background": (False,),
        "top_logprobs": (0,),
        "context_management": ([],),
    }
    elsewhere: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
        "conversation": "previous_response_id",
        "prompt": "instructions and input",
    }

    input: str | Annotated[Items[InputItem], Field(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = Field(None, description="Not passed on to the next response.")
    previous_response_id: str | None = Field(None, max_length=MAX_ID_CHARACTERS)
    store: bool | None = Field(None, description="Keep it on the workers. Default: true.")
    max_output_tokens: int | None = Field(None, ge=1, description="Cut to what fits the context.")
    tools: Items[Annotated[FunctionTool, only_types("tools", "function")]] | None = Field(
        None, max_length=MAX_TOOLS
    )
    tool_choice: Literal["none", "auto", "required"] | _Choice | None = None
    parallel_tool_calls: bool | None = Field(None, description="False allows at most one call.")
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Extra variables for the chat template."
    )
    metadata: dict[_MetadataKey, _MetadataValue] | None = Field(None, max_length=16)
    include: Items[str] | None = Field(None, description=f"Has no effect. {_LOGPROBS} is refused.")
    truncation: Literal["auto", "disabled"] | None = Field(
        None, description="Has no effect: an input that does not fit is refused."
    )
    max_tool_calls: int | None = no_effect()  # it counts only OpenAI's own tools
    client_metadata: Any = no_effect()
    prompt_cache_key: str | None = no_effect()
    prompt_cache_options: Any = no_effect()
    prompt_cache_retention: str | None = no_effect()
    safety_identifier: str | None = no_effect()
    service_tier: str | None = no_effect()
    storage_routing: Any = no_effect()
    stream_options: Any = no_effect()

    @property
    def items(self) -> Sequence[InputItem]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input or ()

    def to_constraints(self) -> list[Constraint]:
        formats = self.text.format.to_constraints() if self.text and self.text.format else []
        return formats + super().to_constraints()

    def to_request(self, response_id: str, history: Sequence[InputItem]) -> InferenceRequest:
        if _LOGPROBS in (self.include or ()):
            raise invalid("include", f"cannot have {_LOGPROBS}: use /v1/chat/completions")
        options = self.prompt_options("resp_") | self.generation_options(self.seed, None)
        options["id"] = self.rid or response_id
        return InferenceRequest(
            kind=RequestKind.GENERATE,
            names=FieldNames("input", "max_output_tokens"),
            prompt=self._chat(history),
            default_max_tokens=self.max_output_tokens,
            **options,
        )

    def _chat(self, history: Sequence[InputItem]) -> Chat:
        items = [("previous_response_id", item) for item in history]
        items += [(f"input[{index}]", item) for index, item in enumerate(self.items)]
        check_size("input", items, MAX_MESSAGES, "items with those of earlier responses")
        if self.instructions:
            items.insert(0, ("instructions", MessageItem(role="system", content=self.instructions)))
        return Chat(
            list(to_turns(items)),
            self.chat_template_kwargs or {},
            self._tool_use(),
            detects_reasoning=True,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )

    def _tool_use(self) -> ToolUse:
        tools = [
            Tool(tool.name, tool.description, tool.parameters, bool(tool.strict))
            for tool in self.tools or ()
        ]
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        use = ToolUse(tools, parallel=parallel)  # checks them all, since the reply repeats them
        if isinstance(choice, FunctionChoice):
            return ToolUse(tools, "required", choice.name)
        if isinstance(choice, AllowedFunctions):
            return use.allowing({each.name for each in choice.tools}, choice.mode)
        return use if choice == "auto" else ToolUse(tools, choice, parallel=parallel)
