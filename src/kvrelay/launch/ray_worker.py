"""One worker on Ray, as its launcher sees it: an actor in a placement group of its own.

Ray restarts the actor when it or its node dies, perhaps elsewhere.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvrelay.launch.ray_actor import ActorConfig, ActorStatus, WorkerActor
from kvrelay.launch.ray_resources import Bundle

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_WARN_AFTER_SECONDS = 15
_RECREATE_SECONDS = 5

# A call outlasts a restart, so one that fails means that Ray has given up on the actor.
_Actor: Any = ray.remote(max_restarts=-1, max_task_retries=-1)(WorkerActor)


class RayWorker:
    def __init__(
        self, config: ActorConfig, bundle: Bundle, timeout: float, on_move: Callable[[str], None]
    ) -> None:
        self.service = config.role
        self._config, self._bundle, self._on_move = config, bundle, on_move
        self._group = ray.util.placement_group([bundle])
        self._timeout = timeout
        self._address: str | None = None
        self._actor: Any = None
        self._call: Any = None
        self._called_at = self._due_at = time.monotonic()
        self._has_warned = False
        self._may_drain = False

    def ending(self) -> str | None:
        """Never blocks: it either polls the actor, or checks whether the last poll has returned."""
        now = time.monotonic()
        may_drain, self._may_drain = self._may_drain, False
        if self._call is None:
            if now >= self._due_at:
                self._actor = self._actor or self._new_actor()
                self._call, self._called_at = self._actor.poll.remote(may_drain), now
            return None
        if not ray.wait([self._call], timeout=0)[0]:
            return self._overdue(now - self._called_at)
        call, self._call, self._has_warned = self._call, None, False
        try:
            status: ActorStatus = ray.get(call)
        except RayError as error:
            ray.kill(self._actor)
            self._actor, self._due_at = None, now + _RECREATE_SECONDS
            cause = str(error).strip().splitlines()[-1]
            hint = "" if self._address else " Every node needs this version of kvrelay."
            return f"Ray gave up on a {self.service} actor ({cause}).{hint}"
        self._due_at = now + _POLL_SECONDS
        if status.address != self._address:
            if self._address:
                log.warning("The %s worker at %s has moved.", self.service, self._address)
            self._address = status.address
            self._on_move(status.address)
        return status.ending

    def plan_restart(self) -> None:
        """Nothing to do here: Ray restarts the actor, and the actor restarts the worker."""

    def restart_if_due(self) -> None:
        """Nothing to do here: Ray restarts the actor, and the actor restarts the worker."""

    def drain_if_requested(self) -> None:
        """The actor drains the worker, if the next `ending` polls it."""
        self._may_drain = True

    def ask_to_stop(self) -> None:
        self._call = self._actor.stop.remote() if self._actor and self._address else None

    def wait_or_kill(self, deadline: float) -> None:
        if self._call is not None:
            ray.wait([self._call], timeout=max(0, deadline - time.monotonic()))
        ray.util.remove_placement_group(self._group)  # which kills the actor

    def _new_actor(self) -> Any:
        return _Actor.options(
            num_cpus=self._bundle["CPU"],
            num_gpus=self._bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, 0),
        ).remote(self._config)

    def _overdue(self, seconds: float) -> str | None:
        """Only a first placement can time out. After it, the other workers are serving."""
        needs = " and ".join(f"{amount:g} {name}" for name, amount in self._bundle.items())
        if self._address is None and seconds > self._timeout:
            return (
                f"Ray found no node with {needs} free for a {self.service} worker in "
                f"{self._timeout:g} s: add nodes, ask for fewer workers, or raise --ray-timeout."
            )
        if seconds > _WARN_AFTER_SECONDS and not self._has_warned:
            log.warning("A %s worker is waiting for a Ray node with %s.", self.service, needs)
            self._has_warned = True
        return None
