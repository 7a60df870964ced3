"""SGLang's routes between text and token ids."""

import asyncio
from typing import Any

from fastapi import APIRouter
from pydantic import Field, field_validator
from starlette.requests import Request
from starlette.responses import Response

from kvrelay_router.generation import Generations
from kvrelay_router.http import reply_shapes
from kvrelay_router.http.body import (
    Fields,
    Items,
    TokenIds,
    example,
    is_batch,
    listed_prompts,
    read_body,
)
from kvrelay_router.http.chat_fields import ChatFields, ChatMessage
from kvrelay_router.http.errors import json_response
from kvrelay_router.http.exchange import unless_hung_up
from kvrelay_router.http.openapi import described
from kvrelay_router.request import MAX_MESSAGES, FieldNames, TokenizeRequest, longest_sequence
from kvrelay_router.terms import adapter_in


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


def token_routes(generations: Generations) -> APIRouter:
    routes = APIRouter(tags=["tokens"])
    cluster = generations.cluster

    def check_model(name: str | None) -> None:
        adapter_in(name, generations.model, cluster.catalogue().adapters)

    @routes.post("/v1/tokenize", **described(TokenizeBody, reply_shapes.Tokenized))
    @routes.post("/tokenize", **described(TokenizeBody, reply_shapes.Tokenized))
    async def tokenize(request: Request) -> Response:
        """The token ids that a prompt, a list of prompts or a conversation would run as."""
        body = await read_body(request, TokenizeBody, cluster)
        check_model(body.model)
        field, prompt = body.only_one_of("prompt", "messages")
        body.refuse_unless(field == "messages", ChatFields.model_fields, "messages")
        prompts: Any = [body.to_chat()] if field == "messages" else listed_prompts(field, prompt)
        adds, tokens = body.add_special_tokens is not False, []
        for each in prompts:
            asked = TokenizeRequest(
                names=FieldNames(field), prompt=each or "", media_options=body.media_options or {}
            )
            work = generations.tokens_of(asked, add_special_tokens=adds)
            tokens.append(await (unless_hung_up(work, request.receive) if asked.sources else work))
            await asyncio.sleep(0)  # short prompts are tokenized on the loop
        is_list = field == "prompt" and is_batch(prompt)
        return json_response(
            {
                "tokens": tokens if is_list else tokens[0],
                "count": list(map(len, tokens)) if is_list else len(tokens[0]),
                "max_model_len": longest_sequence(cluster.limits()),
            }
        )

    @routes.post("/v1/detokenize", **described(DetokenizeBody, reply_shapes.Detokenized))
    @routes.post("/detokenize", **described(DetokenizeBody, reply_shapes.Detokenized))
    async def detokenize(request: Request) -> Response:
        """The text of some token ids, or of each list of them."""
        body = await read_body(request, DetokenizeBody, cluster)
        check_model(body.model)
        lists: Any = listed_prompts("tokens", body.tokens)
        keeps = body.skip_special_tokens is False
        texts = [await generations.detokenize(each, "tokens", keeps) for each in lists]
        return json_response({"text": texts if is_batch(body.tokens) else texts[0]})

    return routes
