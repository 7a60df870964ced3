"""Each call of the API, described once. The two clients differ only in how they wait."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc

from kvrelay.client import requests, responses
from kvrelay.client.options import Options, Prompt, merged
from kvrelay.client.results import ModelInfo, Worker
from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc

DEFAULT_TARGET = "127.0.0.1:30001"
DEFAULT_TIMEOUT = 3600.0  # as the router's --request-timeout
CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 1 << 30),  # a long prompt's logprobs are one message
    # A router that was down must not stay out of reach for gRPC's usual two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]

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
    def __init__(self, channel: grpc.Channel | grpc.aio.Channel, timeout: float) -> None:
        self._inference = inference_pb2_grpc.InferenceStub(channel)
        self._admin = admin_pb2_grpc.AdminStub(channel)
        self._timeout = timeout

    def start_generating(self, prompt: Prompt, n: int, options: Options) -> Any:
        request = requests.generate_request(prompt, options, n)
        return self._inference.Generate(request, timeout=self._seconds(options.get("timeout")))

    def tokenize(self, prompt: Prompt, options: Mapping[str, Any]) -> UnaryCall[list[int]]:
        request = requests.tokenize_request(prompt, merged(options))
        start = self._bind(self._inference.Tokenize, request, options.get("timeout"))
        return UnaryCall(start, lambda response: list(response.token_ids))

    def model_info(self, timeout: float | None) -> UnaryCall[ModelInfo]:
        request = inference_pb2.GetModelInfoRequest()
        start = self._bind(self._inference.GetModelInfo, request, timeout)
        return UnaryCall(start, responses.read_model_info)

    def workers(self, timeout: float | None) -> UnaryCall[list[Worker]]:
        start = self._bind(self._admin.ListWorkers, admin_pb2.ListWorkersRequest(), timeout)
        return UnaryCall(start, responses.read_workers)

    def flush_cache(self, timeout: float | None) -> UnaryCall[None]:
        start = self._bind(self._admin.FlushCache, admin_pb2.FlushCacheRequest(), timeout)
        return UnaryCall(start, lambda _: None)

    def start_profile(
        self,
        output_dir: str | os.PathLike[str],
        num_steps: int | None,
        record_shapes: bool,
        timeout: float | None,
    ) -> UnaryCall[None]:
        with requests.blaming("num_steps"):
            request = admin_pb2.StartProfileRequest(
                output_dir=str(output_dir), num_steps=num_steps, record_shapes=record_shapes
            )
        return UnaryCall(self._bind(self._admin.StartProfile, request, timeout), lambda _: None)

    def stop_profile(self, timeout: float | None) -> UnaryCall[dict[str, str]]:
        start = self._bind(self._admin.StopProfile, admin_pb2.StopProfileRequest(), timeout)
        return UnaryCall(start, lambda response: dict(response.traces))

    def _bind(self, method: Any, request: Any, timeout: float | None) -> Callable[[], Any]:
        return functools.partial(method, request, timeout=self._seconds(timeout))

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else timeout


def scoring(options: Mapping[str, Any]) -> Options:
    """The options of a request that only reads its prompt."""
    return merged({"logprob_start_len": 0}, options, {"max_new_tokens": 0})


def batch_items(
    prompts: Sequence[Prompt], each: Options | Sequence[Options] | None, shared: Options
) -> list[tuple[Prompt, Options]]:
    if isinstance(prompts, str):
        raise InvalidRequest("prompts must be a list of prompts, not one text.", "prompts")
    if not isinstance(each, Sequence):
        return [(prompt, merged(shared, each)) for prompt in prompts]
    if len(each) != len(prompts):
        raise InvalidRequest(
            f"There are {len(prompts)} prompts but {len(each)} sampling_params.", "sampling_params"
        )
    return [(prompt, merged(shared, own)) for prompt, own in zip(prompts, each, strict=True)]
