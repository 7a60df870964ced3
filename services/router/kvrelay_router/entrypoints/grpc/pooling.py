"""The protobuf messages of `Embed`, `Classify` and `Rerank`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_router.core.chat import Chat
from kvrelay_router.core.field_checks import check_size, invalid
from kvrelay_router.core.request import FieldNames, InferenceRequest, Prompt, new_request_id
from kvrelay_router.core.request_state import RequestKind, provenance_of
from kvrelay_router.core.rerank import MAX_DOCUMENTS, RerankRequest
from kvrelay_router.entrypoints.grpc.convert import read_text_prompt
from kvrelay_router.entrypoints.grpc.media import read_media
from kvrelay_router.entrypoints.grpc.options import read_truncation
from kvrelay_router.serving.pooling import MAX_POOLED_PROMPTS, PooledPrompt
from kvrelay_router.serving.rerank import Relevance
from kvrelay_router.serving.served_model import ServedModel

_NAMES = FieldNames("inputs", id="request_id", adapter="adapter")


def read_pooling(message: pb.EmbedRequest | pb.ClassifyRequest) -> list[InferenceRequest]:
    if not message.inputs:
        raise invalid("inputs", "must not be empty")
    check_size("inputs", message.inputs, MAX_POOLED_PROMPTS, "prompts")
    options, dimensions = _options(message), None
    if isinstance(message, pb.EmbedRequest) and message.HasField("dimensions"):
        dimensions = message.dimensions
    return [
        InferenceRequest(
            kind=RequestKind.POOL,
            names=_NAMES,
            prompt=_read_input(each),
            classify=isinstance(message, pb.ClassifyRequest),
            dimensions=dimensions,
            **options,
            **read_media(each, f"inputs[{index}]."),
        )
        for index, each in enumerate(message.inputs)
    ]


def read_rerank(message: pb.RerankRequest) -> RerankRequest:
    check_size("documents", message.documents, MAX_DOCUMENTS, "documents")  # before they are copied
    return RerankRequest(
        query_field="query",
        documents_field="documents",
        queries=[message.query],
        documents=list(message.documents),
        instruction=message.instruction,
        options={"names": replace(_NAMES, prompt="documents"), **_options(message)},
    )


def write_ranking(relevance: Relevance, top_n: int) -> pb.RerankResponse:
    results = [
        pb.RankedDocument(index=at, score=relevance.scores[at]) for at in relevance.best(top_n)
    ]
    return pb.RerankResponse(results=results, **_totals(relevance.prompts))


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


def _options(message: pb.EmbedRequest | pb.ClassifyRequest | pb.RerankRequest) -> dict[str, Any]:
    """As keyword arguments of `InferenceRequest`."""
    return {
        "id": message.request_id or new_request_id(),
        "model": message.model,
        "cache_salt": message.cache_salt,
        "adapter": message.adapter,
        "priority": message.priority,
        "truncation": read_truncation(message, "right"),
    }


def _read_input(message: pb.Input) -> Prompt:
    if message.HasField("input_ids"):
        return message.input_ids.ids
    _, prompt = read_text_prompt(message)
    return replace(prompt, opens_reply=False) if isinstance(prompt, Chat) else prompt


def _totals(results: Sequence[PooledPrompt]) -> dict[str, Any]:
    version, fingerprint = provenance_of(each.route for each in results)
    return {
        "request_id": results[0].request.id,
        "weight_version": version,
        "system_fingerprint": fingerprint,
        "usage": pb.Usage(
            prompt_tokens=sum(each.prompt_tokens for each in results),
            cached_tokens=sum(each.route.cached_tokens for each in results),
        ),
    }
