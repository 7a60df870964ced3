"""The PrefixCache service: tickets for pages that this worker already has."""

import asyncio
import contextlib

import grpc

from kvrelay.errors import NotFound
from kvrelay.kv_cache.page_hash import PageHash, extend_hashes
from kvrelay.kv_transfer.leases import UNREAD_TICKET_SECONDS
from kvrelay.rpc.convert import Context, refusals_as_status
from kvrelay.rpc.protocol import OFFER_SECONDS
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import PrefixCacheServicer
from kvrelay.worker.context import WorkerContext


class PrefixCacheService(PrefixCacheServicer):
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker

    async def Offer(self, request: pb.OfferRequest, context: Context) -> None:
        try:
            async with refusals_as_status(context), contextlib.AsyncExitStack() as held:
                async with self._worker.throttle.turn(request.ByteSize()):
                    sequence = self._cached_prefix(request)
                    pin = held.enter_context(self._worker.leases.pin(sequence))
                await asyncio.wait_for(pin.until_complete(), OFFER_SECONDS)
                answer = pb.OfferResponse(ticket=pin.ticket, length=len(sequence.tokens))
                await context.write(answer)
                await pin.until_released(UNREAD_TICKET_SECONDS)
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the pages were not leased")

    def _cached_prefix(self, request: pb.OfferRequest) -> Sequence:
        scheduler = self._worker.engine.loop.scheduler
        size = scheduler.config.page_size
        # As in a prefill, the reader runs the last token itself.
        sequence = Sequence(Kind.CACHE_PIN, list(request.tokens), omitted_tokens=1)
        self._worker.bind(sequence, request.cache_salt, request.context)
        sequence.choose_rope(scheduler.config.long_rope_threshold)  # before it is cut short
        hashes: list[PageHash] = []
        extend_hashes(hashes, sequence.root, sequence.tokens, size, sequence.media)
        if not (pages := scheduler.kv_manager.offerable_pages(sequence, hashes)):
            raise NotFound("None of those pages is cached.")
        del sequence.tokens[pages * size :]
        sequence.page_hashes = hashes[:pages]
        sequence.batch_id = 0  # a pin computes nothing, so it uses none of its call's fair share
        return sequence
