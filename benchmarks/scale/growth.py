"""How time and memory grow when the work is ten times as much.

Each case sets up work of a given size, and returns the call that does it.
"""

import gc
import itertools
import random
import time
import tracemalloc
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

from benchmarks.scale.growth_of_text import Work, answering, holding_back, one_request
from kvrelay.core.clock import LOOP_CLOCK
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.kv_cache.host_tier import HostTier
from kvrelay.kv_cache.page_cache import PageCache
from kvrelay.kv_cache.page_hash import PageHash, extend_hashes
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay_router.core.admin import AbortOrder
from kvrelay_router.serving.abort import AbortSignals
from kvrelay_router.workers.prefix_index import PrefixIndex

FACTOR = 10
# Times the factor. Ten times the data misses the CPU's caches more; quadratic work would give 10.
TARGET_RATIO = 2.0

_PAGE, _ROOT = 16, bytes(16)
_RUNS = 3


def hashing_a_prompt(tokens: int) -> Work:
    prompt = list(range(tokens))
    return lambda: extend_hashes([], _ROOT, prompt, _PAGE)


def hashing_an_answer(tokens: int) -> Work:
    def work() -> None:
        names, sequence = list[PageHash](), []
        for token in range(tokens):
            sequence.append(token)
            extend_hashes(names, _ROOT, sequence, _PAGE)

    return work


def _scheduler(streams: int, slots: int) -> tuple[Scheduler, list[Sequence]]:
    scheduler = Scheduler(SchedulerConfig(_PAGE, slots, 4096, 512), PageCache(streams * 8))
    sequences = [
        Sequence(Kind.GENERATE, [n] * 4 * _PAGE, SamplingParams(16), root=_ROOT)
        for n in range(streams)
    ]
    return scheduler, sequences


def _arrive(scheduler: Scheduler, sequences: list[Sequence]) -> None:
    for sequence in sequences:
        scheduler.submit(sequence)
        scheduler.admit()  # as the step loop does at every wake


def admitting(streams: int) -> Work:
    """Half find a running slot, and the others queue."""
    scheduler, sequences = _scheduler(streams, streams // 2)
    return lambda: _arrive(scheduler, sequences)


def ending(streams: int) -> Work:
    """In any order, while the queue takes their slots."""
    scheduler, sequences = _scheduler(streams, streams // 2)
    _arrive(scheduler, sequences)
    random.Random(0).shuffle(sequences)

    def work() -> None:
        for sequence in sequences:
            scheduler.end(sequence)
            scheduler.admit()

    return work


def aborting(streams: int) -> Work:
    """On the router, each by its id."""
    obeyers: list[Callable[[AbortOrder], None]] = []
    signals = AbortSignals(cast(Any, SimpleNamespace(on_abort=obeyers.append)))
    requests = [one_request(str(number)) for number in range(streams)]

    def work() -> None:
        with signals.watch(requests):
            for request in requests:
                obeyers[0](AbortOrder("", request.id))

    return work


def _fill(cache: PageCache, pages: int, first: int, tier: HostTier | None = None) -> None:
    for number in range(first, first + pages):
        while tier and (copies := tier.take_copies()):
            tier.finish(*copies)
        cache.release([cache.allocate()], [number.to_bytes(16)])


def evicting(pages: int, has_tier: bool = False) -> Work:
    cache = PageCache(pages)
    tier = HostTier(cache, 2 * pages, max_per_save=8) if has_tier else None
    _fill(cache, pages, 0, tier)
    return lambda: _fill(cache, pages, pages, tier)


def telling_a_router(pages: int) -> Work:
    """The snapshot that a watch stream starts with, on both sides."""
    cache = PageCache(pages)
    _fill(cache, pages, 0)

    def work() -> None:
        known = PrefixIndex(LOOP_CLOCK)
        with cache.directory.followed(lambda: None) as changes:
            while changes:
                known.update(*map(b"".join, changes.take(1024)))
        assert len(known) == pages

    return work


# With the usual size.
CASES: dict[str, tuple[Callable[[int], Work], int]] = {
    "tokens of an answer: text, stop strings, whole reply": (answering, 2000),
    "tokens that nearly match a long stop string": (holding_back, 2000),
    "tokens of a prompt: hashing its pages": (hashing_a_prompt, 8000),
    "tokens of an answer: hashing its pages": (hashing_an_answer, 2000),
    "streams: queueing and admission": (admitting, 1000),
    "streams: ending them": (ending, 1000),
    "streams: aborting each by its id": (aborting, 1000),
    "cached pages: eviction": (evicting, 10_000),
    "cached pages: eviction to the host tier": (lambda pages: evicting(pages, True), 10_000),
    "cached pages: a new router's snapshot": (telling_a_router, 10_000),
}


def _seconds(work: Work) -> float:
    gc.collect()
    started = time.thread_time()
    work()
    return time.thread_time() - started


def _peak_bytes(work: Work) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure() -> dict[str, dict[str, float]]:
    """A ratio is of the cost of one token, stream or page: 1 is linear."""
    figures = {}
    for name, (case, usual) in CASES.items():
        sizes = usual, usual * FACTOR
        small, large = (min(map(_seconds, map(case, itertools.repeat(n, _RUNS)))) for n in sizes)
        few, many = (_peak_bytes(case(size)) for size in sizes)
        figures[name] = {
            "usual_size": usual,
            "usual_ms": small * 1e3,
            "tenfold_ms": large * 1e3,
            "time_ratio": large / small / FACTOR,
            "memory_ratio": many / few / FACTOR,
        }
    return figures
