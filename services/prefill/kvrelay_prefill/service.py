"""The Prefill service: tokens in, a ticket for their pages out."""

from contextlib import closing
from typing import Any

import grpc

from kvrelay.errors import RequestError
from kvrelay.scheduler.sequence import Sequence
from kvrelay.transfer.lender import UNREAD_TICKET_SECONDS
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from kvrelay.wire import status_code
from kvrelay.worker.parts import Role, Worker
from kvrelay.worker.shedding import shed_if_unbegun
from kvrelay_prefill.head_start import HeadStart


class PrefillService(PrefillServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Prefill(
        self, request: pb.PrefillRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        worker, sequence = self._worker, Sequence(list(request.tokens), b"", None)
        patience = request.terms.most_queue_seconds
        try:
            worker.bind(sequence, request.cache_salt, request.terms)
            with (
                worker.timeline(sequence, request.terms) as timeline,
                worker.lender.offer(sequence) as pin,
                closing(HeadStart(worker, pin, request.source, timeline)),
                shed_if_unbegun(worker.engine.loop, sequence, pin, patience, worker.features),
            ):
                pin.on_progress = timeline.look
                await context.write(pb.PrefillResponse(ticket=pin.ticket))
                await pin.until_returned(UNREAD_TICKET_SECONDS)
        except RequestError as error:
            await context.abort(status_code(error), error.message)
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "nobody leased the ticket")


PREFILL = Role(
    "prefill",
    "kvrelay.v1.Prefill",
    lambda worker, server: add_PrefillServicer_to_server(PrefillService(worker), server),
    decodes=False,
)
