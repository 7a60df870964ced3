"""The reader's side of a lease: fills a sequence's pages from a peer, chunk by chunk."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay.cache.names import content_name
from kvrelay.engine.assembly import LoadedEngine
from kvrelay.scheduler.sequence import Sequence
from kvrelay.telemetry.spans import spanned
from kvrelay.transfer.peers import Peer, Peers
from kvrelay.transfer.shards import Shard
from kvrelay.transfer.transport import JointReader, PoolReader, PullFailed, failing_the_pull
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import SILENCE_SECONDS

Lease = grpc.aio.StreamStreamCall[pb.LeaseRequest, pb.LeaseResponse]

_READ_BYTES = 64 << 20  # so that one time limit fits every read
_READ_SHARE = 1 / 16  # of the pool: what a frozen peer can keep in quarantine for each read


@dataclass
class PullCounters:
    bytes: Counter[str] = field(default_factory=Counter)  # by transport
    read_seconds: float = 0.0
    failures: int = 0
    reads: int = 0
    peer_hit_tokens: int = 0  # pulled from a peer's cache, and not from a prefill


class Puller:
    def __init__(self, engine: LoadedEngine, shards: list[Shard]) -> None:
        self.counters = PullCounters()
        self.peers = Peers()
        self._loop = engine.loop
        self._pool = engine.pool
        self._page_bytes = engine.page_bytes
        self._shards = shards
        limit = min(_READ_BYTES // engine.page_bytes, int(engine.pool.pages * _READ_SHARE))
        self._pages_per_read = max(1, limit)

    async def pull(
        self, sequence: Sequence, source: pb.PageSource, on_tokens: Callable[[int], None]
    ) -> int:
        """Fill what a pulling sequence lacks of what `source` has, and return the tokens that the
        holder had cached.

        After `PullFailed` or cancellation, the sequence must be requeued or ended: what it had
        not yet filled may still be written to.
        """
        length = source.length or sequence.prefix_length
        if length > sequence.prefix_length or source.length % self._pool.page_size:
            raise PullFailed("the offer is not whole pages of these tokens")
        if length <= sequence.filled:
            return sequence.filled
        peer = self.peers.get(source.worker_id, source.address)
        try:
            peer.check_responsive()
            lease = peer.lender.Lease()
            peer.leases += 1
            try:
                return await self._pull_leased(sequence, length, source, peer, lease, on_tokens)
            finally:
                peer.leases -= 1
                lease.cancel()
        except PullFailed:
            self.counters.failures += 1
            peer.drop_reader()
            raise

    async def _pull_leased(
        self,
        sequence: Sequence,
        length: int,
        source: pb.PageSource,
        peer: Peer,
        lease: Lease,
        on_tokens: Callable[[int], None],
    ) -> int:
        size, ticket = self._pool.page_size, source.ticket
        opening = pb.LeaseOpen(
            ticket=ticket,
            content_name=content_name(sequence.root, sequence.tokens[:length], sequence.media),
            first_page=sequence.filled // size,
            wants_shards=peer.reader is None,
        )
        answer = await _ask(lease, open=opening)
        reader = await self._reader(peer, answer)
        while sequence.filled < length:
            answer = await _ask(lease, wait=pb.LeaseWait())
            if sequence.filled + len(answer.pages) * size >= length + size:
                raise PullFailed("the holder announced more pages than the tokens fill")
            for start in range(0, len(answer.pages), self._pages_per_read):
                remote = answer.pages[start : start + self._pages_per_read]
                local = sequence.pages[sequence.filled // size :][: len(remote)].tolist()
                await self._read(peer, reader, source, remote, local)
                # A read from a frozen holder succeeds, and so does one of pages that it has reused.
                await _ask(lease, confirm=pb.LeaseConfirm())
                filled = min(length, sequence.filled + len(remote) * size)
                on_tokens(filled - sequence.filled)
                self.counters.peer_hit_tokens += filled - sequence.filled if source.length else 0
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
        self,
        peer: Peer,
        reader: PoolReader,
        source: pb.PageSource,
        remote: list[int],
        local: list[int],
    ) -> None:
        """The wait can end early, but the read cannot: until it ends, it keeps its pages."""
        cache = self._loop.scheduler.cache
        started = 0.0

        def begin() -> Coroutine[Any, Any, None]:
            nonlocal started
            started = time.monotonic()
            cache.begin_write(local)
            return reader.read(source.ticket, remote, local)

        def ended() -> None:
            cache.end_write(local)
            self._loop.wake()

        size = len(local) * self._page_bytes
        with spanned("transfer", holder=source.worker_id, transport=peer.transport, bytes=size):
            await peer.run_read(begin, ended)
        self.counters.bytes[peer.transport] += size
        self.counters.reads += 1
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
