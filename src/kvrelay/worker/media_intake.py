"""The MediaIntake service. A worker cannot call a router, so it says in its heartbeats what it
wants, and a router that holds it sends it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay.errors import RequestError
from kvrelay.media.layout import media_digest
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import MediaIntakeServicer
from kvrelay.wire import SILENCE_SECONDS

MAX_ITEM_BYTES = 4 << 30
_PATIENCE_SECONDS = 60.0


@dataclass
class _Want:
    tensors: bytes = b""
    is_arriving: bool = False
    waiters: int = 0
    has_come: asyncio.Event = field(default_factory=asyncio.Event)


class MediaIntake(MediaIntakeServicer):
    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.received_bytes = 0
        self._wants: dict[bytes, _Want] = {}

    @property
    def wanted(self) -> list[bytes]:
        wants = self._wants.items()
        return [digest for digest, want in wants if not (want.tensors or want.is_arriving)]

    async def fetch(self, digest: bytes) -> bytes:
        want = self._wants.setdefault(digest, _Want())
        want.waiters += 1
        self.on_change()
        try:
            await asyncio.wait_for(want.has_come.wait(), _PATIENCE_SECONDS)
            return want.tensors
        except TimeoutError:
            raise RequestError("No router sent the request's image or video.") from None
        finally:
            want.waiters -= 1
            if not want.waiters:
                del self._wants[digest]

    async def Upload(
        self, _: AsyncIterator[pb.UploadRequest], context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.UploadResponse:
        first = await _next_chunk(context) or pb.UploadRequest()
        if first.digest not in self.wanted:
            return pb.UploadResponse()
        want = self._wants[first.digest]
        want.is_arriving = True
        try:
            chunks = await self._receive(want, first, context)
            tensors, digest = await asyncio.to_thread(_joined, chunks)
            if digest != first.digest:
                await context.abort(grpc.StatusCode.DATA_LOSS, "the bytes have another digest")
            want.tensors = tensors
            want.has_come.set()
        finally:
            want.is_arriving = False
        return pb.UploadResponse()

    async def _receive(
        self,
        want: _Want,
        chunk: pb.UploadRequest | None,
        context: grpc.aio.ServicerContext[Any, Any],
    ) -> list[bytes]:
        chunks, size = [], 0
        while chunk and want.waiters and size < MAX_ITEM_BYTES:
            chunks.append(data := chunk.data)
            size += len(data)
            self.received_bytes += len(data)
            chunk = await _next_chunk(context)
        return chunks


async def _next_chunk(context: grpc.aio.ServicerContext[Any, Any]) -> pb.UploadRequest | None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(SILENCE_SECONDS):
            chunk = await context.read()
        return chunk if isinstance(chunk, pb.UploadRequest) else None
    return None


def _joined(chunks: list[bytes]) -> tuple[bytes, bytes]:
    tensors = b"".join(chunks)
    return tensors, media_digest(tensors)
