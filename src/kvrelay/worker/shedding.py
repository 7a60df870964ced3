"""Gives up a prompt that has waited so long that its answer would come too late."""

import asyncio
import contextlib
from collections.abc import Iterator

from kvrelay.engine.features import Features
from kvrelay.engine.loop import Observer, StepLoop
from kvrelay.errors import Overloaded
from kvrelay.scheduler.sequence import Phase, Sequence
from kvrelay.wire import SHED


@contextlib.contextmanager
def shed_if_unbegun(
    loop: StepLoop,
    sequence: Sequence,
    observer: Observer,
    seconds: float,
    features: Features | None = None,
) -> Iterator[None]:
    """For a sequence that does not sample. It may have pages, and still wait for its rows."""

    def shed() -> None:
        if features and features.is_at_work_on(sequence):
            return
        is_queued = sequence.phase in (Phase.WAITING, Phase.RUNNING)
        if is_queued and not sequence.steps_in_flight and sequence.filled < len(sequence.tokens):
            loop.end(sequence)
            observer.failed(Overloaded(SHED))

    with contextlib.ExitStack() as stack:
        if seconds:
            stack.callback(asyncio.get_running_loop().call_later(seconds, shed).cancel)
        yield
