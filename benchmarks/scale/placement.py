"""The CPU time to choose a request's workers in a large fleet, naming its pages included."""

import asyncio
import gc
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable

from kvrelay.cache.names import NAME_BYTES
from kvrelay.sampling.params import SamplingParams
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.cluster import TokenRequest
from kvrelay_router.known_pages import PromptNames
from kvrelay_router.placement import Placement, Supply
from kvrelay_router.room import in_time, with_room
from kvrelay_router.worker_link import Role, WorkerLink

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


def fleet_of(workers: int, pages: int, rng: random.Random) -> list[WorkerLink]:
    """Ever busier, and with `pages` among them. A link connects only if it is followed."""
    links = []
    for number in range(workers):
        role: Role = "decode" if number % _PREFILL_SHARE else "prefill"
        link = WorkerLink(role, "127.0.0.1:1", lambda: None)
        weights, page_format = "0" * 32, "weights=bfloat16 kv=bfloat16 layout=plain page_size=16"
        link.description = pb.WorkerDescription(
            id=f"{role}-{number}",
            weights_id=weights,
            page_format=page_format,
            model_id=f"{weights} {page_format}",
            page_size=_PAGE_SIZE,
            pool_tokens=2**20,
            context_length=2**17,
            max_queued=1024,
        )
        link.load.report(pb.WorkerStatus(running=number // 4, backlog_tokens=number * 8))
        link.pages.update(rng.randbytes(pages // workers * NAME_BYTES), b"")
        links.append(link)
    return links


def place(
    placement: Placement, links: dict[str, list[WorkerLink]], request: TokenRequest
) -> tuple[WorkerLink, Supply]:
    """The calls that `Relay` and `Attempt` make, up to the answer to a decode worker's miss."""
    able = list(with_room(in_time(request, links["decode"]), 0))
    names = PromptNames(request.prompt, "", "", b"")
    decode = placement.decode_worker(able, names)
    length = len(request.prompt) - 1
    miss = pb.SequenceMiss(length=length, missing=max(1, length - decode.tokens_held(names)))
    with decode.running(names):
        return decode, placement.supply(links["prefill"], links["all"], decode, miss, names)


async def measure(
    workers: int, pages: int, prompt_tokens: int, requests: int
) -> dict[str, dict[str, float]]:
    rng, placement = random.Random(0), Placement("auto")
    tracemalloc.start()
    everyone = fleet_of(workers, pages, rng)
    mebibytes = tracemalloc.get_traced_memory()[0] / 2**20
    tracemalloc.stop()
    busy = {link: number / workers for number, link in enumerate(everyone, 1)}
    rng.shuffle(everyone)
    links = {role: [x for x in everyone if x.role == role] for role in ("prefill", "decode")}
    links["all"] = everyone
    gc.collect()

    figures = {}
    for case, share in HOLDINGS.items():
        milliseconds = []
        for _ in range(requests):  # a new prompt each time, or its look-ups would be in the cache
            prompt = rng.choices(range(_VOCAB), k=prompt_tokens)
            names = PromptNames(prompt, "", "", b"").on(everyone[0].description)
            packed = b"".join(names)
            held = {x: packed[: int(share(busy[x], rng) * len(names)) * NAME_BYTES] for x in busy}
            for link, stored in held.items():
                link.pages.update(stored, b"")
            # As under load, another request has just visited the workers, but none of these pages.
            place(placement, links, TokenRequest("before", prompt[::-1], SamplingParams(256)))
            request = TokenRequest("scale", prompt, SamplingParams(256))
            started = time.thread_time()
            place(placement, links, request)
            milliseconds.append((time.thread_time() - started) * 1e3)
            for link, stored in held.items():
                link.pages.update(b"", stored)
            await asyncio.sleep(0)
        figures[case] = {
            "median_ms": statistics.median(milliseconds),
            "p99_ms": sorted(milliseconds)[requests * 99 // 100],
            "mebibytes": mebibytes,
        }
    return figures
