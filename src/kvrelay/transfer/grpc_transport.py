"""Pages as gRPC messages, for hosts without NIXL."""

import asyncio
from collections.abc import AsyncIterator

import grpc
import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.pool import KvPool
from kvrelay.transfer.transport import PullFailed
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import PageLenderStub

_PIECE_BYTES = 1 << 20
_CALL_SECONDS = 30


async def page_bytes(pool: KvPool, pages: list[int]) -> AsyncIterator[bytes]:
    """The holder's side. Copies leave the event loop, since a GPU's wait for its running step."""
    for piece in _pieces(pool, pages):
        yield await asyncio.to_thread(_copy_out, piece)


class GrpcReader:
    transport = "grpc"

    def __init__(self, lender: PageLenderStub, pool: KvPool) -> None:
        self._lender = lender
        self._pool = pool

    async def read(self, ticket: str, remote: list[int], local: list[int]) -> None:
        request = pb.ReadPagesRequest(ticket=ticket, pages=remote)
        call = self._lender.ReadPages(request, timeout=_CALL_SECONDS)
        try:
            for piece in _pieces(self._pool, local):
                response = await call.read()
                data = b"" if response is grpc.aio.EOF else response.data
                if len(data) != len(piece):
                    raise PullFailed("the holder sent too few bytes")
                await asyncio.to_thread(_copy_in, piece, data)
        except grpc.aio.AioRpcError as error:
            raise PullFailed(f"{error.code().name}: {error.details()}") from error
        finally:
            call.cancel()

    def close(self) -> None:
        """Nothing to do: the channel belongs to the peer."""


def _pieces(pool: KvPool, pages: list[int]) -> list[Tensor]:
    return [piece for page in pages for piece in pool.raw[page].split(_PIECE_BYTES)]


def _copy_out(piece: Tensor) -> bytes:
    return piece.cpu().numpy().tobytes()


def _copy_in(piece: Tensor, data: bytes) -> None:
    piece.copy_(torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy()))
