"""The requests of `/v1/completions` and `/v1/chat/completions`, with SGLang's extra fields."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, model_validator

from kvrelay.errors import InvalidRequest
from kvrelay.text.chat import Chat, Message
from kvrelay_router.generation import ServedModel
from kvrelay_router.http.body import Fields, Items, TokenIds, single_prompt
from kvrelay_router.http.exchange import GenerationBody, Reply
from kvrelay_router.http.openai_replies import ChatReply, CompletionReply, UsageEvents
from kvrelay_router.http.sampling_fields import SamplingFields
from kvrelay_router.metrics import RequestMeter
from kvrelay_router.request import MAX_MESSAGES, FieldNames, GenerationRequest, new_request_id

_DEFAULT_COMPLETION_TOKENS = 16


class StreamOptions(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"include_obfuscation": (False,)}

    include_usage: bool | None = Field(None, description="End with an event that holds usage.")
    continuous_usage_stats: bool | None = Field(None, description="Put usage in every event.")


class _OpenAIBody(GenerationBody, SamplingFields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingFields.neutral,
        "best_of": (1,),
        "min_tokens": (0,),
        "response_format": ({"type": "text"},),
        "include_stop_str_in_output": (False,),
        "return_hidden_states": (False,),
        "lora_path": ("",),
        "priority": (0,),
    }
    elsewhere: ClassVar[Mapping[str, str]] = {
        "max_new_tokens": "max_tokens",
        "sampling_seed": "seed",
    }

    model: str | None = Field(None, description="Default: the served model.")
    max_tokens: int | None = None
    seed: int | None = Field(None, description="Default: a random one.")
    stream_options: StreamOptions | None = None
    rid: str | None = Field(None, description="Names the request in replies and logs.")
    cache_salt: str | None = Field(None, description="Cached KV is shared only within a salt.")
    user: str | None = Field(None, description="A label that has no effect on the answer.")

    def _shared_options(self, id_prefix: str) -> dict[str, Any]:
        return {
            "id": self.rid or new_request_id(id_prefix),
            "model": self.model,
            "cache_salt": self.cache_salt,
            "seed": self.seed,
            **self.sampling_options(),
        }

    def _usage_events(self) -> UsageEvents:
        options = self.stream_options or StreamOptions.model_construct()
        return UsageEvents(bool(options.include_usage), bool(options.continuous_usage_stats))


class CompletionBody(_OpenAIBody):
    api = "completions"
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **_OpenAIBody.neutral,
        "echo": (False,),
        "suffix": ("",),
    }

    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    logprobs: int | None = Field(None, description="Return logprobs, with this many alternatives.")

    def to_request(self) -> GenerationRequest:
        return GenerationRequest(
            names=FieldNames("prompt", "max_tokens", "logprobs"),
            prompt=single_prompt("prompt", self.prompt),
            max_new_tokens=self.max_tokens,
            default_max_new_tokens=_DEFAULT_COMPLETION_TOKENS,
            top_logprobs=self.logprobs,
            **self._shared_options("cmpl-"),
        )

    def reply(self, request: GenerationRequest, model: ServedModel, meter: RequestMeter) -> Reply:
        return CompletionReply(request, model, self._usage_events())


class TextPart(Fields):
    type: str = Field(description='Must be "text".')
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise InvalidRequest(
                f"messages may hold only text, not content of type {part['type']!r:.100}.",
                "messages",
            )
        return part


class ChatMessage(Fields):
    # Clients send an earlier reply back as they got it.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "tool_calls": ([],),
        "annotations": ([],),
        "reasoning_content": ("",),
    }

    role: str = Field(description="system, developer, user or assistant.")
    content: str | Items[TextPart] | None = None
    name: str | None = None

    def to_message(self) -> Message:
        if self.content is None and self.role != "assistant":
            raise InvalidRequest("In messages, only the assistant may have no content.", "messages")
        content = self.content or ""
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        return Message(self.role, text, self.name)


class ChatBody(_OpenAIBody):
    api = "chat"
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **_OpenAIBody.neutral,
        "tools": ([],),
        "functions": ([],),
        # With no tools to call, these choose between the same answers.
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "separate_reasoning": (True, False),
        "stream_reasoning": (True, False),
    }

    messages: Items[ChatMessage] = Field(max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(
        None, description="Overrides max_tokens. Default: as many as fit."
    )
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, description="Alternatives at each position.")
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Extra variables for the chat template."
    )
    metadata: dict[str, Any] | None = Field(
        None, description="Labels that have no effect on the answer."
    )
    prompt_cache_key: str | None = Field(None, description="Has no effect; see cache_salt.")
    safety_identifier: str | None = Field(None, description="OpenAI's newer name for user.")

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        length_field, length = "max_completion_tokens", self.max_completion_tokens
        if length is None:
            length_field, length = "max_tokens", self.max_tokens
        messages = [message.to_message() for message in self.messages]
        return GenerationRequest(
            names=FieldNames("messages", length_field, "top_logprobs"),
            prompt=Chat(messages, self.chat_template_kwargs or {}),
            max_new_tokens=length,
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            **self._shared_options("chatcmpl-"),
        )

    def reply(self, request: GenerationRequest, model: ServedModel, meter: RequestMeter) -> Reply:
        return ChatReply(request, model, self._usage_events())
