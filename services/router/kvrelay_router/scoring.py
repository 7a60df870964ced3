"""One try at having a worker score a prompt."""

import asyncio

import grpc

from kvrelay.errors import Unavailable
from kvrelay.sampling.params import SampledToken
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import decode_status, read_token
from kvrelay_router.attempt import WorkerLost
from kvrelay_router.cluster import ScoreRequest, Scores
from kvrelay_router.worker_link import WorkerLink


async def score_on(link: WorkerLink, request: ScoreRequest) -> Scores:
    """Raises `WorkerLost` if the worker dies or freezes first."""
    scoring, lost = (
        asyncio.create_task(_score(link, request)),
        asyncio.create_task(link.lost.wait()),
    )
    link.prefill_backlog += len(request.prompt)
    try:
        await asyncio.wait([scoring, lost], return_when=asyncio.FIRST_COMPLETED)
        if not scoring.done():
            raise WorkerLost
        return scoring.result()
    except grpc.aio.AioRpcError as error:
        refusal = decode_status(error)
        raise (WorkerLost() if isinstance(refusal, Unavailable) else refusal) from error
    finally:
        link.prefill_backlog -= len(request.prompt)
        scoring.cancel()
        lost.cancel()


async def _score(link: WorkerLink, request: ScoreRequest) -> Scores:
    message = pb.ScoreRequest(
        tokens=request.prompt,
        cache_salt=request.cache_salt,
        start=request.scoring.start,
        top_logprobs=request.scoring.top_logprobs,
        logprob_token_ids=request.scoring.logprob_token_ids,
    )
    call, cached_tokens = link.scorer.Score(message), 0
    tokens: list[SampledToken] = []
    try:
        async for response in call:
            tokens.extend(map(read_token, response.tokens))
            cached_tokens = response.cached_tokens
    finally:
        call.cancel()
    return Scores(tokens, link.description.id, cached_tokens)
