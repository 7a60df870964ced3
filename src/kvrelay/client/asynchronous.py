"""The asyncio client."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Sequence
from typing import Any, Self, Unpack

import grpc

from kvrelay.client import batches, calls, responses
from kvrelay.client.batches import DEFAULT_CONCURRENCY
from kvrelay.client.connection import Connection, Credentials
from kvrelay.client.options import (
    ClassifyOptions,
    EmbedOptions,
    Inputs,
    Messages,
    Options,
    Prompt,
    PromptOptions,
    RerankOptions,
    ScoreOptions,
    merge_options,
)
from kvrelay.client.results import (
    Classifications,
    Completion,
    Embeddings,
    ModelInfo,
    PromptLogprobs,
    Ranking,
    Worker,
)
from kvrelay.errors import Aborted


class AsyncStream:
    """The parts of an answer, as they arrive. Closing or dropping it stops the work."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Completion:
        try:
            response = await _outcome(self._call.read())
        except Aborted:
            if self._closed:
                raise StopAsyncIteration from None
            raise
        if response is grpc.aio.EOF:
            raise StopAsyncIteration
        return responses.read_part(response)

    async def aclose(self) -> None:
        self._closed = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        self._call.cancel()  # unlike a blocking call, this one is kept alive by gRPC itself


class AsyncClient:
    """`Client` for asyncio, with the same methods. It belongs to the loop that first uses it.

    Cancelling a task stops the work that it waits for.
    """

    def __init__(
        self,
        target: str = calls.DEFAULT_TARGET,
        *,
        timeout: float = calls.DEFAULT_TIMEOUT,
        **credentials: Unpack[Credentials],
    ) -> None:
        self.target = calls.checked_target(target)
        self._timeout = timeout
        self._connection = Connection(target, credentials)
        self._channel: grpc.aio.Channel | None = None

    @functools.cached_property
    def _calls(self) -> calls.Calls:
        # Made lazily: a channel is tied to the event loop that is running when it is created.
        self._channel = self._connection.asyncio_channel()
        return calls.Calls(self._channel, self._connection, self._timeout)

    async def generate(
        self, prompt: Prompt, sampling_params: Options | None = None, **options: Unpack[Options]
    ) -> Completion:
        return (await self.sample(prompt, sampling_params, n=1, **options))[0]

    async def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        return await self.generate(messages, **options)

    async def sample(
        self,
        prompt: Prompt,
        sampling_params: Options | None = None,
        *,
        n: int,
        **options: Unpack[Options],
    ) -> list[Completion]:
        async with self.stream(prompt, sampling_params, n=n, **options) as parts:
            return responses.join_answers([part async for part in parts])

    def stream(
        self,
        prompt: Prompt,
        sampling_params: Options | None = None,
        *,
        n: int = 1,
        **options: Unpack[Options],
    ) -> AsyncStream:
        call = self._calls.start_generating(prompt, n, merge_options(options, sampling_params))
        return AsyncStream(call)

    async def generate_batch(
        self,
        prompts: Sequence[Prompt],
        sampling_params: Options | Sequence[Options] | None = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        **options: Unpack[Options],
    ) -> list[Completion]:
        async def generate(item: tuple[Prompt, Options]) -> Completion:
            prompt, given = item
            return await batches.retry_in_task(
                lambda timeout: self.generate(prompt, {**given, "timeout": timeout}),
                self._calls.timeout_of(given),
            )

        items = calls.batch_items(prompts, sampling_params, options)
        return await batches.run_in_tasks(generate, items, concurrency, "Prompt")

    async def score(self, prompt: Prompt, **options: Unpack[ScoreOptions]) -> PromptLogprobs:
        return responses.prompt_logprobs_of(
            await self.generate(prompt, calls.scoring_options(options))
        )

    async def embed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> Embeddings:
        return await _wait_for(self._calls.embed(inputs, options))

    async def classify(self, inputs: Inputs, **options: Unpack[ClassifyOptions]) -> Classifications:
        return await _wait_for(self._calls.classify(inputs, options))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str | None = None,
        top_n: int | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        return await _wait_for(self._calls.rerank(query, documents, instruction, top_n, options))

    async def abort(
        self, rid: str | None = None, *, abort_all: bool = False, timeout: float | None = None
    ) -> None:
        await _wait_for(self._calls.abort(rid, abort_all, timeout))

    async def tokenize(self, prompt: str | Messages, **options: Unpack[PromptOptions]) -> list[int]:
        return await _wait_for(self._calls.tokenize(prompt, options))

    async def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = True,
        timeout: float | None = None,
    ) -> str:
        return await _wait_for(self._calls.detokenize(token_ids, skip_special_tokens, timeout))

    async def server_info(self, *, timeout: float | None = None) -> dict[str, Any]:
        return await _wait_for(self._calls.server_info(timeout))

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        return await _wait_for(self._calls.model_info(timeout))

    async def workers(self, *, timeout: float | None = None) -> list[Worker]:
        return await _wait_for(self._calls.workers(timeout))

    async def flush_cache(self, *, timeout: float | None = None) -> None:
        await _wait_for(self._calls.flush_cache(timeout))

    async def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        timeout: float | None = None,
    ) -> str:
        return await _wait_for(
            self._calls.update_weights(
                model_path, revision, weight_version, timeout, abort_all_requests
            )
        )

    async def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], *, timeout: float | None = None
    ) -> dict[str, str]:
        return await _wait_for(self._calls.load_adapter(lora_name, lora_path, timeout))

    async def unload_lora_adapter(
        self, lora_name: str, *, timeout: float | None = None
    ) -> dict[str, str]:
        return await _wait_for(self._calls.unload_adapter(lora_name, timeout))

    async def start_profile(
        self,
        output_dir: str | os.PathLike[str] = "",
        *,
        num_steps: int | None = None,
        record_shapes: bool = False,
        timeout: float | None = None,
    ) -> None:
        await _wait_for(self._calls.start_profile(output_dir, num_steps, record_shapes, timeout))

    async def stop_profile(self, *, timeout: float | None = None) -> dict[str, str]:
        return await _wait_for(self._calls.stop_profile(timeout))

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


async def _wait_for(call: calls.UnaryCall[calls.Result]) -> calls.Result:
    return call.read(await _outcome(call.start()))


async def _outcome(pending: Awaitable[Any]) -> Any:
    try:
        with responses.statuses_as_errors():
            return await pending
    except asyncio.CancelledError:
        # gRPC raises this for a call that was closed, too, in a task that nobody cancelled.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise Aborted("The call was cancelled, because its client was closed.") from None
