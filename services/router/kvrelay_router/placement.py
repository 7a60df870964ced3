"""Which workers a request runs on. No choice made here changes an answer."""

from dataclasses import dataclass
from typing import Literal

from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.worker_link import WorkerLink

# In tokens, for --disaggregate auto.
_TINY_MISS = 16  # below this, asking costs more than computing
_SHORT_MISS = 64  # decode can compute this much in one step without holding its streams up
_LONG_QUEUE = 256


@dataclass(frozen=True)
class Placement:
    disaggregate: Literal["auto", "always", "never"]

    def decode_worker(self, ready: list[WorkerLink]) -> WorkerLink:
        # Our own count is exact; the last heartbeat adds what other routers have sent.
        return min(ready, key=lambda link: (len(link.stream), _reported_load(link)))

    def pull_threshold(self, prefill_workers: list[WorkerLink]) -> int:
        """How many tokens decode must lack before it asks for a source. 0: it never asks."""
        if not prefill_workers:
            return 0
        return {"always": 1, "auto": _TINY_MISS, "never": 0}[self.disaggregate]

    def prefill_worker(
        self, ready: list[WorkerLink], decode: WorkerLink, miss: pb.SequenceMiss
    ) -> WorkerLink | None:
        """None: the decode worker computes what it lacks."""
        usable = [
            link
            for link in ready
            if can_exchange_pages(link, decode) and link.description.id != miss.failed_worker_id
        ]
        if not usable:
            return None
        best = min(usable, key=lambda link: (link.prefill_backlog, _reported_load(link)))
        if self.disaggregate == "auto" and miss.missing <= _SHORT_MISS:
            # Prefill may have to compute a prefix that decode already has, such as its last answer.
            extends_a_hit = miss.missing < miss.length
            if extends_a_hit or best.prefill_backlog >= _LONG_QUEUE:
                return None
        return best


def can_exchange_pages(one: WorkerLink, other: WorkerLink) -> bool:
    ours, theirs = one.description, other.description
    return (ours.weights_id, ours.page_format) == (theirs.weights_id, theirs.page_format)


def _reported_load(link: WorkerLink) -> int:
    return link.status.running + link.status.waiting
