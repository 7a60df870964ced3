"""A real router core in front of running workers. `make gpu-check` uses it too, so it imports
nothing that a bare GPU host lacks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, fields
from typing import Any

from kvrelay.config.settings import FleetSettings, RouterSettings
from kvrelay.core.sampling_params import FinishReason, SampledToken, SamplingParams, ScoringParams
from kvrelay.kv_cache.page_cache import PageCounts
from kvrelay.worker.context import WorkerContext
from kvrelay_router.core.cluster import first_update
from kvrelay_router.core.request_state import RequestKind, RequestState, RequestStats, TokenUpdate
from kvrelay_router.dispatch.dispatcher import Dispatcher
from kvrelay_router.workers.registry import WorkerRegistry

_STATE_FIELDS = {each.name for each in fields(RequestState)}


async def until(condition: Callable[[], object], seconds: float = 30) -> None:
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def in_background(coroutine: Coroutine[Any, Any, Any]) -> AsyncIterator[asyncio.Task[Any]]:
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def pages(worker: WorkerContext) -> PageCounts:
    return worker.engine.loop.scheduler.cache.counts()


@dataclass
class Answer:
    tokens: list[SampledToken]
    finish: FinishReason | None
    route: RequestStats


@dataclass
class InProcessCluster:
    dispatcher: Dispatcher
    fleet: WorkerRegistry
    prefill: WorkerContext | None
    decode: WorkerContext

    def stream(
        self, prompt: list[int], max_new_tokens: int = 8, cache_salt: str = "", **options: Any
    ) -> AsyncIterator[TokenUpdate]:
        """`options` are fields of `RequestState` or of `SamplingParams`."""
        of_state = {name: options.pop(name) for name in _STATE_FIELDS & options.keys()}
        sampling = SamplingParams(max_new_tokens, **options)
        return self.dispatcher.run(
            RequestState(
                RequestKind.GENERATE, "test", prompt, sampling, cache_salt=cache_salt, **of_state
            )
        )

    async def score(self, prompt: list[int], scoring: ScoringParams, **options: Any) -> TokenUpdate:
        state = RequestState(RequestKind.SCORE, "test", prompt, scoring=scoring, **options)
        return await first_update(self.dispatcher, state)

    async def pool(self, prompt: list[int], **options: Any) -> TokenUpdate:
        state = RequestState(RequestKind.POOL, "test", prompt, **options)
        return await first_update(self.dispatcher, state)

    async def generate(self, *arguments: Any, **options: Any) -> Answer:
        updates = [update async for update in self.stream(*arguments, **options)]
        tokens = [token for update in updates for token in update.tokens]
        return Answer(tokens, updates[-1].finish, updates[-1].route)

    async def update_weights(self, path: str, version: str = "") -> None:
        await self.dispatcher.admin.update_weights(path, "", version, None)

    async def settle(self) -> None:
        """Wait until no work is left, and check that no page is."""
        workers = list(filter(None, (self.prefill, self.decode)))
        await until(lambda: all(worker.engine.loop.scheduler.is_idle for worker in workers))
        for counts in map(pages, workers):
            assert counts.in_use == 0
            assert counts.free + counts.cached + counts.quarantined == counts.total


@contextlib.asynccontextmanager
async def routed(
    prefill: WorkerContext | None, decode: WorkerContext, **router: Any
) -> AsyncIterator[InProcessCluster]:
    fleet = WorkerRegistry(FleetSettings(prefill.address if prefill else "", decode.address, True))
    async with in_background(fleet.follow()):
        await until(lambda: fleet.can_generate)
        router.setdefault("disaggregate", "always")
        yield InProcessCluster(Dispatcher(fleet, RouterSettings(**router)), fleet, prefill, decode)
