"""The requests and responses of `embed` and `classify`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from kvrelay.client.media import of_each_prompt
from kvrelay.client.options import ClassifyOptions, EmbedOptions, Inputs, Prompt, merged
from kvrelay.client.requests import blaming, generate_request, prompt_fields
from kvrelay.client.responses import read_rows, read_usage
from kvrelay.client.results import Classification, Classifications, Embeddings
from kvrelay.errors import InvalidRequest
from kvrelay.v1 import inference_pb2 as pb

Request = TypeVar("Request", pb.EmbedRequest, pb.ClassifyRequest)

_AS_IN_GENERATE = ("model", "request_id", "cache_salt", "adapter", "priority")


def embed_request(inputs: Inputs, options: Mapping[str, Any]) -> pb.EmbedRequest:
    stated = _stated("embed", options, EmbedOptions.__optional_keys__)
    with blaming("dimensions"):
        request = pb.EmbedRequest(dimensions=stated.pop("dimensions", None))
    return _filled(request, inputs, stated)


def classify_request(inputs: Inputs, options: Mapping[str, Any]) -> pb.ClassifyRequest:
    stated = _stated("classify", options, ClassifyOptions.__optional_keys__)
    return _filled(pb.ClassifyRequest(), inputs, stated)


def read_embeddings(response: pb.EmbedResponse) -> Embeddings:
    return Embeddings(vectors=read_rows(response.embeddings), **_about(response))


def read_classifications(response: pb.ClassifyResponse) -> Classifications:
    results = [
        Classification(
            label=each.label, scores=list(each.scores), probabilities=list(each.probabilities)
        )
        for each in response.results
    ]
    return Classifications(results=results, **_about(response))


def _stated(call: str, options: Mapping[str, Any], known: frozenset[str]) -> dict[str, Any]:
    if others := options.keys() - known:
        raise InvalidRequest(f"{call} has no option {min(others)}.", min(others))
    return dict(merged(options))


def _filled(request: Request, inputs: Inputs, options: Mapping[str, Any]) -> Request:
    is_batch = isinstance(inputs, Sequence) and not isinstance(inputs, str | bytes)
    is_batch = is_batch and all(isinstance(each, Sequence) for each in inputs)
    prompts = cast(Sequence[Prompt], inputs if is_batch else [inputs])
    all_options = of_each_prompt(options, len(prompts)) if is_batch else [options]
    for prompt, own in zip(prompts, all_options, strict=True):
        written = generate_request(prompt, own)
        kind = written.WhichOneof("prompt")
        if kind in (None, "input_embeds"):
            raise InvalidRequest("An input is text, token ids or messages.", "inputs")
        request.inputs.add(**prompt_fields(written))
        for name in _AS_IN_GENERATE:
            setattr(request, name, getattr(written, name))
    return request


def _about(response: pb.EmbedResponse | pb.ClassifyResponse) -> dict[str, Any]:
    usage = read_usage(response.usage)
    return {"rid": response.request_id, "usage": usage, "weight_version": response.weight_version}
