"""The requests of `/v1/completions` and `/v1/chat/completions`, with SGLang's extra fields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from kvrelay.errors import InvalidRequest
from kvrelay_router.constraints import Constraint, only_constraint
from kvrelay_router.http.body import (
    NOT_EMPTY,
    Fields,
    Items,
    TokenIds,
    example,
    is_batch,
    limited,
    listed_prompts,
)
from kvrelay_router.http.chat_fields import ChatFields
from kvrelay_router.http.exchange import GenerationBody, Reply
from kvrelay_router.http.openai_replies import ChatReply, CompletionReply, UsageEvents
from kvrelay_router.http.prompt_fields import OpenAIPromptFields
from kvrelay_router.http.response_format import ResponseFormat
from kvrelay_router.http.sampling_fields import SamplingFields
from kvrelay_router.metrics import RequestMeter
from kvrelay_router.options import Length, LogprobOptions, TextOptions
from kvrelay_router.request import MAX_TOP_LOGPROBS, FieldNames, GenerationRequest
from kvrelay_router.served_model import ServedModel

_DEFAULT_COMPLETION_TOKENS = 16


class StreamOptions(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"include_obfuscation": (False,)}

    include_usage: bool | None = Field(None, description="End with an event that holds usage.")
    continuous_usage_stats: bool | None = Field(None, description="Put usage in every event.")


class _OpenAIBody(GenerationBody, SamplingFields, OpenAIPromptFields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingFields.neutral,
        "best_of": (1,),
    }
    elsewhere: ClassVar[Mapping[str, str]] = {
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "sampling_seed": "seed",
    }

    max_tokens: int | None = limited("With the prompt, it must fit the context.", 0)
    min_tokens: int | None = limited("No stop ends an answer this short.", 0)
    include_stop_str_in_output: bool | None = Field(None, description="The same as no_stop_trim.")
    response_format: ResponseFormat | None = None
    custom_logit_processor: str | None = Field(
        None, description="A name registered with --logit-processor."
    )
    seed: int | None = Field(None, description="Default: a random one.")
    stream_options: StreamOptions | None = None
    return_hidden_states: bool | Literal["last"] | None = Field(
        None, description="Give each choice the state that its last token was drawn from."
    )

    def to_text_options(self) -> TextOptions:
        options = super().to_text_options()
        return replace(options, keep_stop=True) if self.include_stop_str_in_output else options

    def to_constraints(self) -> list[Constraint]:
        formats = self.response_format.to_constraints() if self.response_format else []
        return formats + super().to_constraints()

    def _shared_options(self, id_prefix: str) -> dict[str, Any]:
        """As keyword arguments of `GenerationRequest`."""
        return {
            **self.prompt_options(id_prefix),
            "hidden_states": "last" if self.return_hidden_states else None,
            "n": self.answers_per_prompt(),
            "sampling": self.to_sampling(self.seed, self.custom_logit_processor),
            "stops": self.to_stops(),
            "text": self.to_text_options(),
            "constraint": only_constraint(self.to_constraints()),
        }

    def _usage_events(self) -> UsageEvents:
        options = self.stream_options or StreamOptions.model_construct()
        return UsageEvents(bool(options.include_usage), bool(options.continuous_usage_stats))


class CompletionBody(_OpenAIBody):
    api = "completions"
    model_config = example(prompt="The capital of France is", max_tokens=8)
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **_OpenAIBody.neutral,
        "suffix": ("",),
    }

    prompt: str | TokenIds | Items[str] | Items[TokenIds] = Field(json_schema_extra=NOT_EMPTY)
    logprobs: int | None = limited(
        "Return logprobs, with this many alternatives.", 0, MAX_TOP_LOGPROBS
    )
    echo: bool | None = Field(None, description="Start with the prompt, and its logprobs if asked.")

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_asks_for_none(cls, logprobs: Any) -> Any:
        """As in a chat. It would otherwise become 0, which asks for the chosen tokens' own."""
        return None if logprobs is False else logprobs

    @property
    def holds_batch(self) -> bool:
        return is_batch(self.prompt)

    def to_text_options(self) -> TextOptions:
        return replace(super().to_text_options(), echo=bool(self.echo))

    def to_requests(self) -> list[GenerationRequest]:
        names = FieldNames("prompt", "max_tokens", "min_tokens", "logprobs", "logprobs")
        length = Length(
            most=self.max_tokens,
            default_most=_DEFAULT_COMPLETION_TOKENS,
            least=self.min_tokens or 0,
        )
        logprobs = None
        if self.logprobs is not None:
            logprobs = LogprobOptions(top=self.logprobs, prompt_start=1 if self.echo else None)
        shared = self._shared_options("cmpl-")
        return [
            GenerationRequest(
                names=names, prompt=prompt, length=length, logprobs=logprobs, **shared
            )
            for prompt in listed_prompts("prompt", self.prompt)
        ]

    def reply(
        self, requests: Sequence[GenerationRequest], model: ServedModel, meter: RequestMeter
    ) -> Reply:
        return CompletionReply(requests, model, self._usage_events())


class ChatBody(_OpenAIBody, ChatFields):
    api = "chat"
    model_config = example(messages=[{"role": "user", "content": "Hello"}], max_tokens=32)
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **_OpenAIBody.neutral,
        "functions": ([],),
        # With no functions to call, these choose between the same answers.
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }
    elsewhere: ClassVar[Mapping[str, str]] = {
        **_OpenAIBody.elsewhere,
        "functions": "tools",
        "mm_processor_kwargs": "media_options",
        "image_data": "image_url parts of messages",
        "video_data": "video_url parts of messages",
        "function_call": "tool_choice",
    }

    max_completion_tokens: int | None = limited("Overrides max_tokens. Default: as many as fit.", 0)
    logprobs: bool | None = None
    top_logprobs: int | None = limited("Alternatives at each position.", 0, MAX_TOP_LOGPROBS)
    metadata: dict[str, Any] | None = Field(
        None, description="Labels that have no effect on the answer."
    )
    prompt_cache_key: str | None = Field(None, description="Has no effect; see cache_salt.")
    safety_identifier: str | None = Field(None, description="OpenAI's newer name for user.")

    def to_requests(self) -> list[GenerationRequest]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        length_field, length = "max_completion_tokens", self.max_completion_tokens
        if length is None:
            length_field, length = "max_tokens", self.max_tokens
        request = GenerationRequest(
            names=FieldNames("messages", length_field, "min_tokens", "logprobs", "top_logprobs"),
            prompt=self.to_chat(),
            media_options=self.media_options or {},
            length=Length(most=length, least=self.min_tokens or 0),
            logprobs=LogprobOptions(top=self.top_logprobs or 0) if self.logprobs else None,
            **self._shared_options("chatcmpl-"),
        )
        return [request]

    def reply(
        self, requests: Sequence[GenerationRequest], model: ServedModel, meter: RequestMeter
    ) -> Reply:
        return ChatReply(requests, model, self._usage_events())
