"""A request's run on one decode worker, with the prefills that feed it."""

import asyncio
import logging
from dataclasses import replace
from typing import cast

import grpc

from kvrelay.errors import RequestError
from kvrelay.sampling.params import FinishReason, SampledToken
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import SILENCE_SECONDS, decode_failure, encode_sampling, read_token
from kvrelay_router.cluster import Route, TokenRequest, TokenUpdate
from kvrelay_router.fleet import Fleet
from kvrelay_router.placement import Placement
from kvrelay_router.worker_link import WorkerLink

log = logging.getLogger(__name__)


class WorkerLost(Exception):
    """The decode worker has gone. Every token that it sent has been delivered."""


class Attempt:
    """`tokens` is the prompt and the output so far, and grows as the worker sends more."""

    def __init__(
        self,
        request: TokenRequest,
        tokens: list[int],
        earlier: Route,
        decode: WorkerLink,
        fleet: Fleet,
        placement: Placement,
        has_elder: bool,
    ) -> None:
        self.route = self._earlier = replace(earlier, decode_worker=decode.description.id)
        self._request = request
        self._tokens = tokens
        self._decode = decode
        self._fleet = fleet
        self._placement = placement
        self._undelivered: list[SampledToken] = []  # at most max_new_tokens
        self._finish: FinishReason | None = None
        self._error: RequestError | WorkerLost | None = None
        self._has_news = asyncio.Event()
        self._prefilling: asyncio.Task[None] | None = None

        generated = len(tokens) - len(request.prompt)
        self._is_resumed = generated > 0
        start = pb.SequenceStart(
            tokens=tokens,
            generated=generated,
            sampling=encode_sampling(request.sampling),
            cache_salt=request.cache_salt,
            pull_threshold=placement.pull_threshold(fleet.ready("prefill"), has_elder),
        )
        self._stream = decode.stream
        self._key = self._stream.start(start, self)

    async def next_update(self) -> TokenUpdate:
        while not self._undelivered:
            if self._error:
                raise self._error
            self._has_news.clear()
            await self._has_news.wait()
        tokens, self._undelivered = self._undelivered, []
        return TokenUpdate(tokens, self._finish, self.route)

    def close(self) -> None:
        self._stream.end(self._key, abort=self._finish is None)
        self._stop_prefill()

    def on_event(self, event: pb.SequenceEvent) -> None:
        match event.WhichOneof("event"):
            case "token":
                message = event.token
                self._tokens.append(message.id)
                self._undelivered.append(read_token(message))
                self._finish = cast(FinishReason | None, message.finish_reason or None)
                self._has_news.set()
            case "miss":
                self._stop_prefill()
                self._prefilling = asyncio.create_task(self._answer_miss(event.miss))
            case "history":
                self._record(event.history)
            case "failure":
                self._error = decode_failure(event.failure)
                self._has_news.set()

    def on_lost(self) -> None:
        self._error = self._error or WorkerLost()
        self._has_news.set()
        self._stop_prefill()

    def _record(self, history: pb.SequenceHistory) -> None:
        earlier = self._earlier
        self.route = replace(
            earlier,
            prefill_worker=history.prefill_worker_id or earlier.prefill_worker,
            cached_tokens=earlier.cached_tokens if self._is_resumed else history.cached_tokens,
            transferred_tokens=earlier.transferred_tokens + history.transferred_tokens,
            retractions=earlier.retractions + history.retractions,
            verify_steps=earlier.verify_steps + history.verify_steps,
            queue_seconds=earlier.queue_seconds + history.queue_seconds,
            pull_seconds=earlier.pull_seconds + history.pull_seconds,
        )

    async def _answer_miss(self, miss: pb.SequenceMiss) -> None:
        """Decode has reserved room, so a prefill started now has a reader waiting for it."""
        prefill = self._placement.prefill_worker(self._fleet.ready("prefill"), self._decode, miss)
        source = pb.PageSource(miss_number=miss.number)
        if prefill is None:
            self._stream.send_source(self._key, source)
            return
        holder = prefill.description
        source.worker_id, source.address = holder.id, holder.advertised_address or prefill.address
        request = pb.PrefillRequest(
            tokens=self._tokens[: miss.length], cache_salt=self._request.cache_salt
        )
        call = prefill.prefill.Prefill(request)
        prefill.prefill_backlog += miss.missing
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                response = await call.read()
            source.ticket = "" if response is grpc.aio.EOF else response.ticket
            self._stream.send_source(self._key, source)
            await call.code()  # the ticket lasts as long as this call; decode notices its end
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            reason = error.details() if isinstance(error, grpc.aio.AioRpcError) else "no answer"
            log.warning("%s did not take request %r: %s", holder.id, self._request.id, reason)
            self._stream.send_source(self._key, source)
        finally:
            prefill.prefill_backlog -= miss.missing
            call.cancel()

    def _stop_prefill(self) -> None:
        if self._prefilling:
            self._prefilling.cancel()
