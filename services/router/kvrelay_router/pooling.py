"""Embeddings, classes and rewards: prompts in, one vector for each out."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kvrelay.errors import Aborted, InvalidRequest, Superseded, Unavailable
from kvrelay_router.abort_signals import AbortSignal
from kvrelay_router.cluster import Binding, Cluster, Limits, Pooled, PoolRequest, Terms
from kvrelay_router.field_checks import check_range, check_token_ids, invalid
from kvrelay_router.float_rows import Vector, as_vector
from kvrelay_router.interleaving import interleave
from kvrelay_router.planning import check_batch_tokens, layout_of
from kvrelay_router.request import PromptRequest, describe_length_limit, longest_sequence
from kvrelay_router.terms import salt_of

MAX_POOLED_PROMPTS = 2048  # OpenAI's limit

_PROMPTS_AT_ONCE = 128
_TRIES_ACROSS_UPDATES = 3
_SMALLEST_NORM = 1e-12  # as in torch's normalize


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRequest(PromptRequest):
    classify: bool = False
    dimensions: int | None = None


class PooledPrompt(NamedTuple):
    request: PoolingRequest
    prompt_tokens: int
    pooled: Pooled

    @property
    def vector(self) -> Vector:
        """The score head's outputs as they are, or an embedding of length 1."""
        vector = as_vector(self.pooled.vector)
        if self.request.classify:
            return vector
        kept = vector[: self.request.dimensions].astype(np.float64)
        return (kept / max(float(np.sqrt(np.square(kept).sum())), _SMALLEST_NORM)).astype(
            np.float32
        )

    @property
    def probabilities(self) -> Vector:
        scores = self.vector
        weights = np.exp(scores - scores.max())
        probabilities: Vector = weights / weights.sum()
        return probabilities

    @property
    def best_output(self) -> int:
        return int(self.vector.argmax())


class PoolingBatch:
    """The prompts of one call. All are checked before any work starts."""

    def __init__(self, cluster: Cluster, limits: Limits) -> None:
        self._cluster = cluster
        self._limits = limits
        self._jobs: list[tuple[PoolingRequest, PoolRequest, AbortSignal]] = []
        self._tokens = 0

    def add(
        self, request: PoolingRequest, token_ids: Sequence[int], terms: Terms, abort: AbortSignal
    ) -> None:
        field, limits = request.names.prompt, self._limits
        if not token_ids:
            raise invalid(field, "must hold at least one token")
        lead = layout_of(terms).lead
        if len(token_ids) > longest_sequence(limits) - lead:
            limit = describe_length_limit(limits, lead)
            raise invalid(field, f"has {len(token_ids)} tokens, and must fit {limit}")
        check_token_ids(field, token_ids, limits.prompt_vocab_size)
        self._tokens += len(token_ids)
        check_batch_tokens(field, self._tokens, limits)
        work = PoolRequest(request.id, list(token_ids), request.classify, salt_of(request), terms)
        self._jobs.append((request, work, abort))

    async def run(self) -> list[PooledPrompt]:
        """Vectors of different weights cannot be compared, so a batch never mixes them."""
        bindings: dict[str, Binding] = {}  # by adapter name; at first, whichever workers have
        for _ in range(_TRIES_ACROSS_UPDATES):
            streams = [self._pool(index, bindings) for index in range(len(self._jobs))]
            try:
                async with aclosing(interleave(streams, _PROMPTS_AT_ONCE)) as arrivals:
                    by_index = dict([arrival async for arrival in arrivals])
            except Superseded:
                bindings = {}
                continue
            results = [by_index[index] for index in range(len(self._jobs))]
            if not self._mixes_weights(results):
                return results
            newest = results[-1].pooled.binding
            bindings = {
                work.terms.adapter: replace(newest, adapter_id=result.pooled.binding.adapter_id)
                for (_, work, _), result in zip(self._jobs, results, strict=True)
            }
        raise Unavailable("The weights or an adapter kept changing under the batch.")

    async def _pool(
        self, index: int, bindings: dict[str, Binding]
    ) -> AsyncGenerator[tuple[int, PooledPrompt], None]:
        request, work, abort = self._jobs[index]
        work = replace(work, terms=replace(work.terms, binding=bindings.get(work.terms.adapter)))
        pooled = await abort.guard(partial(self._cluster.pool, work))
        if not np.isfinite(as_vector(pooled.vector)).all():
            raise Aborted(f"The model's output for input {index} is not finite.")
        yield index, PooledPrompt(request, len(work.prompt), pooled)

    def _mixes_weights(self, results: Sequence[PooledPrompt]) -> bool:
        bindings = [result.pooled.binding for result in results]
        names = [work.terms.adapter for _, work, _ in self._jobs]
        adapters = {(name, each.adapter_id) for name, each in zip(names, bindings, strict=True)}
        return len({each.weights_id for each in bindings}) > 1 or len(adapters) > len(set(names))


def check_against_model(request: PoolingRequest, limits: Limits) -> None:
    if request.classify and not limits.labels:
        raise InvalidRequest(
            "This model has no score head, so it cannot classify or give a reward. Serve a "
            "…ForSequenceClassification checkpoint, or ask for embeddings."
        )
    if request.classify and request.dimensions is not None:
        raise invalid("dimensions", "cannot cut the outputs of a score head")
    check_range("dimensions", request.dimensions, 1, limits.hidden_size)
