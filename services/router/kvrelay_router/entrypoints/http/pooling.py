"""The pooling routes: `/v1/embeddings`, `/v1/classify`, `/encode` and `/classify`."""

import base64
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvrelay_router.core.chat import Chat
from kvrelay_router.core.cluster import ModelLimits
from kvrelay_router.core.field_checks import check_size
from kvrelay_router.core.request import MAX_MESSAGES, FieldNames, InferenceRequest, Prompt
from kvrelay_router.core.request_state import RequestKind
from kvrelay_router.core.truncation import ALL_THAT_FIT, Side, Truncation
from kvrelay_router.entrypoints.http import schemas
from kvrelay_router.entrypoints.http.fields import (
    Fields,
    Items,
    MediaDataFields,
    MediaOptionFields,
    OpenAIPromptFields,
    SglangPromptFields,
    TokenIds,
    example,
    limited,
    listed_prompts,
)
from kvrelay_router.entrypoints.http.handler import PromptBody, PromptRoute, ResponseWriter
from kvrelay_router.entrypoints.http.openai.replies import provenance_fields, usage_fields
from kvrelay_router.entrypoints.http.openai.requests import ChatMessage, to_messages
from kvrelay_router.entrypoints.http.serialization import JsonArray
from kvrelay_router.runtime.offload import offload
from kvrelay_router.runtime.request_memory import reading_seconds
from kvrelay_router.serving.engine import ServingEngine
from kvrelay_router.serving.metrics import Api, RequestMeter
from kvrelay_router.serving.pooling import MAX_POOLED_PROMPTS, PooledPrompt, serializing_seconds
from kvrelay_router.serving.served_model import ServedModel

_Json = dict[str, Any]
_Conversation = Annotated[Items[ChatMessage], Field(max_length=MAX_MESSAGES)]
_OF_MESSAGES = ("chat_template_kwargs", "add_generation_prompt")
_DIMENSIONS = "Keep this many leading values, and then normalize."


class TruncationFields(Fields):
    truncate_prompt_tokens: int | None = limited(
        "Cut a longer prompt to this many tokens. -1 is the context length.", ALL_THAT_FIT
    )
    truncation_side: Side | None = Field(None, description="The end that is cut. Default: right.")

    @property
    def truncation(self) -> Truncation | None:
        kept = self.truncate_prompt_tokens
        return None if kept is None else Truncation(kept, self.truncation_side or "right")


class PoolingBody(PromptBody, TruncationFields):
    prompt_fields: ClassVar[tuple[str, ...]]

    messages: _Conversation | Items[_Conversation] | None = Field(
        None, description="A conversation, or a list of them, for the model's chat template."
    )
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = Field(
        None, description="Open the assistant's turn after the messages. Default: false."
    )

    @abstractmethod
    def to_requests(self, limits: ModelLimits) -> list[InferenceRequest]:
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
        self.refuse_unless(field == "messages", _OF_MESSAGES, "messages")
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

    def _requests(self, id_prefix: str, **asked: Any) -> list[InferenceRequest]:
        names, prompts = self._prompts()
        options = self.prompt_options(id_prefix) | asked
        options["media_options"] = self.media_options or {}
        options["truncation"] = self.truncation
        return [
            InferenceRequest(kind=RequestKind.POOL, names=names, prompt=prompt, **options)
            for prompt in prompts
        ]


class EmbeddingsBody(_OpenAIPooling):
    api = "embeddings"
    model_config = example("input", "messages", input=["The first text", "The second"])

    encoding_format: Literal["float", "base64"] | None = Field(
        None, description="base64 is little-endian float32."
    )
    dimensions: int | None = limited(_DIMENSIONS, 1)

    def to_requests(self, limits: ModelLimits) -> list[InferenceRequest]:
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
        return reply_envelope(results, model.name_in_reply(self.model), data=data.encoded())


class LabelsBody(_OpenAIPooling):
    api = "classify"
    model_config = example("input", "messages", input="What a fine day")

    def to_requests(self, limits: ModelLimits) -> list[InferenceRequest]:
        return self._requests("classify-", classify=True)

    def reply(
        self, results: Sequence[PooledPrompt], model: ServedModel, meter: RequestMeter
    ) -> _Json:
        data = JsonArray()
        for index, each in enumerate(results):
            label, probs = model.label_of(each.best_output), each.probabilities
            data.append({"index": index, "label": label, "probs": probs, "num_classes": len(probs)})
        return reply_envelope(results, model.name_in_reply(self.model), data=data.encoded())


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

    def to_requests(self, limits: ModelLimits) -> list[InferenceRequest]:
        names, prompts = self._prompts()
        # SGLang's clients get rewards from /encode too.
        classify = self.api == "classify" or limits.labels > 0
        all_options = self.prompt_options(len(prompts), is_batch=self.holds_batch)
        all_media = self.media_of_prompts(len(prompts), is_batch=self.holds_batch)
        return [
            InferenceRequest(
                kind=RequestKind.POOL,
                names=names,
                prompt=prompt,
                classify=classify,
                dimensions=self.dimensions,
                truncation=self.truncation,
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


class PoolingRoute(PromptRoute):
    tag = "embeddings"
    can_stream = False

    async def run(
        self, body: PoolingBody, engine: ServingEngine, meter: RequestMeter, writer: ResponseWriter
    ) -> bytes:
        read = partial(body.to_requests, engine.cluster.limits())
        requests = await offload(read, reading_seconds())
        results = await engine.pool(requests, meter)
        reply = partial(body.reply, results, engine.model, meter)
        return await writer.json(reply, serializing_seconds(results))


ROUTES = [
    PoolingRoute(
        "/v1/embeddings", "Embed prompts (OpenAI)", EmbeddingsBody, schemas.EmbeddingResponse
    ),
    PoolingRoute("/v1/classify", "Label prompts (SGLang)", LabelsBody, schemas.Labels),
    PoolingRoute("/encode", "Embed prompts, or score them (SGLang)", EncodeBody, schemas.Encoded),
    PoolingRoute(
        "/classify", "Score prompts, or give rewards (SGLang)", ClassifyBody, schemas.Encoded
    ),
]


def reply_envelope(results: Sequence[PooledPrompt], model_name: str, /, **content: Any) -> _Json:
    tokens = sum(each.prompt_tokens for each in results)
    cached = sum(each.route.cached_tokens for each in results)
    return {
        "id": results[0].request.id,
        "object": "list",
        "created": int(time.time()),
        "model": model_name,
        **content,
        "usage": usage_fields(tokens, 0, cached),
        **provenance_fields([each.route for each in results]),
    }


def _encoded(result: PooledPrompt, meter: RequestMeter) -> _Json:
    return {"embedding": result.vector, "meta_info": meta_info(result, meter)}


def meta_info(result: PooledPrompt, meter: RequestMeter) -> _Json:
    return {
        "id": result.request.id,
        "finish_reason": {"type": "length", "length": 0},
        "prompt_tokens": result.prompt_tokens,
        "cached_tokens": result.route.cached_tokens,
        "weight_version": result.route.weight_version,
        "system_fingerprint": result.route.system_fingerprint,
        "worker": result.route.decode_worker,
        "e2e_latency": meter.seconds,
    }
