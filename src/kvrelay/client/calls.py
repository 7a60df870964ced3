"""Each call of the API, described once. The two clients differ only in how they wait."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc

from kvrelay.client import pooling, requests, responses
from kvrelay.client.connection import Connection
from kvrelay.client.media import options_per_prompt
from kvrelay.client.options import Inputs, Options, Prompt, merge_options
from kvrelay.client.results import Classifications, Embeddings, ModelInfo, Ranking, Worker
from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.security.bearer import Metadata
from kvrelay.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc

DEFAULT_TARGET = "127.0.0.1:30001"
DEFAULT_TIMEOUT = 3600.0  # as the router's --request-timeout

Result = TypeVar("Result")


@dataclass(frozen=True)
class UnaryCall(Generic[Result]):
    start: Callable[[], Any]  # gives the response or, on an asyncio channel, an awaitable of it
    read: Callable[[Any], Result]


def checked_target(target: str) -> str:
    if target.startswith(("http://", "https://")):
        raise SetupError(f"{target} is a URL: pass the host and gRPC port, as in {DEFAULT_TARGET}.")
    return target


class Calls:
    def __init__(
        self, channel: grpc.Channel | grpc.aio.Channel, connection: Connection, timeout: float
    ) -> None:
        self._inference = inference_pb2_grpc.InferenceStub(channel)
        self._admin = admin_pb2_grpc.AdminStub(channel)
        self._timeout = timeout
        self._user_call = functools.partial(self._bind, connection.user_metadata)
        self._admin_call = functools.partial(self._bind, connection.admin_metadata)

    def start_generating(self, prompt: Prompt, n: int, options: Options) -> Any:
        request = requests.generate_request(prompt, options, n)
        return self._user_call(self._inference.Generate, request, options.get("timeout"))()

    def embed(self, inputs: Inputs, options: Mapping[str, Any]) -> UnaryCall[Embeddings]:
        request = pooling.embed_request(inputs, options)
        start = self._user_call(self._inference.Embed, request, options.get("timeout"))
        return UnaryCall(start, pooling.read_embeddings)

    def classify(self, inputs: Inputs, options: Mapping[str, Any]) -> UnaryCall[Classifications]:
        request = pooling.classify_request(inputs, options)
        start = self._user_call(self._inference.Classify, request, options.get("timeout"))
        return UnaryCall(start, pooling.read_classifications)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        instruction: str | None,
        top_n: int | None,
        options: Mapping[str, Any],
    ) -> UnaryCall[Ranking]:
        request = pooling.rerank_request(query, documents, instruction, top_n, options)
        start = self._user_call(self._inference.Rerank, request, options.get("timeout"))
        return UnaryCall(start, pooling.read_ranking)

    def abort(self, rid: str | None, abort_all: bool, timeout: float | None) -> UnaryCall[None]:
        if bool(rid) == bool(abort_all):
            raise InvalidRequest("Give either a rid or abort_all=True.", "rid")
        with requests.invalid_argument("rid"):
            abort = inference_pb2.AbortRequest
            request = abort(request_id=rid) if rid else abort(all=True)
        return UnaryCall(self._user_call(self._inference.Abort, request, timeout), lambda _: None)

    def tokenize(self, prompt: Prompt, options: Mapping[str, Any]) -> UnaryCall[list[int]]:
        request = requests.tokenize_request(prompt, merge_options(options))
        start = self._user_call(self._inference.Tokenize, request, options.get("timeout"))
        return UnaryCall(start, lambda response: list(response.token_ids))

    def detokenize(
        self, token_ids: Sequence[int], skip_special_tokens: bool, timeout: float | None
    ) -> UnaryCall[str]:
        with requests.invalid_argument("token_ids"):
            request = inference_pb2.DetokenizeRequest(
                token_ids=token_ids, keep_special_tokens=not skip_special_tokens
            )
        start = self._user_call(self._inference.Detokenize, request, timeout)
        return UnaryCall(start, lambda response: str(response.text))

    def model_info(self, timeout: float | None) -> UnaryCall[ModelInfo]:
        request = inference_pb2.GetModelInfoRequest()
        start = self._user_call(self._inference.GetModelInfo, request, timeout)
        return UnaryCall(start, responses.read_model_info)

    def server_info(self, timeout: float | None) -> UnaryCall[dict[str, Any]]:
        request = inference_pb2.GetServerInfoRequest()
        start = self._user_call(self._inference.GetServerInfo, request, timeout)
        return UnaryCall(start, responses.read_server_info)

    def workers(self, timeout: float | None) -> UnaryCall[list[Worker]]:
        start = self._user_call(self._admin.ListWorkers, admin_pb2.ListWorkersRequest(), timeout)
        return UnaryCall(start, responses.read_workers)

    def flush_cache(self, timeout: float | None) -> UnaryCall[None]:
        start = self._admin_call(self._admin.FlushCache, admin_pb2.FlushCacheRequest(), timeout)
        return UnaryCall(start, lambda _: None)

    def update_weights(
        self,
        model_path: str | os.PathLike[str],
        revision: str | None,
        weight_version: str | None,
        timeout: float | None,
        abort_all_requests: bool,
    ) -> UnaryCall[str]:
        with requests.invalid_argument("model_path, revision or weight_version"):
            request = admin_pb2.UpdateWeightsRequest(
                model_path=os.fspath(model_path),
                revision=revision,
                weight_version=weight_version,
                abort_all_requests=abort_all_requests,
            )
        start = self._admin_call(self._admin.UpdateWeights, request, timeout)
        return UnaryCall(start, lambda response: str(response.weight_version))

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], timeout: float | None
    ) -> UnaryCall[dict[str, str]]:
        with requests.invalid_argument("lora_name or lora_path"):
            request = admin_pb2.LoadAdapterRequest(name=name, path=os.fspath(path))
        start = self._admin_call(self._admin.LoadAdapter, request, timeout)
        return UnaryCall(start, lambda response: dict(response.adapters))

    def unload_adapter(self, name: str, timeout: float | None) -> UnaryCall[dict[str, str]]:
        with requests.invalid_argument("lora_name"):
            request = admin_pb2.UnloadAdapterRequest(name=name)
        start = self._admin_call(self._admin.UnloadAdapter, request, timeout)
        return UnaryCall(start, lambda response: dict(response.adapters))

    def start_profile(
        self,
        output_dir: str | os.PathLike[str],
        num_steps: int | None,
        record_shapes: bool,
        timeout: float | None,
    ) -> UnaryCall[None]:
        with requests.invalid_argument("num_steps"):
            request = admin_pb2.StartProfileRequest(
                output_dir=str(output_dir), num_steps=num_steps, record_shapes=record_shapes
            )
        start = self._admin_call(self._admin.StartProfile, request, timeout)
        return UnaryCall(start, lambda _: None)

    def stop_profile(self, timeout: float | None) -> UnaryCall[dict[str, str]]:
        start = self._admin_call(self._admin.StopProfile, admin_pb2.StopProfileRequest(), timeout)
        return UnaryCall(start, lambda response: dict(response.traces))

    def timeout_of(self, options: Options) -> float:
        timeout = options.get("timeout")
        return self._timeout if timeout is None else timeout

    def _bind(
        self, metadata: Metadata, method: Any, request: Any, timeout: float | None
    ) -> Callable[[], Any]:
        seconds = self._timeout if timeout is None else timeout
        return functools.partial(method, request, timeout=seconds, metadata=metadata)


def scoring_options(options: Mapping[str, Any]) -> Options:
    """The options of a request that only reads its prompt."""
    return merge_options({"logprob_start_len": 0}, options, {"max_new_tokens": 0})


def batch_items(
    prompts: Sequence[Prompt], each: Options | Sequence[Options] | None, shared: Options
) -> list[tuple[Prompt, Options]]:
    if isinstance(prompts, str):
        raise InvalidRequest("prompts must be a list of prompts, not one text.", "prompts")
    if not isinstance(each, Sequence):
        shared, each = merge_options(shared, each), [{}] * len(prompts)
    if len(each) != len(prompts):
        raise InvalidRequest(
            f"There are {len(prompts)} prompts but {len(each)} sampling_params.", "sampling_params"
        )
    layers = zip(prompts, options_per_prompt(shared, len(prompts)), each, strict=True)
    return [(prompt, merge_options(common, own)) for prompt, common, own in layers]
