"""Which workers a request runs on. No choice made here changes an answer."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.costs import cheapest, load_cost, longest_holder
from kvrelay_router.known_pages import PromptNames
from kvrelay_router.worker_link import Role, WorkerLink

# In tokens, for --disaggregate auto.
_TINY_MISS = 16  # below this, asking costs more than computing
_SHORT_MISS = 64  # decode can compute this much in one step without holding its streams up
_LONG_QUEUE = 256
_MODEST_MISS = 512  # and this much in a few such steps, when prefill is far behind
_DECODE_SLOWNESS = 2  # at prompts, beside prefill, since it has its streams to run as well


class Supply(NamedTuple):
    """Where the KV that a decode worker lacks is to come from. With neither, it computes it."""

    prefill: WorkerLink | None = None
    holder: WorkerLink | None = None  # has a prefix cached, for prefill or else decode to pull


@dataclass(frozen=True)
class Placement:
    disaggregate: Literal["auto", "always", "never"]
    policy: Literal["cache_aware", "round_robin"] = "cache_aware"
    _choices: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def decode_worker(
        self, ready: list[WorkerLink], prompt: PromptNames | None = None
    ) -> WorkerLink:
        return self._choose(self._cheapest(ready, prompt))

    def pull_threshold(
        self, prefill_workers: list[WorkerLink], has_elder: bool, has_peers: bool = False
    ) -> int:
        """How many tokens decode must lack before it asks for a source. 0: it never asks.

        An elder of its family brings the prompt's full pages, so only the last few tokens are left.
        """
        has_prefill = bool(prefill_workers) and self.disaggregate != "never"
        if not (has_prefill or (has_peers and self.policy == "cache_aware")):
            return 0
        if has_elder:
            return _SHORT_MISS
        return 1 if has_prefill and self.disaggregate == "always" else _TINY_MISS

    def scorer(
        self,
        prefill: list[WorkerLink],
        decode: WorkerLink,
        tokens: int,
        prompt: PromptNames | None = None,
    ) -> WorkerLink:
        """The worker that would compute a prompt is the one to score it."""
        usable = self._usable_prefill(prefill, decode, tokens)
        return self._choose(self._cheapest(usable, prompt)) if usable else decode

    def prefill_worker(
        self,
        ready: list[WorkerLink],
        decode: WorkerLink,
        miss: pb.SequenceMiss,
        prompt: PromptNames | None = None,
        held_by_peer: int = 0,
    ) -> WorkerLink | None:
        """None: the decode worker computes what neither it nor a decoding peer has."""
        usable = self._usable_prefill(ready, decode, miss.length)
        if failed := miss.failed_worker_id:
            usable = [link for link in usable if link.description.id != failed]
        if not usable:
            return None
        best = self._cheapest(usable, prompt)
        uncached = min(miss.missing, miss.length - held_by_peer)
        is_free_to_choose = self.disaggregate == "auto" and not miss.lacks_media
        if is_free_to_choose and _is_sooner_on(decode, best, uncached, miss.length):
            return None
        return self._choose(best)

    def supply(
        self,
        prefill_workers: list[WorkerLink],
        members: Sequence[WorkerLink],
        decode: WorkerLink,
        miss: pb.SequenceMiss,
        prompt: PromptNames,
    ) -> Supply:
        if self.policy == "round_robin":
            return Supply(self.prefill_worker(prefill_workers, decode, miss))
        peers = [x for x in members if x.kind_of_pages == decode.kind_of_pages and x is not decode]
        if failed := miss.failed_worker_id:
            peers = [link for link in peers if link.description.id != failed]

        def longest(role: Role, most: int) -> tuple[WorkerLink | None, int]:
            links = [link for link in peers if link.role == role]
            return longest_holder(links, prompt, most, or_expected=False, wanted=miss.length)

        on_decode = miss.length - miss.missing
        decoding_holder, by_decoders = longest("decode", on_decode)
        prefilling_holder, by_any = longest("prefill", by_decoders)
        holder = prefilling_holder or decoding_holder or decode
        prefill = self.prefill_worker(prefill_workers, decode, miss, prompt, by_decoders)
        at_hand = prefill.tokens_held(prompt) if prefill else on_decode
        return Supply(prefill, holder if by_any - at_hand >= _TINY_MISS else None)

    def _usable_prefill(
        self, ready: list[WorkerLink], decode: WorkerLink, tokens: int
    ) -> list[WorkerLink]:
        if self.disaggregate == "never":
            return []
        return [x for x in ready if can_exchange_pages(x, decode) and tokens <= x.longest_sequence]

    def _cheapest(self, links: list[WorkerLink], prompt: PromptNames | None) -> WorkerLink:
        if self.policy == "round_robin" or len(links) == 1:
            return min(links, key=lambda link: link.load.last_chosen)
        return min(links, key=load_cost) if prompt is None else cheapest(links, prompt)

    def _choose(self, link: WorkerLink) -> WorkerLink:
        link.load.last_chosen = next(self._choices)
        return link


class Families:
    """Keeps requests that share a prompt, such as `n` choices, on one decode worker."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._seats: dict[str, list[WorkerLink]] = {}  # a family's running requests, by worker

    def is_seated(self, family: str | None) -> bool:
        return family in self._seats

    @contextlib.contextmanager
    def seat(
        self, family: str | None, ready: list[WorkerLink], prompt: PromptNames | None = None
    ) -> Iterator[tuple[WorkerLink, bool]]:
        """A request's worker, and whether an elder of its family is already there."""
        if family is None:
            yield self._placement.decode_worker(ready, prompt), False
            return
        seats = self._seats.setdefault(family, [])
        elder = next((link for link in seats if link in ready), None)
        link = elder or self._placement.decode_worker(ready, prompt)
        seats.append(link)
        try:
            yield link, elder is not None
        finally:
            seats.remove(link)
            if not seats:
                del self._seats[family]


def _is_sooner_on(decode: WorkerLink, prefill: WorkerLink, uncached: int, length: int) -> bool:
    if uncached <= _SHORT_MISS:
        # Sending a prefix there and a few tokens back is not worth it.
        return uncached < length or prefill.load.backlog >= _LONG_QUEUE
    queued_here = decode.load.own_computing + uncached
    return uncached <= _MODEST_MISS and _DECODE_SLOWNESS * queued_here <= prefill.load.backlog


def can_exchange_pages(one: WorkerLink, other: WorkerLink) -> bool:
    return one.kind_of_pages == other.kind_of_pages
