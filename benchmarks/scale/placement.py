"""The CPU time to choose a request's workers in a large fleet, hashing its pages included."""

import asyncio
import gc
import math
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable

from kvrelay.core.clock import LOOP_CLOCK
from kvrelay.kv_cache.page_hash import HASH_BYTES
from kvrelay_router.core.request_state import HashScheme, PromptHashes
from kvrelay_router.routing.placement import CacheMiss, KvSources, Placement, in_time, with_capacity
from kvrelay_router.routing.policies import CacheAware
from kvrelay_router.workers.state import WorkerState

TARGET_MS = 1.0

_PAGE_SIZE, _VOCAB = 16, 128256
_PREFILL_SHARE = 4  # one worker in so many

# The share of the prompt that a worker holds, given how busy it is, from 0 to 1.
HOLDINGS: dict[str, Callable[[float, random.Random], float]] = {
    "nobody holds the prompt": lambda busy, rng: 0,
    "all hold its first half": lambda busy, rng: 0.5,
    "all hold all of it": lambda busy, rng: 1,
    "each holds a random part": lambda busy, rng: rng.random(),
    "the busier, the more it holds (the worst case)": lambda busy, rng: busy,
}


def fleet_of(workers: int, pages: int, rng: random.Random) -> list[WorkerState]:
    """Ever busier, and with `pages` among them."""
    fleet = []
    for number in range(workers):
        worker = WorkerState("decode" if number % _PREFILL_SHARE else "prefill", LOOP_CLOCK)
        worker.id, worker.hash_scheme = str(number), HashScheme("0" * 32, _PAGE_SIZE)
        worker.max_length, worker.max_queued = 2**17, 1024
        worker.load.report(running=number // 4, backlog=number * 8)
        worker.pages.update(rng.randbytes(pages // workers * HASH_BYTES), b"")
        fleet.append(worker)
    return fleet


def place(
    placement: Placement[WorkerState], fleet: dict[str, list[WorkerState]], prompt: list[int]
) -> KvSources[WorkerState]:
    """The calls that the dispatcher makes, up to the answer to a decode worker's cache miss."""
    available = list(with_capacity(in_time(fleet["decode"], math.inf, 256), 0))
    hashes = PromptHashes(prompt, "", "", b"")
    decode = placement.decode_worker(available, hashes)
    length = len(prompt) - 1
    miss = CacheMiss(length, missing=max(1, length - decode.cached_tokens(hashes)))
    with decode.running(hashes):
        return placement.kv_sources(fleet["prefill"], fleet["all"], decode, miss, hashes)


async def measure(
    workers: int, pages: int, prompt_tokens: int, requests: int
) -> dict[str, dict[str, float]]:
    rng, placement = random.Random(0), Placement[WorkerState](CacheAware(), "auto")
    tracemalloc.start()
    everyone = fleet_of(workers, pages, rng)
    mebibytes = tracemalloc.get_traced_memory()[0] / 2**20
    tracemalloc.stop()
    busy = {worker: number / workers for number, worker in enumerate(everyone, 1)}
    rng.shuffle(everyone)
    fleet = {role: [x for x in everyone if x.role == role] for role in ("prefill", "decode")}
    fleet["all"] = everyone
    gc.collect()

    figures = {}
    for case, share in HOLDINGS.items():
        milliseconds = []
        for _ in range(requests):  # a new prompt each time, or its look-ups would be in the cache
            prompt = rng.choices(range(_VOCAB), k=prompt_tokens)
            hashes = PromptHashes(prompt, "", "", b"").under(everyone[0].hash_scheme)
            packed = b"".join(hashes)
            held = {x: packed[: int(share(busy[x], rng) * len(hashes)) * HASH_BYTES] for x in busy}
            for worker, stored in held.items():
                worker.pages.update(stored, b"")
            # As under load, another request has just visited the workers, but none of these pages.
            place(placement, fleet, prompt[::-1])
            started = time.thread_time()
            place(placement, fleet, prompt)
            milliseconds.append((time.thread_time() - started) * 1e3)
            for worker, stored in held.items():
                worker.pages.update(b"", stored)
            await asyncio.sleep(0)
        figures[case] = {
            "median_ms": statistics.median(milliseconds),
            "p99_ms": sorted(milliseconds)[requests * 99 // 100],
            "mebibytes": mebibytes,
        }
    return figures
