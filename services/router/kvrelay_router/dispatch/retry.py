"""The retry policy: what a sequence of any kind does after a failed attempt.

It does no I/O and reads no clock. `Dispatcher.run` does the waiting.
"""

import enum
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kvrelay.errors import Overloaded, Unavailable
from kvrelay_router.core.request_state import RequestState

log = logging.getLogger(__name__)


class WorkerLost(Exception):
    """The worker has gone. Every token that it sent has been delivered."""


class WorkerLeaving(Exception):
    """The decode worker is draining, and another can go on from the tokens delivered."""


class Retry(enum.Enum):
    NOW = enum.auto()
    AFTER_FLEET_CHANGE = enum.auto()
    AFTER_BATCH_PROGRESS = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    max_migrations: int

    def after_failure(
        self,
        state: RequestState,
        error: Exception,
        worker: str,
        alternatives: Iterable[str],
        now: float,
    ) -> Retry:
        """Records the failure in `state`. Raises `Unavailable` if it has lost too many workers.

        `worker` is the address that was tried, and `alternatives` are those that had capacity.
        """
        match error:
            case WorkerLost() | WorkerLeaving():
                state.stats = replace(state.stats, migrations=state.stats.migrations + 1)
                if isinstance(error, WorkerLost):  # a drain is no sign that the request is at fault
                    self._count_loss(state)
                return Retry.NOW
            case Unavailable():  # its weights or adapters changed, and it is about to say so
                return Retry.AFTER_FLEET_CHANGE
            case Overloaded() if state.queue_timeout(now) > 0:
                state.refused_by |= {worker}
                if not state.refused_by.issuperset(alternatives):
                    return Retry.NOW
                # A `param` names what is too costly in the request, and then waiting cannot help.
                if state.batch and not error.param:
                    state.refused_by = frozenset()
                    return Retry.AFTER_BATCH_PROGRESS
        return Retry.NEVER

    def may_use_prefill(self, state: RequestState) -> bool:
        """Its prompt may be what kills prefill workers, so past the limit decode computes it."""
        return len(state.failed_kv_sources) <= self.max_migrations

    def _count_loss(self, state: RequestState) -> None:
        state.lost_workers += 1
        if state.lost_workers > self.max_migrations:
            raise Unavailable(
                f"The request lost its worker, and may move at most {self.max_migrations} "
                "times (--max-migrations)."
            )
        log.info("Request %r lost its worker, and will move.", state.id)
