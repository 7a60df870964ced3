"""SGLang's routes between text and token ids."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import orjson
from fastapi import APIRouter
from pydantic import Field, field_validator
from starlette.requests import Request
from starlette.responses import Response

from kvrelay_router.core.request import MAX_MESSAGES, FieldNames, InferenceRequest
from kvrelay_router.core.request_state import RequestKind
from kvrelay_router.entrypoints.http import schemas
from kvrelay_router.entrypoints.http.body.reader import read_body
from kvrelay_router.entrypoints.http.fields import (
    Fields,
    Items,
    TokenIds,
    example,
    is_batch,
    listed_prompts,
)
from kvrelay_router.entrypoints.http.handler import unless_disconnected
from kvrelay_router.entrypoints.http.openai.requests import ChatFields, ChatMessage
from kvrelay_router.entrypoints.http.openapi import described
from kvrelay_router.entrypoints.http.serialization import json_response
from kvrelay_router.runtime.offload import offload, yield_gil
from kvrelay_router.runtime.request_memory import reading_seconds
from kvrelay_router.serving.engine import ServingEngine

_IDS_AT_ONCE = 2**16
_SECONDS_PER_ITEM = 2e-8  # to write an id or a character


class TokenizeBody(ChatFields):
    model_config = example("prompt", "messages", prompt="The capital of France is")

    model: str | None = None
    prompt: str | Items[str] | None = Field(None, description="Or send messages.")
    messages: Items[ChatMessage] = Field([], max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = Field(None, description="To a prompt. Default: true.")

    @field_validator("messages", mode="before")
    @classmethod
    def _null_is_none_sent(cls, messages: Any) -> Any:
        return [] if messages is None else messages


class DetokenizeBody(Fields):
    model_config = example(tokens=[504, 3575])

    model: str | None = None
    tokens: TokenIds | Items[TokenIds]
    skip_special_tokens: bool | None = Field(None, description="Default: true.")


def token_routes(engine: ServingEngine) -> APIRouter:
    routes = APIRouter(tags=["tokens"])
    cluster = engine.cluster

    def check_model(name: str | None) -> None:
        engine.model.adapter_in(name, cluster.catalog().adapters)

    @routes.post("/v1/tokenize", **described(TokenizeBody, schemas.Tokenized))
    @routes.post("/tokenize", **described(TokenizeBody, schemas.Tokenized))
    async def tokenize(request: Request) -> Response:
        """The token ids that a prompt, a list of prompts or a conversation would run as."""
        body = await read_body(request, TokenizeBody, cluster)
        check_model(body.model)
        field, prompt = body.only_one_of("prompt", "messages")
        body.refuse_unless(field == "messages", ChatFields.model_fields, "messages")
        prompts: Any
        if field == "messages":
            prompts = [await offload(body.to_chat, reading_seconds())]
        else:
            prompts = listed_prompts(field, prompt)
        add_special, tokens = body.add_special_tokens is not False, []
        for each in prompts:
            asked = InferenceRequest(
                kind=RequestKind.TOKENIZE,
                names=FieldNames(field),
                prompt=each or "",
                media_options=body.media_options or {},
                add_special_tokens=add_special,
            )
            work = engine.tokenize(asked)
            tokens.append(
                await (unless_disconnected(work, request.receive) if asked.sources else work)
            )
            await asyncio.sleep(0)  # short prompts are tokenized on the loop
        is_list = field == "prompt" and is_batch(prompt)
        write = partial(_tokens_response, tokens, is_list, cluster.limits().max_length)
        return await offload(write, sum(map(len, tokens)) * _SECONDS_PER_ITEM)

    @routes.post("/v1/detokenize", **described(DetokenizeBody, schemas.Detokenized))
    @routes.post("/detokenize", **described(DetokenizeBody, schemas.Detokenized))
    async def detokenize(request: Request) -> Response:
        """The text of some token ids, or of each list of them."""
        body = await read_body(request, DetokenizeBody, cluster)
        check_model(body.model)
        lists: Any = listed_prompts("tokens", body.tokens)
        keep_special = body.skip_special_tokens is False
        texts = []
        for each in lists:
            texts.append(await engine.detokenize(each, "tokens", keep_special))
            await asyncio.sleep(0)  # short lists are decoded on the loop
        write = partial(_texts_response, texts, is_batch(body.tokens))
        return await offload(write, sum(map(len, texts)) * _SECONDS_PER_ITEM)

    return routes


def _tokens_response(tokens: Sequence[Sequence[int]], is_list: bool, longest: int) -> Response:
    arrays = [_ids_as_json(each) for each in tokens]
    return json_response(
        {
            "tokens": arrays if is_list else arrays[0],
            "count": list(map(len, tokens)) if is_list else len(tokens[0]),
            "max_model_len": longest,
        }
    )


def _ids_as_json(token_ids: Sequence[int]) -> orjson.Fragment:
    slices = []
    for start in range(0, len(token_ids), _IDS_AT_ONCE):
        slices.append(orjson.dumps(token_ids[start : start + _IDS_AT_ONCE])[1:-1])
        yield_gil()
    return orjson.Fragment(b"[%b]" % b",".join(slices))


def _texts_response(texts: Sequence[str], is_list: bool) -> Response:
    encoded = []
    for text in texts:
        encoded.append(orjson.Fragment(orjson.dumps(text)))
        yield_gil()
    return json_response({"text": encoded if is_list else encoded[0]})
