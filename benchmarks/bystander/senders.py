"""Requests that are serialized beforehand, and whose replies are read but never parsed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import grpc
import orjson
from google.protobuf.message import Message

from benchmarks.rig.service import Service

OK, BUSY = "ok", "busy"
_GRPC_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # a connection for each caller
]


@dataclass(frozen=True)
class HttpCall:
    path: str
    body: bytes

    async def send(self, router: Service) -> str:
        """`OK`, `BUSY`, or the status of any other refusal."""
        unlimited = aiohttp.ClientTimeout()
        request = aiohttp.request(
            "POST",
            router.url + self.path,
            data=self._chunks(),
            timeout=unlimited,
            headers={"Content-Length": str(len(self.body))},
        )
        async with request as response:
            async for _ in response.content.iter_any():
                pass
        return {200: OK, 429: BUSY}.get(response.status, str(response.status))

    async def _chunks(self) -> AsyncIterator[bytes]:
        for start in range(0, len(self.body), 2**20):
            yield self.body[start : start + 2**20]


@dataclass(frozen=True)
class RawHttpCall:
    """Bytes that no HTTP client would send."""

    data: bytes

    async def send(self, router: Service) -> str:
        host, port = router.url.removeprefix("http://").split(":")
        reader, writer = await asyncio.open_connection(host, int(port))
        status = asyncio.create_task(reader.readline())
        with contextlib.closing(writer):
            with contextlib.suppress(ConnectionError):
                for start in range(0, len(self.data), 2**20):
                    writer.write(self.data[start : start + 2**20])
                    await writer.drain()
            try:
                code = (await status).split()[1].decode()
            except (ConnectionError, IndexError):
                return "closed"
        return OK if code == "200" else code


@dataclass(frozen=True)
class GrpcCall:
    method: str
    message: bytes

    async def send(self, router: Service) -> str:
        async with grpc.aio.insecure_channel(router.address, _GRPC_OPTIONS) as channel:
            try:
                # On the wire, a unary reply is a stream of one.
                call: Any = channel.unary_stream(self.method)
                async for _ in call(self.message):
                    pass
            except grpc.aio.AioRpcError as error:
                is_full = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
                is_too_large = "larger than max" in (error.details() or "")
                return BUSY if is_full and not is_too_large else error.code().name
        return OK


Call = HttpCall | RawHttpCall | GrpcCall


def post(path: str, **body: Any) -> HttpCall:
    return HttpCall(path, orjson.dumps(body))


def rpc(method: str, message: Message | bytes) -> GrpcCall:
    serialized = message if isinstance(message, bytes) else message.SerializeToString()
    return GrpcCall(f"/kvrelay.v1.Inference/{method}", serialized)
