"""The workers that this one has pulled from."""

import asyncio
import time

from kvrelay.channels import open_channel
from kvrelay.transfer.transport import PoolReader
from kvrelay.v1.worker_pb2_grpc import PageLenderStub

_IDLE_SECONDS = 600


class Peer:
    def __init__(self, address: str) -> None:
        self.address = address
        self._channel = open_channel(address)
        self.lender = PageLenderStub(self._channel)
        self.reader: PoolReader | None = None  # set by the first lease
        self.transport = ""
        self.meeting = asyncio.Lock()
        self.leases = 0
        self.reads: set[asyncio.Task[None]] = set()
        self.abandoned_pages = 0  # those of reads that nobody waits for, and that have not ended
        self.last_used = time.monotonic()

    @property
    def is_in_use(self) -> bool:
        return bool(self.leases or self.reads)

    def drop_reader(self) -> None:
        """Meet the peer afresh at the next lease, once nothing is using the old connection."""
        if self.reader and not self.is_in_use:
            self.reader.close()
            self.reader = None


class Peers:
    """Keyed by worker id, which is new at each start: a restarted worker is a stranger."""

    def __init__(self) -> None:
        self._peers: dict[str, Peer] = {}

    def __contains__(self, worker_id: str) -> bool:
        return worker_id in self._peers

    def get(self, worker_id: str, address: str) -> Peer:
        now = time.monotonic()
        for other_id, other in list(self._peers.items()):
            is_gone = other.address == address or now - other.last_used > _IDLE_SECONDS
            if other_id != worker_id and is_gone and not other.is_in_use:
                self._peers.pop(other_id).drop_reader()  # its channel closes when collected
        if worker_id not in self._peers:
            self._peers[worker_id] = Peer(address)
        peer = self._peers[worker_id]
        peer.last_used = now
        return peer
