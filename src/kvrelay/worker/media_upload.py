"""The MediaUpload service. A worker cannot call a router, so it says in its heartbeats what it
wants, and a router that holds it sends it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import grpc

from kvrelay.core.media_layout import media_digest
from kvrelay.errors import RequestError
from kvrelay.rpc.convert import Context
from kvrelay.rpc.protocol import SILENCE_SECONDS
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import MediaUploadServicer

MAX_ITEM_BYTES = 4 << 30
_FETCH_SECONDS = 60.0


@dataclass
class _PendingItem:
    tensors: bytes = b""
    is_arriving: bool = False
    waiters: int = 0
    has_arrived: asyncio.Event = field(default_factory=asyncio.Event)


class MediaUploadService(MediaUploadServicer):
    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.received_bytes = 0
        self._pending: dict[bytes, _PendingItem] = {}

    @property
    def wanted(self) -> list[bytes]:
        pending = self._pending.items()
        return [digest for digest, item in pending if not (item.tensors or item.is_arriving)]

    async def fetch(self, digest: bytes) -> bytes:
        item = self._pending.setdefault(digest, _PendingItem())
        item.waiters += 1
        self.on_change()
        try:
            await asyncio.wait_for(item.has_arrived.wait(), _FETCH_SECONDS)
            return item.tensors
        except TimeoutError:
            raise RequestError("No router sent the request's image or video.") from None
        finally:
            item.waiters -= 1
            if not item.waiters:
                del self._pending[digest]

    async def Upload(
        self, _: AsyncIterator[pb.UploadRequest], context: Context
    ) -> pb.UploadResponse:
        first = await _next_chunk(context) or pb.UploadRequest()
        if first.digest not in self.wanted:
            return pb.UploadResponse()
        item = self._pending[first.digest]
        item.is_arriving = True
        try:
            chunks = await self._receive(item, first, context)
            tensors, digest = await asyncio.to_thread(_joined, chunks)
            if digest != first.digest:
                await context.abort(grpc.StatusCode.DATA_LOSS, "the bytes have another digest")
            item.tensors = tensors
            item.has_arrived.set()
        finally:
            item.is_arriving = False
        return pb.UploadResponse()

    async def _receive(
        self, item: _PendingItem, chunk: pb.UploadRequest | None, context: Context
    ) -> list[bytes]:
        chunks, size = [], 0
        while chunk and item.waiters and size < MAX_ITEM_BYTES:
            chunks.append(data := chunk.data)
            size += len(data)
            self.received_bytes += len(data)
            chunk = await _next_chunk(context)
        return chunks


async def _next_chunk(context: Context) -> pb.UploadRequest | None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(SILENCE_SECONDS):
            chunk = await context.read()
        return chunk if isinstance(chunk, pb.UploadRequest) else None
    return None


def _joined(chunks: list[bytes]) -> tuple[bytes, bytes]:
    tensors = b"".join(chunks)
    return tensors, media_digest(tensors)
