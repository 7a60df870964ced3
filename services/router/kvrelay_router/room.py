"""What the decode workers can take, and which of them can take one more request."""

import asyncio
from collections.abc import Iterable, Iterator

from kvrelay.errors import Overloaded
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.cluster import Limits, TokenRequest
from kvrelay_router.worker_link import WorkerLink


def shared_limits(workers: list[pb.WorkerDescription]) -> Limits:
    return Limits(
        vocab_size=min(worker.vocab_size for worker in workers),
        context_length=min(worker.context_length for worker in workers),
        pool_tokens=min(worker.pool_tokens for worker in workers),
        hidden_size=workers[0].hidden_size,
        generates=not workers[0].cannot_generate,
        labels=workers[0].labels,
        input_vocab_size=workers[0].input_vocab_size,
    )


def in_time(request: TokenRequest, links: list[WorkerLink]) -> list[WorkerLink]:
    if request.terms.priority > 0:  # it passes those that make a worker slow
        return links
    now, deadline = asyncio.get_running_loop().time(), request.terms.deadline
    most = request.sampling.max_new_tokens
    if timely := [
        link
        for link in links
        if now > link.pace.alert_until
        or not link.pace.would_be_late(now, deadline, most, link.load.sequences)
    ]:
        return timely
    raise Overloaded("At the workers' present pace, the answer would come after its deadline.")


def with_room(links: Iterable[WorkerLink], priority: int) -> Iterator[WorkerLink]:
    return (
        link
        for link in links
        if not (waiting := link.load.waiting)
        or not 0 < link.description.max_queued <= waiting
        or priority > link.status.lowest_priority
    )
