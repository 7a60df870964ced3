"""The protobuf messages of `Embed` and `Classify`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvrelay.text.chat import Chat
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_router.field_checks import check_size, invalid
from kvrelay_router.grpc_media import read_media
from kvrelay_router.grpc_messages import read_text_prompt, refuse_unknown_fields
from kvrelay_router.pooling import MAX_POOLED_PROMPTS, PooledPrompt, PoolingRequest
from kvrelay_router.request import FieldNames, Prompt, new_request_id
from kvrelay_router.served_model import ServedModel

_NAMES = FieldNames("inputs", id="request_id", adapter="adapter")


def read_pooling(message: pb.EmbedRequest | pb.ClassifyRequest) -> list[PoolingRequest]:
    refuse_unknown_fields(message)
    if not message.inputs:
        raise invalid("inputs", "must not be empty")
    check_size("inputs", message.inputs, MAX_POOLED_PROMPTS, "prompts")
    request_id, dimensions = message.request_id or new_request_id(), None
    if isinstance(message, pb.EmbedRequest) and message.HasField("dimensions"):
        dimensions = message.dimensions
    return [
        PoolingRequest(
            names=_NAMES,
            prompt=_read_input(each),
            id=request_id,
            model=message.model,
            cache_salt=message.cache_salt,
            adapter=message.adapter,
            priority=message.priority,
            classify=isinstance(message, pb.ClassifyRequest),
            dimensions=dimensions,
            **read_media(each, f"inputs[{index}]."),
        )
        for index, each in enumerate(message.inputs)
    ]


def write_embeddings(results: Sequence[PooledPrompt]) -> pb.EmbedResponse:
    embeddings = [pb.Vector(values=each.vector.tolist()) for each in results]
    return pb.EmbedResponse(embeddings=embeddings, **_totals(results))


def write_classes(results: Sequence[PooledPrompt], model: ServedModel) -> pb.ClassifyResponse:
    classes = [
        pb.Classification(
            scores=each.vector.tolist(),
            probabilities=each.probabilities.tolist(),
            label=model.label_of(each.best_output),
        )
        for each in results
    ]
    return pb.ClassifyResponse(results=classes, **_totals(results))


def _read_input(message: pb.Input) -> Prompt:
    if message.HasField("input_ids"):
        return message.input_ids.ids
    _, prompt = read_text_prompt(message)
    return replace(prompt, opens_reply=False) if isinstance(prompt, Chat) else prompt


def _totals(results: Sequence[PooledPrompt]) -> dict[str, Any]:
    return {
        "request_id": results[0].request.id,
        "weight_version": results[0].pooled.binding.weight_version,
        "usage": pb.Usage(
            prompt_tokens=sum(each.prompt_tokens for each in results),
            cached_tokens=sum(each.pooled.cached_tokens for each in results),
        ),
    }
