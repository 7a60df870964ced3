"""The requests and replies of `/v1/embeddings`, `/v1/classify`, `/encode` and `/classify`."""

import base64
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvrelay.text.chat import Chat
from kvrelay_router.cluster import Limits
from kvrelay_router.field_checks import check_size
from kvrelay_router.http.body import Fields, Items, TokenIds, example, limited, listed_prompts
from kvrelay_router.http.chat_fields import ChatMessage, to_messages
from kvrelay_router.http.json_array import JsonArray
from kvrelay_router.http.media_fields import MediaDataFields, MediaOptionFields
from kvrelay_router.http.prompt_fields import OpenAIPromptFields, SglangPromptFields
from kvrelay_router.metrics import Api, RequestMeter
from kvrelay_router.pooling import MAX_POOLED_PROMPTS, PooledPrompt, PoolingRequest
from kvrelay_router.request import MAX_MESSAGES, FieldNames, Prompt
from kvrelay_router.served_model import ServedModel

_Json = dict[str, Any]
_Conversation = Annotated[Items[ChatMessage], Field(max_length=MAX_MESSAGES)]
_DIMENSIONS = "Keep this many leading values, and then normalize."


class PoolingBody(Fields):
    api: ClassVar[Api]
    prompt_fields: ClassVar[tuple[str, ...]]

    messages: _Conversation | Items[_Conversation] | None = Field(
        None, description="A conversation, or a list of them, for the model's chat template."
    )
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = Field(
        None, description="Open the assistant's turn after the messages. Default: false."
    )

    @abstractmethod
    def to_requests(self, limits: Limits) -> list[PoolingRequest]:
        """One for each prompt."""

    @abstractmethod
    def reply(
        self, results: Sequence[PooledPrompt], model: ServedModel, meter: RequestMeter
    ) -> Any: ...

    @property
    def holds_batch(self) -> bool:
        _, prompt = self.only_one_of(*self.prompt_fields)
        return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)

    def _prompts(self) -> tuple[FieldNames, Sequence[Prompt]]:
        field, prompt = self.only_one_of(*self.prompt_fields)
        self.refuse_unless(field == "messages", PoolingBody.model_fields, "messages")
        if field != "messages":
            return FieldNames(field), listed_prompts(field, prompt, MAX_POOLED_PROMPTS)
        conversations = prompt if self.holds_batch else [prompt]
        check_size(field, conversations, MAX_POOLED_PROMPTS, "conversations")
        variables, opens_reply = self.chat_template_kwargs or {}, bool(self.add_generation_prompt)
        return FieldNames(field), [
            Chat(to_messages(each), variables, opens_reply=opens_reply) for each in conversations
        ]


class _OpenAIPooling(PoolingBody, OpenAIPromptFields, MediaOptionFields):
    prompt_fields = ("input", "messages")

    input: str | TokenIds | Items[str] | Items[TokenIds] | None = Field(
        None, description="Text or token ids, or a list of either. Or send messages."
    )

    def _requests(self, id_prefix: str, **asked: Any) -> list[PoolingRequest]:
        names, prompts = self._prompts()
        options = self.prompt_options(id_prefix) | asked
        options["media_options"] = self.media_options or {}
        return [PoolingRequest(names=names, prompt=prompt, **options) for prompt in prompts]

    def _around(self, data: JsonArray, results: Sequence[PooledPrompt], name: str) -> _Json:
        tokens = sum(each.prompt_tokens for each in results)
        cached = sum(each.pooled.cached_tokens for each in results)
        return {
            "id": results[0].request.id,
            "object": "list",
            "created": int(time.time()),
            "model": name,
            "data": data.encoded(),
            "usage": {
                "prompt_tokens": tokens,
                "completion_tokens": 0,
                "total_tokens": tokens,
                "prompt_tokens_details": {"cached_tokens": cached},
            },
            "metadata": {"weight_version": results[0].pooled.binding.weight_version},
        }


class EmbeddingsBody(_OpenAIPooling):
    api = "embeddings"
    model_config = example("input", "messages", input=["The first text", "The second"])

    encoding_format: Literal["float", "base64"] | None = Field(
        None, description="base64 is little-endian float32."
    )
    dimensions: int | None = limited(_DIMENSIONS, 1)

    def to_requests(self, limits: Limits) -> list[PoolingRequest]:
        return self._requests("embd-", dimensions=self.dimensions)

    def reply(
        self, results: Sequence[PooledPrompt], model: ServedModel, meter: RequestMeter
    ) -> _Json:
        data = JsonArray()
        for index, each in enumerate(results):
            embedding: Any = each.vector
            if self.encoding_format == "base64":
                embedding = base64.b64encode(embedding.astype("<f4")).decode()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        return self._around(data, results, model.name_in_reply(self.model))


class LabelsBody(_OpenAIPooling):
    api = "classify"
    model_config = example("input", "messages", input="What a fine day")

    def to_requests(self, limits: Limits) -> list[PoolingRequest]:
        return self._requests("classify-", classify=True)

    def reply(
        self, results: Sequence[PooledPrompt], model: ServedModel, meter: RequestMeter
    ) -> _Json:
        data = JsonArray()
        for index, each in enumerate(results):
            label, probs = model.label_of(each.best_output), each.probabilities
            data.append({"index": index, "label": label, "probs": probs, "num_classes": len(probs)})
        return self._around(data, results, model.name_in_reply(self.model))


class EncodeBody(PoolingBody, SglangPromptFields, MediaDataFields):
    api: ClassVar[Api] = "embeddings"
    prompt_fields = ("text", "input_ids", "messages")
    model_config = example(*prompt_fields, text="The first text")
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "sampling_params": ({},),
        "audio_data": ([],),
        "is_cross_encoder_request": (False,),
        "log_metrics": (True,),
    }

    text: str | Items[str] | None = Field(None, description="Or send input_ids or messages.")
    input_ids: TokenIds | Items[TokenIds] | None = None
    dimensions: int | None = limited(_DIMENSIONS, 1)

    def to_requests(self, limits: Limits) -> list[PoolingRequest]:
        names, prompts = self._prompts()
        # SGLang's clients get rewards from /encode too.
        classify = self.api == "classify" or limits.labels > 0
        all_options = self.prompt_options(len(prompts), is_batch=self.holds_batch)
        all_media = self.media_of_prompts(len(prompts), is_batch=self.holds_batch)
        return [
            PoolingRequest(
                names=names,
                prompt=prompt,
                classify=classify,
                dimensions=self.dimensions,
                **options,
                **media,
            )
            for prompt, options, media in zip(prompts, all_options, all_media, strict=True)
        ]

    def reply(
        self, results: Sequence[PooledPrompt], model: ServedModel, meter: RequestMeter
    ) -> Any:
        if not self.holds_batch:
            return _encoded(results[0], meter)
        bodies = JsonArray()
        for each in results:
            bodies.append(_encoded(each, meter))
        return bodies.encoded()


class ClassifyBody(EncodeBody):
    api = "classify"


def _encoded(result: PooledPrompt, meter: RequestMeter) -> _Json:
    return {
        "embedding": result.vector,
        "meta_info": {
            "id": result.request.id,
            "finish_reason": {"type": "length", "length": 0},
            "prompt_tokens": result.prompt_tokens,
            "cached_tokens": result.pooled.cached_tokens,
            "weight_version": result.pooled.binding.weight_version,
            "worker": result.pooled.worker,
            "e2e_latency": meter.seconds,
        },
    }
