"""Keeps the tensors of running requests, and sends them to the workers that ask."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import grpc

from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import MediaUploadStub

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20  # small enough for tokens and heartbeats to pass in between
_UPLOAD_SECONDS = 60.0


class MediaStore:
    def __init__(self) -> None:
        self._tensors: dict[bytes, bytes] = {}
        self._holders: Counter[bytes] = Counter()
        self._uploads: dict[tuple[MediaUploadStub, bytes], asyncio.Task[None]] = {}

    @contextlib.contextmanager
    def holding(self, tensors: Mapping[bytes, bytes]) -> Iterator[None]:
        self._tensors.update(tensors)
        self._holders.update(tensors.keys())
        try:
            yield
        finally:
            for digest in tensors:
                self._holders[digest] -= 1
                if not self._holders[digest]:
                    del self._holders[digest], self._tensors[digest]

    def upload(self, worker: MediaUploadStub, wanted: Iterable[bytes]) -> None:
        """A worker asks again in each heartbeat, so an upload that fails is retried."""
        for digest in wanted:
            if digest in self._tensors and (worker, digest) not in self._uploads:
                upload = self._upload(worker, digest, self._tensors[digest])
                self._uploads[worker, digest] = asyncio.create_task(upload)

    async def _upload(self, worker: MediaUploadStub, digest: bytes, tensors: bytes) -> None:
        chunks = (
            pb.UploadRequest(digest=digest, data=tensors[start : start + _CHUNK_BYTES])
            for start in range(0, len(tensors), _CHUNK_BYTES)
            if digest in self._tensors
        )
        try:
            await worker.Upload(chunks, timeout=_UPLOAD_SECONDS)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError) as error:
            log.debug("An upload of media failed: %s", error)
        finally:
            del self._uploads[worker, digest]
