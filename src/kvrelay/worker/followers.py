"""Starts and watches ranks 1 and up of a tensor-parallel worker. Rank 0 is the worker itself."""

import asyncio
import contextlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from kvrelay.channels import open_channel
from kvrelay.engine.assembly import Blueprint
from kvrelay.settings import LogSettings, TransferSettings, environment_with, handed_over
from kvrelay.transfer.remote_shard import RemoteShard
from kvrelay.v1.rank_pb2 import DescribeShardRequest
from kvrelay.v1.rank_pb2_grpc import RankStub

log = logging.getLogger(__name__)

_START_SECONDS = 600  # after rank 0 is ready, which it cannot be long before the others


@dataclass(frozen=True)
class RankOrders:
    """What a follower is told, beside the worker's settings."""

    rank: int
    worker_id: str
    leader_pid: int
    private_folder: str
    model_folder: str
    dummy_weights: bool

    @property
    def address(self) -> str:
        return f"unix:{self.private_folder}/rank-{self.rank}"

    @property
    def meeting(self) -> Path:
        return Path(self.private_folder, "meeting")


@dataclass(frozen=True)
class Follower:
    orders: RankOrders
    steps: IO[bytes]

    async def shard(self) -> RemoteShard:
        rank = RankStub(open_channel(self.orders.address))
        request = DescribeShardRequest()
        answer = await rank.DescribeShard(request, wait_for_ready=True, timeout=_START_SECONDS)
        return RemoteShard(rank, answer.shard)


@contextlib.contextmanager
def started_followers(
    worker_id: str, blueprint: Blueprint, transfer: TransferSettings
) -> Iterator[list[Follower]]:
    """If one of them ends inside the block, so does this whole process."""
    if blueprint.settings.tp_size == 1:
        yield []
        return
    blueprint.spec()  # so that a mistake is reported once, and not by every rank
    groups = (blueprint.settings, blueprint.gpus, transfer, handed_over(LogSettings))
    with contextlib.ExitStack() as stack:
        private = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvrelay-"))
        shared = (worker_id, os.getpid(), private, str(blueprint.folder), blueprint.dummy_weights)
        everyone = [RankOrders(rank, *shared) for rank in range(1, blueprint.settings.tp_size)]
        yield [
            stack.enter_context(_follower(orders, environment_with(orders, *groups)))
            for orders in everyone
        ]


@contextlib.contextmanager
def _follower(orders: RankOrders, environment: dict[str, str]) -> Iterator[Follower]:
    def on_death() -> None:
        # Our threads may be inside a collective that will never end, so there is no unwinding.
        log.error("Rank %d ended with status %d; stopping the worker.", orders.rank, process.wait())
        shutil.rmtree(orders.private_folder, ignore_errors=True)
        os._exit(1)

    command = [sys.executable, "-P", "-m", "kvrelay.worker.rank"]
    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, process_group=0)
    assert process.stdin is not None
    loop, death = asyncio.get_running_loop(), os.pidfd_open(process.pid)
    loop.add_reader(death, on_death)
    try:
        yield Follower(orders, process.stdin)
    finally:
        loop.remove_reader(death)
        os.close(death)
        process.kill()
        process.wait()
