"""The requests and responses of `embed`, `classify` and `rerank`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from kvrelay.client.media import options_per_prompt
from kvrelay.client.options import (
    ClassifyOptions,
    EmbedOptions,
    Inputs,
    Prompt,
    RerankOptions,
    merge_options,
)
from kvrelay.client.requests import generate_request, invalid_argument, prompt_fields
from kvrelay.client.responses import read_rows, read_usage
from kvrelay.client.results import (
    Classification,
    Classifications,
    Embeddings,
    RankedDocument,
    Ranking,
)
from kvrelay.errors import InvalidRequest
from kvrelay.v1 import inference_pb2 as pb

Request = TypeVar("Request", pb.EmbedRequest, pb.ClassifyRequest)

_AS_IN_GENERATE = (
    *("model", "request_id", "cache_salt", "adapter", "priority"),
    *("truncate_prompt_tokens", "truncation_side"),
)


def embed_request(inputs: Inputs, options: Mapping[str, Any]) -> pb.EmbedRequest:
    given = _checked_options("embed", options, EmbedOptions.__optional_keys__)
    with invalid_argument("dimensions"):
        request = pb.EmbedRequest(dimensions=given.pop("dimensions", None))
    return _with_inputs(request, inputs, given)


def classify_request(inputs: Inputs, options: Mapping[str, Any]) -> pb.ClassifyRequest:
    given = _checked_options("classify", options, ClassifyOptions.__optional_keys__)
    return _with_inputs(pb.ClassifyRequest(), inputs, given)


def rerank_request(
    query: str,
    documents: Sequence[str],
    instruction: str | None,
    top_n: int | None,
    options: Mapping[str, Any],
) -> pb.RerankRequest:
    given = _checked_options("rerank", options, RerankOptions.__optional_keys__)
    request = pb.RerankRequest()
    listed = [documents] if isinstance(documents, str) else documents
    own: dict[str, Any] = {
        "query": query,
        "documents": listed,
        "instruction": instruction,
        "top_n": top_n,
    }
    for name, value in own.items():
        with invalid_argument(name):
            request.MergeFrom(pb.RerankRequest(**{name: value}))
    _copy_options(generate_request("", given), request)
    return request


def read_ranking(response: pb.RerankResponse) -> Ranking:
    results = [RankedDocument(index=each.index, score=each.score) for each in response.results]
    return Ranking(results=results, **_common_fields(response))


def read_embeddings(response: pb.EmbedResponse) -> Embeddings:
    return Embeddings(vectors=read_rows(response.embeddings), **_common_fields(response))


def read_classifications(response: pb.ClassifyResponse) -> Classifications:
    results = [
        Classification(
            label=each.label, scores=list(each.scores), probabilities=list(each.probabilities)
        )
        for each in response.results
    ]
    return Classifications(results=results, **_common_fields(response))


def _checked_options(
    call: str, options: Mapping[str, Any], known: frozenset[str]
) -> dict[str, Any]:
    if others := options.keys() - known:
        raise InvalidRequest(f"{call} has no option {min(others)}.", min(others))
    return dict(merge_options(options))


def _with_inputs(request: Request, inputs: Inputs, options: Mapping[str, Any]) -> Request:
    is_batch = isinstance(inputs, Sequence) and not isinstance(inputs, str | bytes)
    is_batch = is_batch and all(isinstance(each, Sequence) for each in inputs)
    prompts = cast(Sequence[Prompt], inputs if is_batch else [inputs])
    all_options = options_per_prompt(options, len(prompts)) if is_batch else [options]
    for index, (prompt, own) in enumerate(zip(prompts, all_options, strict=True)):
        try:
            converted = generate_request(prompt, own)
            if converted.WhichOneof("prompt") in (None, "input_embeds"):
                raise InvalidRequest("An input is text, token ids or messages.", "inputs")
        except InvalidRequest as error:
            if len(prompts) == 1:
                raise
            raise InvalidRequest(f"Input {index}: {error.message}", error.param) from None
        request.inputs.add(**prompt_fields(converted))
        _copy_options(converted, request)
    return request


def _copy_options(source: pb.GenerateRequest, request: Request | pb.RerankRequest) -> None:
    for field, value in source.ListFields():
        if field.name in _AS_IN_GENERATE:
            setattr(request, field.name, value)


def _common_fields(
    response: pb.EmbedResponse | pb.ClassifyResponse | pb.RerankResponse,
) -> dict[str, Any]:
    return {
        "rid": response.request_id,
        "usage": read_usage(response.usage),
        "weight_version": response.weight_version,
        "system_fingerprint": response.system_fingerprint,
    }
