"""A real router core and real workers, over real sockets, all on the test's event loop."""

import contextlib

from kvrelay.config.settings import (
    EngineSettings,
    GpuSettings,
    ModelSettings,
    TransferSettings,
    WorkerSettings,
)
from kvrelay.worker.main import listening_worker
from kvrelay_decode.service import DECODE
from kvrelay_prefill.service import PREFILL
from tests.support.routing import in_background, pages, routed, until

__all__ = [
    "counters",
    "handed_off",
    "in_background",
    "in_process_cluster",
    "pages",
    "routed",
    "running_worker",
    "until",
]


@contextlib.asynccontextmanager
async def running_worker(
    role, model, transport="grpc", port=0, host="127.0.0.1", model_flags=None, **engine
):
    settings = EngineSettings(**{"max_total_tokens": 4096, **engine})
    groups = (
        ModelSettings(str(model), **model_flags or {}),
        settings,
        GpuSettings(),
        TransferSettings(transport),
    )
    async with (
        listening_worker(role, *groups, WorkerSettings(host, port)) as worker,
        in_background(worker.run()),
    ):
        yield worker


def counters(worker):
    return worker.engine.loop.counters


def handed_off(worker, prompt):
    """The tokens whose KV it takes from prefill: all but the last, or with windows or recurrent
    states, those up to the last page edge that leaves 8 more."""
    config, length = worker.engine.loop.scheduler.config, len(prompt) - 1
    edge = (length - 8) // config.page_size * config.page_size
    return edge if config.groups.has_tail and edge > 0 else length


@contextlib.asynccontextmanager
async def in_process_cluster(
    model, disaggregate="always", colocated=False, prefill_only=None, **options
):
    """`options` go to both workers. Leaving the block checks that no page is left in use."""
    async with contextlib.AsyncExitStack() as stack:
        prefill = None
        if not colocated:
            worker = running_worker(PREFILL, model, **options | (prefill_only or {}))
            prefill = await stack.enter_async_context(worker)
        decode = await stack.enter_async_context(running_worker(DECODE, model, **options))
        cluster = await stack.enter_async_context(
            routed(prefill, decode, disaggregate=disaggregate)
        )
        yield cluster
        await cluster.settle()
