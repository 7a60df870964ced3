"""The Scorer service: a prompt's logprobs, or its pooled vector. Both roles offer it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import numpy as np

from kvrelay.config.pooling import POOLINGS, unsupported_pooling
from kvrelay.core.sampling_params import SampledToken, SamplingParams
from kvrelay.engine.step_loop import Observer
from kvrelay.errors import InvalidRequest, RequestError
from kvrelay.layers.pooler import scores
from kvrelay.rpc.convert import Context, decode_scale, refusals_as_status, write_token
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import ScorerServicer
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.timeline import Timeline

_STATES = SamplingParams(max_new_tokens=0, hidden_states=True)


class _ScoreCollector(Observer):
    def __init__(self, sequence: Sequence, timeline: Timeline) -> None:
        # At most an entry for each token of the prompt.
        self._results: asyncio.Queue[list[SampledToken] | RequestError] = asyncio.Queue()
        self.cached_tokens: int | None = None
        self._sequence = sequence
        self._timeline = timeline
        self._left = len(sequence.tokens) + (sequence.kind is Kind.POOL) - sequence.next_to_score

    async def steps(self) -> AsyncIterator[list[SampledToken]]:
        while self._left:
            result = await self._results.get()
            if isinstance(result, RequestError):
                raise result
            self._left -= len(result)
            yield result

    def admitted(self) -> None:
        self._timeline.update()
        if self.cached_tokens is None:
            self.cached_tokens = self._sequence.num_computed

    def sampled(self, tokens: list[SampledToken]) -> None:
        self._results.put_nowait(tokens)

    def failed(self, error: RequestError) -> None:
        self._results.put_nowait(error)


def _scored_sequence(request: pb.ScoreRequest) -> Sequence:
    wanted = SamplingParams(
        max_new_tokens=0,
        top_logprobs=request.top_logprobs,
        logprob_token_ids=tuple(request.logprob_token_ids),
        logprob_scale=decode_scale(request),
        hidden_states=request.hidden_states,
    )
    return Sequence(
        Kind.SCORE,
        list(request.tokens),
        wanted,
        next_to_score=request.start,
        omitted_tokens=-1 if request.ends_with_placeholder else 0,
    )


class ScorerService(ScorerServicer):
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker

    async def Score(self, request: pb.ScoreRequest, context: Context) -> None:
        async with refusals_as_status(context), contextlib.AsyncExitStack() as held:
            async with self._worker.throttle.turn(request.ByteSize()):
                sequence = _scored_sequence(request)
                observer = held.enter_context(self._submitted(sequence, request))
            async for tokens in observer.steps():
                response = pb.ScoreResponse(cached_tokens=observer.cached_tokens)
                for token in tokens:
                    write_token(response.tokens.add(), token)
                await context.write(response)

    async def Pool(self, request: pb.PoolRequest, context: Context) -> pb.PoolResponse:
        decoder = self._worker.engine.decoder
        total, rows = np.zeros(decoder.spec.hidden_size), 0
        async with refusals_as_status(context), contextlib.AsyncExitStack() as held:
            async with self._worker.throttle.turn(request.ByteSize()):
                sequence = self._pooled_sequence(request)
                observer = held.enter_context(self._submitted(sequence, request))
            async for tokens in observer.steps():
                for token in tokens:  # one by one, so that the sum does not depend on the chunks
                    total += np.frombuffer(token.hidden_state, np.float32)
                rows += len(tokens)
            vector = (total / rows).astype(np.float32)
            if request.classify:  # while it is still submitted, so the weights stay the same
                vector = await asyncio.to_thread(scores, decoder.weights.score, vector)
            if not np.isfinite(vector).all():
                raise RequestError("The hidden states are not finite.")
        return pb.PoolResponse(vector=vector.tobytes(), cached_tokens=observer.cached_tokens)

    def _pooled_sequence(self, request: pb.PoolRequest) -> Sequence:
        spec, tokens = self._worker.engine.decoder.spec, list(request.tokens)
        if request.classify:
            if spec.score is None:
                raise InvalidRequest("This model has no score head.")
            # As in transformers, the last token that is not padding is the one scored.
            padding = None if request.context.input_embeds else spec.score.pad_token
            while len(tokens) > 1 and tokens[-1] == padding:
                tokens.pop()
        elif spec.pooling not in POOLINGS:
            raise InvalidRequest(unsupported_pooling(spec.pooling))
        is_mean = spec.pooling == "mean" and not request.classify
        first = request.context.media.cross_prefix + 1 if is_mean else len(tokens)
        return Sequence(
            Kind.POOL,
            tokens,
            _STATES,
            next_to_score=first,
            omitted_tokens=len(request.tokens) - len(tokens),
        )

    @contextlib.contextmanager
    def _submitted(
        self, sequence: Sequence, request: pb.ScoreRequest | pb.PoolRequest
    ) -> Iterator[_ScoreCollector]:
        with self._worker.timeline(sequence, request.context) as timeline:
            observer = _ScoreCollector(sequence, timeline)
            self._worker.submit(sequence, request.cache_salt, request.context, observer)
            try:
                with self._worker.queue_timeout(
                    sequence, observer, request.context.max_queue_seconds
                ):
                    yield observer
            finally:
                self._worker.engine.loop.end(sequence)
