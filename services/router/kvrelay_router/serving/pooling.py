"""Embeddings, classes, rewards and labels' logprobs: prompts in, one vector for each out."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.errors import Aborted, Superseded, Unavailable
from kvrelay_router.core.cluster import Cluster, first_update
from kvrelay_router.core.request import InferenceRequest
from kvrelay_router.core.request_state import ModelVersion, RequestState, RequestStats
from kvrelay_router.core.vectors import Vector, as_vector, vector_seconds
from kvrelay_router.runtime.interleaving import interleave
from kvrelay_router.serving.abort import AbortSignal

MAX_POOLED_PROMPTS = 2048  # OpenAI's limit

_PROMPTS_AT_ONCE = 128
_TRIES_ACROSS_UPDATES = 3
_SMALLEST_NORM = 1e-12  # as in torch's normalize


class PooledPrompt(NamedTuple):
    request: InferenceRequest
    prompt_tokens: int
    data: bytes  # the worker's vector
    route: RequestStats
    model_version: ModelVersion

    @property
    def vector(self) -> Vector:
        """The score head's outputs, the labels' logprobs, or an embedding of length 1."""
        vector = as_vector(self.data)
        if self.request.classify or self.request.logprobs:
            return vector
        kept = vector[: self.request.dimensions].astype(np.float64)
        norm = max(float(np.sqrt(np.square(kept).sum())), _SMALLEST_NORM)
        return (kept / norm).astype(np.float32)

    @property
    def probabilities(self) -> Vector:
        return softmax(self.vector)

    @property
    def best_output(self) -> int:
        return int(self.vector.argmax())


def softmax(scores: NDArray[Any], temperature: float = 1.0) -> NDArray[Any]:
    """Along the last axis."""
    with np.errstate(over="ignore"):  # a tiny temperature gives -inf, and so a weight of 0
        weights = np.exp((scores - scores.max(-1, keepdims=True)) / temperature)
    probabilities: NDArray[Any] = weights / weights.sum(-1, keepdims=True)
    return probabilities


async def pool_prompts(
    cluster: Cluster,
    requests: Sequence[InferenceRequest],
    states: Sequence[RequestState],
    signals: Sequence[AbortSignal],
) -> list[PooledPrompt]:
    """The prompts of one call. Vectors of different weights cannot be compared, so if an update
    falls among them, they all run again under the newer weights."""

    async def pool(
        index: int, pinned: ModelVersion | None
    ) -> AsyncGenerator[tuple[int, PooledPrompt], None]:
        state = replace(states[index], model_version=pinned)
        update = await signals[index].guard(partial(first_update, cluster, state))
        data, tokens = update.vector, len(state.prompt)
        if state.scoring:
            logprobs = [logprob for _, logprob in update.tokens[0].asked_logprobs]
            data, tokens = np.array(logprobs, np.float32).tobytes(), state.scoring.start
        if not np.isfinite(as_vector(data)).all():
            raise Aborted(f"The model's output for input {index} is not finite.")
        assert state.model_version
        yield index, PooledPrompt(requests[index], tokens, data, update.route, state.model_version)

    indices, adapters = range(len(states)), [state.adapter for state in states]
    pinned: dict[str, ModelVersion] = {}  # by adapter name; at first, whatever workers have
    for _ in range(_TRIES_ACROSS_UPDATES):
        streams = [pool(index, pinned.get(adapters[index])) for index in indices]
        try:
            async with aclosing(interleave(streams, _PROMPTS_AT_ONCE)) as arrivals:
                by_index = dict([arrival async for arrival in arrivals])
        except Superseded:
            pinned = {}
            continue
        results = [by_index[index] for index in indices]
        versions = [result.model_version for result in results]
        if not _mixes_weights(adapters, versions):
            return results
        pinned = {
            adapter: replace(versions[-1], adapter_id=version.adapter_id)
            for adapter, version in zip(adapters, versions, strict=True)
        }
    raise Unavailable("The weights or an adapter kept changing under the batch.")


def _mixes_weights(adapters: Sequence[str], versions: Sequence[ModelVersion]) -> bool:
    files = {(name, each.adapter_id) for name, each in zip(adapters, versions, strict=True)}
    return len({each.weights_id for each in versions}) > 1 or len(files) > len(set(adapters))


def serializing_seconds(results: Sequence[PooledPrompt]) -> float:
    """For `offload`."""
    return sum(vector_seconds(each.data) for each in results)
