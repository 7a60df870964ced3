"""The Prefill service: tokens in, a ticket for their pages out."""

import asyncio
from typing import Any

import grpc

from kvrelay.errors import RequestError
from kvrelay.scheduler.sequence import Sequence
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from kvrelay.wire import status_code
from kvrelay.worker.parts import Role, Worker

UNREAD_TICKET_SECONDS = 10.0


class PrefillService(PrefillServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Prefill(
        self, request: pb.PrefillRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        root = self._worker.root(request.cache_salt)
        try:
            with self._worker.lender.offer(Sequence(list(request.tokens), root, None)) as pin:
                await context.write(pb.PrefillResponse(ticket=pin.ticket))
                await asyncio.wait_for(pin.leased.wait(), UNREAD_TICKET_SECONDS)
                await pin.returned.wait()  # every wait of the lease has its own limit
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
