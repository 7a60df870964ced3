"""The Scorer service: a prompt's own logprobs. Either role can compute them."""

import asyncio
from typing import Any

import grpc

from kvrelay.engine.loop import Observer
from kvrelay.errors import RequestError
from kvrelay.sampling.params import SampledToken, SamplingParams
from kvrelay.scheduler.sequence import Sequence
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import ScorerServicer
from kvrelay.wire import status_code, write_token
from kvrelay.worker.parts import Worker


class _Scores(Observer):
    def __init__(self, sequence: Sequence) -> None:
        # At most an entry for each token of the prompt.
        self.news: asyncio.Queue[list[SampledToken] | RequestError] = asyncio.Queue()
        self.cached_tokens: int | None = None
        self._sequence = sequence

    def admitted(self) -> None:
        if self.cached_tokens is None:
            self.cached_tokens = self._sequence.filled

    def sampled(self, tokens: list[SampledToken]) -> None:
        self.news.put_nowait(tokens)

    def failed(self, error: RequestError) -> None:
        self.news.put_nowait(error)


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
        )
        root = self._worker.root(request.cache_salt)
        sequence = Sequence(
            list(request.tokens), root, None, scoring=wanted, next_to_score=request.start
        )
        try:
            await self._relay(sequence, context)
        except RequestError as error:
            await context.abort(status_code(error), error.message)

    async def _relay(self, sequence: Sequence, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        loop, scores = self._worker.engine.loop, _Scores(sequence)
        left = len(sequence.tokens) - sequence.next_to_score
        loop.submit(sequence, scores)
        try:
            while left:
                news = await scores.news.get()
                if isinstance(news, RequestError):
                    raise news
                response = pb.ScoreResponse(cached_tokens=scores.cached_tokens)
                for token in news:
                    write_token(response.tokens.add(), token)
                await context.write(response)
                left -= len(news)
        finally:
            loop.end(sequence)
