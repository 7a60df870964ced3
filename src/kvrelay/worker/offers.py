"""The PrefixCache service: tickets for pages that this worker already has."""

import asyncio
from typing import Any

import grpc

from kvrelay.cache.names import PageName, extend_names
from kvrelay.errors import NotFound, RequestError
from kvrelay.scheduler.priority import PIN_PRIORITY
from kvrelay.scheduler.sequence import Sequence
from kvrelay.transfer.lender import UNREAD_TICKET_SECONDS
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import PrefixCacheServicer
from kvrelay.wire import OFFER_SECONDS, status_code
from kvrelay.worker.parts import Worker

Context = grpc.aio.ServicerContext[Any, Any]


class Offers(PrefixCacheServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Offer(self, request: pb.OfferRequest, context: Context) -> None:
        try:
            sequence = self._cached_prefix(request)
            with self._worker.lender.offer(sequence) as pin:
                await asyncio.wait_for(pin.until_complete(), OFFER_SECONDS)
                answer = pb.OfferResponse(ticket=pin.ticket, length=len(sequence.tokens))
                await context.write(answer)
                await pin.until_returned(UNREAD_TICKET_SECONDS)
        except RequestError as error:
            await context.abort(status_code(error), error.message)
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the pages were not leased")

    def _cached_prefix(self, request: pb.OfferRequest) -> Sequence:
        scheduler = self._worker.engine.loop.scheduler
        size = scheduler.config.page_size
        sequence = Sequence(list(request.tokens), b"", None, is_resumed=True)
        self._worker.bind(sequence, request.cache_salt, request.terms)
        names: list[PageName] = []
        extend_names(names, sequence.root, sequence.tokens, size, sequence.media)
        if not (pages := scheduler.cache.directory.leading(names)):
            raise NotFound("None of those pages is cached.")
        del sequence.tokens[pages * size :]
        sequence.names, sequence.priority = names[:pages], PIN_PRIORITY
        return sequence
