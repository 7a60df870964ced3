"""The Scorer service: a prompt's own logprobs, or the prompt as one vector. Either role will do."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc
import numpy as np

from kvrelay.engine.loop import Observer
from kvrelay.errors import InvalidRequest, RequestError
from kvrelay.models.pooling import POOLINGS, scores, unsupported_pooling
from kvrelay.sampling.params import SampledToken, SamplingParams
from kvrelay.scheduler.sequence import Sequence
from kvrelay.telemetry.timeline import Timeline
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import ScorerServicer
from kvrelay.wire import decode_scale, status_code, write_token
from kvrelay.worker.parts import Worker
from kvrelay.worker.shedding import shed_if_unbegun

_STATES = SamplingParams(max_new_tokens=0, hidden_states=True)


class _Scores(Observer):
    def __init__(self, sequence: Sequence, timeline: Timeline) -> None:
        # At most an entry for each token of the prompt.
        self._news: asyncio.Queue[list[SampledToken] | RequestError] = asyncio.Queue()
        self.cached_tokens: int | None = None
        self._sequence = sequence
        self._timeline = timeline
        self._left = len(sequence.tokens) + sequence.is_pooled - sequence.next_to_score

    async def steps(self) -> AsyncIterator[list[SampledToken]]:
        while self._left:
            news = await self._news.get()
            if isinstance(news, RequestError):
                raise news
            self._left -= len(news)
            yield news

    def admitted(self) -> None:
        self._timeline.look()
        if self.cached_tokens is None:
            self.cached_tokens = self._sequence.filled

    def sampled(self, tokens: list[SampledToken]) -> None:
        self._news.put_nowait(tokens)

    def failed(self, error: RequestError) -> None:
        self._news.put_nowait(error)


class Scorer(ScorerServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Score(
        self, request: pb.ScoreRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        wanted = SamplingParams(
            max_new_tokens=0,
            top_logprobs=request.top_logprobs,
            logprob_token_ids=tuple(request.logprob_token_ids),
            logprob_scale=decode_scale(request),
            hidden_states=request.hidden_states,
        )
        sequence = Sequence(
            list(request.tokens), b"", None, scoring=wanted, next_to_score=request.start
        )
        try:
            with self._submitted(sequence, request) as observer:
                async for tokens in observer.steps():
                    response = pb.ScoreResponse(cached_tokens=observer.cached_tokens)
                    for token in tokens:
                        write_token(response.tokens.add(), token)
                    await context.write(response)
        except RequestError as error:
            await context.abort(status_code(error), error.message)

    async def Pool(
        self, request: pb.PoolRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.PoolResponse:
        try:
            return await self._pool(request)
        except RequestError as error:
            await context.abort(status_code(error), error.message)

    async def _pool(self, request: pb.PoolRequest) -> pb.PoolResponse:
        decoder, sequence = self._worker.engine.decoder, self._pooled_sequence(request)
        total, rows = np.zeros(decoder.spec.hidden_size), 0
        with self._submitted(sequence, request) as observer:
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
            padding = None if request.terms.input_embeds else spec.score.pad_token
            while len(tokens) > 1 and tokens[-1] == padding:
                tokens.pop()
        elif spec.pooling not in POOLINGS:
            raise InvalidRequest(unsupported_pooling(spec.pooling))
        is_mean = spec.pooling == "mean" and not request.classify
        first = request.terms.media.lead + 1 if is_mean else len(tokens)
        return Sequence(tokens, b"", None, scoring=_STATES, next_to_score=first, is_pooled=True)

    @contextlib.contextmanager
    def _submitted(
        self, sequence: Sequence, request: pb.ScoreRequest | pb.PoolRequest
    ) -> Iterator[_Scores]:
        with self._worker.timeline(sequence, request.terms) as timeline:
            observer = _Scores(sequence, timeline)
            self._worker.submit(sequence, request.cache_salt, request.terms, observer)
            loop, patience = self._worker.engine.loop, request.terms.most_queue_seconds
            try:
                with shed_if_unbegun(loop, sequence, observer, patience, self._worker.features):
                    yield observer
            finally:
                loop.end(sequence)
