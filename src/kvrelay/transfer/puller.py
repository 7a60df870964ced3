"""The reader's side of a lease: fills a sequence's pages from a peer, chunk by chunk."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay.cache.names import content_name
from kvrelay.engine.assembly import LoadedEngine
from kvrelay.scheduler.sequence import Sequence
from kvrelay.transfer.peers import Peer, Peers
from kvrelay.transfer.shards import Shard
from kvrelay.transfer.transport import JointReader, PoolReader, PullFailed, failing_the_pull
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import SILENCE_SECONDS

Lease = grpc.aio.StreamStreamCall[pb.LeaseRequest, pb.LeaseResponse]

READ_SECONDS = 10.0
_READ_BYTES = 64 << 20  # so that one time limit fits every read
_QUARANTINE_SHARE = 1 / 8  # of the pool, for any one peer


@dataclass
class PullCounters:
    bytes: Counter[str] = field(default_factory=Counter)  # by transport
    read_seconds: float = 0.0
    failures: int = 0


class Puller:
    def __init__(self, engine: LoadedEngine, shards: list[Shard]) -> None:
        self.counters = PullCounters()
        self.peers = Peers()
        self._loop = engine.loop
        self._pool = engine.pool
        self._page_bytes = engine.page_bytes
        self._shards = shards

    async def pull(self, sequence: Sequence, source: pb.PageSource) -> int:
        """Fill what a pulling sequence lacks, and return the tokens that the holder had cached.

        After `PullFailed` or cancellation, the sequence must be requeued or ended: what it had
        not yet filled may still be written to.
        """
        peer = self.peers.get(source.worker_id, source.address)
        try:
            if peer.abandoned_pages > self._pool.pages * _QUARANTINE_SHARE:
                raise PullFailed("too many earlier reads from it have not ended")
            lease = peer.lender.Lease()
            peer.leases += 1
            try:
                return await self._pull_leased(sequence, source.ticket, peer, lease)
            finally:
                peer.leases -= 1
                lease.cancel()
        except PullFailed:
            self.counters.failures += 1
            peer.drop_reader()
            raise

    async def _pull_leased(self, sequence: Sequence, ticket: str, peer: Peer, lease: Lease) -> int:
        size, length = self._pool.page_size, sequence.prefix_length
        opening = pb.LeaseOpen(
            ticket=ticket,
            content_name=content_name(sequence.root, sequence.tokens[:length]),
            first_page=sequence.filled // size,
            wants_shards=peer.reader is None,
        )
        answer = await _ask(lease, open=opening)
        reader = await self._reader(peer, answer)
        most_pages = max(1, _READ_BYTES // self._page_bytes)
        while sequence.filled < length:
            answer = await _ask(lease, wait=pb.LeaseWait())
            if sequence.filled + len(answer.pages) * size >= length + size:
                raise PullFailed("the holder announced more pages than the tokens fill")
            for start in range(0, len(answer.pages), most_pages):
                remote = answer.pages[start : start + most_pages]
                local = sequence.pages[sequence.filled // size :][: len(remote)].tolist()
                await self._read(peer, reader, ticket, remote, local)
                # A read from a frozen holder succeeds, and so does one of pages that it has reused.
                await _ask(lease, confirm=pb.LeaseConfirm())
                filled = min(length, sequence.filled + len(remote) * size)
                self._loop.scheduler.record_pull(sequence, filled)
                self._loop.wake()  # others may be waiting for these pages
        return answer.cached_tokens

    async def _reader(self, peer: Peer, opened: pb.LeaseResponse) -> PoolReader:
        async with peer.meeting:
            if peer.reader is None:
                connect = (shard.connect(peer.address, opened.shards) for shard in self._shards)
                peer.reader = JointReader(await asyncio.gather(*connect))
                everyone = [*opened.shards, *(shard.description for shard in self._shards)]
                peer.transport = "nixl" if all(s.HasField("nixl") for s in everyone) else "grpc"
            return peer.reader

    async def _read(
        self, peer: Peer, reader: PoolReader, ticket: str, remote: list[int], local: list[int]
    ) -> None:
        """The wait can end early, but the read cannot: until it ends, it keeps its pages."""
        cache = self._loop.scheduler.cache
        abandoned = 0

        def ended(read: "asyncio.Task[None]") -> None:
            if not read.cancelled():
                read.exception()  # an abandoned read's failure is of no interest
            peer.reads.remove(read)
            peer.abandoned_pages -= abandoned
            cache.end_write(local)
            self._loop.wake()

        cache.begin_write(local)
        started = time.monotonic()
        read = asyncio.create_task(reader.read(ticket, remote, local))
        peer.reads.add(read)
        read.add_done_callback(ended)
        try:
            await asyncio.wait([read], timeout=READ_SECONDS)
        finally:
            if not read.done():
                abandoned = len(local)
                peer.abandoned_pages += abandoned
        if abandoned:
            raise PullFailed(f"a read took over {READ_SECONDS:g} s")
        read.result()
        self.counters.bytes[peer.transport] += len(local) * self._page_bytes
        self.counters.read_seconds += time.monotonic() - started


async def _ask(lease: Lease, **request: Any) -> pb.LeaseResponse:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            with failing_the_pull():
                if not lease.done():  # otherwise reading gives the reason, and writing would not
                    await lease.write(pb.LeaseRequest(**request))
                response = await lease.read()
    except TimeoutError:
        raise PullFailed(f"the holder was silent for {SILENCE_SECONDS:g} s") from None
    except asyncio.InvalidStateError:
        response = grpc.aio.EOF
    if not isinstance(response, pb.LeaseResponse):
        raise PullFailed("the holder ended the lease")
    return response
