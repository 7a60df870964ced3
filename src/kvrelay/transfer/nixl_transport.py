"""One-sided READs with NIXL: RDMA where there is a card, else cross-memory attach or TCP."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from kvrelay.engine.pool import KvPool
from kvrelay.errors import SetupError
from kvrelay.transfer.transport import PullFailed
from kvrelay.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_FIRST_POLL_SECONDS = 0.001
_SLOWEST_POLL_SECONDS = 0.1


class NixlAgent:
    """This worker's pool, registered with NIXL."""

    def __init__(self, name: str, pool: KvPool) -> None:
        try:
            # The high-level API fixes the progress thread's delay at 0, which spins a whole core.
            from nixl import _bindings as nixl
        except ImportError as error:
            raise SetupError("NIXL is not installed: `pip install nixl`.") from error
        self._nixl = nixl
        self._page_bytes = pool.page_bytes
        self._errors = tuple(getattr(nixl, each) for each in dir(nixl) if each.endswith("Error"))
        # Posting a read blocks while cross-memory attach copies, so calls leave the event loop.
        self._thread = ThreadPoolExecutor(1, "nixl")

        self.pool = pb.LeaseNixlPool(base_address=pool.raw.data_ptr(), device=pool.raw.device.index)
        region = (self.pool.base_address, pool.raw.numel(), self.pool.device, "")
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = 100_000  # microseconds asleep at most; traffic wakes it sooner
        try:
            self._agent = nixl.nixlAgent(name, config)
            backend = self._agent.createBackend("UCX", {})
            self._agent.registerMem(
                nixl.nixlRegDList(self._segment(self.pool), [region]), [backend]
            )
            self.pool.agent_metadata = self._agent.getLocalMD()
        except self._errors as error:
            raise SetupError(
                f"NIXL could not register the KV pool ({error}): check UCX_TLS, UCX_NET_DEVICES "
                "and the locked-memory limit, or use --transport grpc."
            ) from error

    async def connect(self, pool: pb.LeaseNixlPool) -> "NixlReader":
        return NixlReader(
            self, await self._call(self._agent.loadRemoteMD, pool.agent_metadata), pool
        )

    async def read(
        self, peer: bytes, pool: pb.LeaseNixlPool, remote: list[int], local: list[int]
    ) -> None:
        ranges = self._ranges(self.pool, local), self._ranges(pool, remote)
        handle = await self._call(self._agent.createXferReq, self._nixl.NIXL_READ, *ranges, peer)
        try:
            # Releasing the handle would not stop the bytes, so a read is followed to its end.
            status = await self._call(self._agent.postXferReq, handle)
            pause = _FIRST_POLL_SECONDS
            while status == self._nixl.NIXL_IN_PROG:
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, _SLOWEST_POLL_SECONDS)
                status = await self._call(self._agent.getXferStatus, handle)
            if status != self._nixl.NIXL_SUCCESS:
                raise PullFailed(f"NIXL: {status}")
        finally:
            self._thread.submit(self._clean_up, self._agent.releaseXferReq, handle)

    def forget(self, peer: bytes) -> None:
        self._thread.submit(self._clean_up, self._agent.invalidateRemoteMD, peer)

    async def _call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return await asyncio.wrap_future(self._thread.submit(method, *arguments))
        except self._errors as error:
            raise PullFailed(f"NIXL: {error}") from error

    def _clean_up(self, method: Callable[[Any], Any], argument: Any) -> None:
        with contextlib.suppress(*self._errors):  # NIXL drops a disconnected peer by itself
            method(argument)

    def _ranges(self, pool: pb.LeaseNixlPool, pages: list[int]) -> Any:
        ranges = np.empty((len(pages), 3), dtype=np.uint64)
        ranges[:, 0] = np.array(pages, dtype=np.uint64) * self._page_bytes + pool.base_address
        ranges[:, 1:] = (self._page_bytes, pool.device)
        return self._nixl.nixlXferDList(self._segment(pool), ranges)

    def _segment(self, pool: pb.LeaseNixlPool) -> Any:
        return self._nixl.VRAM_SEG if pool.HasField("device") else self._nixl.DRAM_SEG


class NixlReader:
    transport = "nixl"

    def __init__(self, agent: NixlAgent, peer: bytes, pool: pb.LeaseNixlPool) -> None:
        self._agent = agent
        self._peer = peer
        self._pool = pool

    async def read(self, ticket: str, remote: list[int], local: list[int]) -> None:
        await self._agent.read(self._peer, self._pool, remote, local)

    def close(self) -> None:
        self._agent.forget(self._peer)


def start_nixl(transport: str, name: str, pool: KvPool) -> NixlAgent | None:
    """The agent that --transport asks for, or None for gRPC."""
    if transport == "grpc":
        return None
    try:
        return NixlAgent(name, pool)
    except SetupError as error:
        if transport == "nixl":
            raise
        log.warning("%s Until then, pages travel over gRPC.", error)
        return None
