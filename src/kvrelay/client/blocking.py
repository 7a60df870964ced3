"""The blocking client."""

import os
from collections.abc import Sequence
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


class Stream:
    """The parts of an answer, as they arrive. Closing or dropping it stops the work."""

    def __init__(self, call: Any, client: "Client") -> None:
        self._call = call
        self._client = client  # an `Engine` stops once nothing refers to it
        self._closed = False
        batches.cancel_with_batch(call)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Completion:
        with responses.statuses_as_errors():
            try:
                return responses.read_part(next(self._call))
            except grpc.RpcError:
                if self._closed:
                    raise StopIteration from None
                raise

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """Calls a router's gRPC port. Threads may share one.

    `timeout` is the default deadline of each call, in seconds. A call that fails raises a
    `kvrelay.errors.RequestError`.
    """

    def __init__(
        self,
        target: str = calls.DEFAULT_TARGET,
        *,
        timeout: float = calls.DEFAULT_TIMEOUT,
        **credentials: Unpack[Credentials],
    ) -> None:
        self.target = calls.checked_target(target)
        connection = Connection(target, credentials)
        self._channel = connection.blocking_channel()
        self._calls = calls.Calls(self._channel, connection, timeout)

    def generate(
        self, prompt: Prompt, sampling_params: Options | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Continues text or token ids, or answers messages. `sampling_params` holds options too."""
        return self.sample(prompt, sampling_params, n=1, **options)[0]

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """The assistant's next turn."""
        return self.generate(messages, **options)

    def sample(
        self,
        prompt: Prompt,
        sampling_params: Options | None = None,
        *,
        n: int,
        **options: Unpack[Options],
    ) -> list[Completion]:
        """`n` answers, which share the work on the prompt."""
        given = merge_options(options, sampling_params)

        def call(timeout: float) -> list[Completion]:
            with self.stream(prompt, {**given, "timeout": timeout}, n=n) as parts:
                return responses.join_answers(parts)

        return batches.retry_in_batch(call, self._calls.timeout_of(given))

    def stream(
        self,
        prompt: Prompt,
        sampling_params: Options | None = None,
        *,
        n: int = 1,
        **options: Unpack[Options],
    ) -> Stream:
        """Starts the request at once. The parts of `n` answers interleave."""
        call = self._calls.start_generating(prompt, n, merge_options(options, sampling_params))
        return Stream(call, self)

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        sampling_params: Options | Sequence[Options] | None = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        **options: Unpack[Options],
    ) -> list[Completion]:
        """An answer to each prompt, in order.

        If any fails, the others still run. Then the first one's error is raised, with its
        `batch_index`, and with each prompt's completion or error in `batch_results`.
        """
        items = calls.batch_items(prompts, sampling_params, options)
        return batches.run_in_threads(
            lambda item: self.generate(*item), items, concurrency, "Prompt"
        )

    def score(self, prompt: Prompt, **options: Unpack[ScoreOptions]) -> PromptLogprobs:
        """The logprobs of the prompt's own tokens, from `logprob_start_len` on."""
        return responses.prompt_logprobs_of(self.generate(prompt, calls.scoring_options(options)))

    def embed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> Embeddings:
        """A vector for one prompt, or for each of a list of them."""
        return _wait_for(self._calls.embed(inputs, options))

    def classify(self, inputs: Inputs, **options: Unpack[ClassifyOptions]) -> Classifications:
        """The score head's classes or reward for one prompt, or for each of a list of them."""
        return _wait_for(self._calls.classify(inputs, options))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str | None = None,
        top_n: int | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        """The documents' indices and scores, the most relevant to the query first."""
        return _wait_for(self._calls.rerank(query, documents, instruction, top_n, options))

    def abort(
        self, rid: str | None = None, *, abort_all: bool = False, timeout: float | None = None
    ) -> None:
        """Ends this API key's requests with that `rid`, or all of them, on any router."""
        _wait_for(self._calls.abort(rid, abort_all, timeout))

    def tokenize(self, prompt: str | Messages, **options: Unpack[PromptOptions]) -> list[int]:
        """The token ids that `generate` would run, with special tokens and chat template."""
        return _wait_for(self._calls.tokenize(prompt, options))

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = True,
        timeout: float | None = None,
    ) -> str:
        return _wait_for(self._calls.detokenize(token_ids, skip_special_tokens, timeout))

    def server_info(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The router's version, settings and limits."""
        return _wait_for(self._calls.server_info(timeout))

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        return _wait_for(self._calls.model_info(timeout))

    def workers(self, *, timeout: float | None = None) -> list[Worker]:
        return _wait_for(self._calls.workers(timeout))

    def flush_cache(self, *, timeout: float | None = None) -> None:
        """Empties every worker's prefix cache. Raises `Busy` while any request runs."""
        _wait_for(self._calls.flush_cache(timeout))

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        timeout: float | None = None,
    ) -> str:
        """Returns the weights' label, once every worker serves them."""
        return _wait_for(
            self._calls.update_weights(
                model_path, revision, weight_version, timeout, abort_all_requests
            )
        )

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], *, timeout: float | None = None
    ) -> dict[str, str]:
        """Returns the path of each loaded adapter, by name, once every worker has this one."""
        return _wait_for(self._calls.load_adapter(lora_name, lora_path, timeout))

    def unload_lora_adapter(
        self, lora_name: str, *, timeout: float | None = None
    ) -> dict[str, str]:
        """Returns the adapters that are left. Requests that use this one finish."""
        return _wait_for(self._calls.unload_adapter(lora_name, timeout))

    def start_profile(
        self,
        output_dir: str | os.PathLike[str] = "",
        *,
        num_steps: int | None = None,
        record_shapes: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Starts torch's profiler on every worker. `output_dir` is a folder on their hosts."""
        _wait_for(self._calls.start_profile(output_dir, num_steps, record_shapes, timeout))

    def stop_profile(self, *, timeout: float | None = None) -> dict[str, str]:
        """The path of each worker's trace, by worker id."""
        return _wait_for(self._calls.stop_profile(timeout))

    def close(self) -> None:
        """Cancels the calls in progress."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _wait_for(call: calls.UnaryCall[calls.Result]) -> calls.Result:
    with responses.statuses_as_errors():
        return call.read(call.start())
