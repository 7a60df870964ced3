"""The `Cluster` over real workers: it places each sequence, runs it, and retries it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import closing, contextmanager, nullcontext

from kvrelay.config.settings import RouterSettings
from kvrelay.errors import Overloaded
from kvrelay_router.core.admin import AbortOrder, WorkerInfo
from kvrelay_router.core.cluster import ModelCatalog, ModelLimits
from kvrelay_router.core.request_state import RequestKind, RequestState, TokenUpdate
from kvrelay_router.dispatch.admin import ClusterAdmin
from kvrelay_router.dispatch.attempt import Attempt, DecodeAttempt, DispatchContext, PromptAttempt
from kvrelay_router.dispatch.eligibility import WorkerFilter
from kvrelay_router.dispatch.responses import ReplicatedResponses
from kvrelay_router.dispatch.retry import Retry, RetryPolicy
from kvrelay_router.routing.placement import Placement, in_time, with_capacity
from kvrelay_router.routing.policies import POLICIES
from kvrelay_router.runtime.coalescing import Coalesced
from kvrelay_router.workers.client import WorkerClient
from kvrelay_router.workers.registry import WorkerRegistry

_FLEET_CHANGE_SECONDS = 0.1  # at most; the change may have come before the refusal did
_LONG_PROMPT_TOKENS = 8192  # hashing and serializing so many takes about a millisecond


class Dispatcher:
    """It reads the time only from the clock that was handed to `registry`."""

    def __init__(self, registry: WorkerRegistry, settings: RouterSettings) -> None:
        self.admin = ClusterAdmin(registry)
        self.responses = ReplicatedResponses(registry)
        self.filter = WorkerFilter(registry)
        self._registry = registry
        self._clock = registry.clock
        policy = POLICIES[settings.routing_policy]()
        self._placement = Placement[WorkerClient](policy, settings.disaggregate)
        self._retry = RetryPolicy(settings.max_migrations)
        self._context = DispatchContext(registry, self.filter, self._placement, self._retry)
        self._starting_long_prompt = asyncio.Lock()
        self._read_workers = Coalesced(self._ask_workers)

    async def run(self, state: RequestState) -> AsyncGenerator[TokenUpdate, None]:
        """One generator for all attempts, because every token would pay for each layer."""
        state.start(self._clock.now())
        with self._registry.media.holding(state.media.tensors) if state.media else nullcontext():
            while True:
                await self._yield_to_streams(state)
                eligible = await self.filter.wait_for_decode(state)
                if self._may_be_shed_as_late(state):
                    eligible = in_time(eligible, state.deadline, state.sampling.max_new_tokens)
                available = self._available(state, eligible)
                with self._attempt(state, available or eligible) as attempt:
                    try:
                        while not (update := await attempt.next_update()).finish:
                            yield update
                        if state.batch:
                            state.batch.note_progress()
                        yield update
                        return
                    except Exception as error:
                        # Any decode worker can score or pool what a prefill worker refused.
                        others = eligible if attempt.worker.role == "prefill" else available
                        tried, now = attempt.worker.address, self._clock.now()
                        alternatives = [worker.address for worker in others]
                        retry = self._retry.after_failure(state, error, tried, alternatives, now)
                        if retry is Retry.NEVER:
                            raise
                if retry is Retry.AFTER_FLEET_CHANGE:
                    await self._registry.next_change(_FLEET_CHANGE_SECONDS)
                elif retry is Retry.AFTER_BATCH_PROGRESS and state.batch:
                    await state.batch.wait_for_capacity()

    async def _yield_to_streams(self, state: RequestState) -> None:
        """One pass of the event loop starts one sequence of each call, and one long prompt in all.

        Streams that are under way go on in between.
        """
        is_long = len(state.tokens) > _LONG_PROMPT_TOKENS
        if state.batch or is_long:
            async with (
                state.batch.starting if state.batch else nullcontext(),
                self._starting_long_prompt if is_long else nullcontext(),
            ):
                await asyncio.sleep(0)

    def _may_be_shed_as_late(self, state: RequestState) -> bool:
        """A high priority passes the requests that make a worker slow."""
        if state.kind is not RequestKind.GENERATE or state.priority > 0:
            return False
        return not (
            state.has_begun or state.stats.migrations or self._placement.is_running(state.group)
        )

    def _available(self, state: RequestState, workers: list[WorkerClient]) -> list[WorkerClient]:
        """Those that have capacity. With none, one is tried anyway: its own queue decides."""
        refused_by = state.refused_by
        return [w for w in with_capacity(workers, state.priority) if w.address not in refused_by]

    @contextmanager
    def _attempt(self, state: RequestState, workers: list[WorkerClient]) -> Iterator[Attempt]:
        """Starts the sequence on one of these decode workers, or on a prefill worker for it."""
        state.hash_pages(self.filter.adapter_id(state))
        placement, hashes = self._placement, state.page_hashes
        with placement.assign(state.group, workers, hashes) as (decode, has_leader):
            attempt: Attempt
            if state.kind is RequestKind.GENERATE:
                attempt = DecodeAttempt(state, decode, self._context, has_leader)
            else:
                prefill = self.filter.eligible(state, "prefill")
                prefill = [worker for worker in prefill if worker.address not in state.refused_by]
                worker = placement.scoring_worker(prefill, decode, hashes)
                attempt = PromptAttempt(state, worker, self._context)
            with closing(attempt):
                yield attempt

    @property
    def is_ready(self) -> bool:
        return self._registry.can_generate

    def limits(self) -> ModelLimits:
        self.filter.check_has_decode_workers()
        assert self._registry.limits
        return self._registry.limits

    def catalog(self) -> ModelCatalog:
        return self._registry.catalog

    def check_capacity(self, priority: int) -> None:
        ready = self._registry.ready("decode")
        if ready and not any(with_capacity(ready, priority)):
            raise Overloaded("Every worker's queue is full (--max-queued-requests).")

    async def abort(self, order: AbortOrder) -> None:
        await self._registry.aborts.broadcast(order, self._registry.members)

    def on_abort(self, obey: Callable[[AbortOrder], None]) -> None:
        self._registry.aborts.on_abort = obey

    async def workers(self) -> list[WorkerInfo]:
        return await self._read_workers()

    async def _ask_workers(self) -> list[WorkerInfo]:
        return list(await asyncio.gather(*(worker.info() for worker in self._registry.clients)))
