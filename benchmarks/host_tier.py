"""The time to a first token when its prefix is in the pool, in the host tier, or nowhere."""

import argparse
import asyncio
import random
import statistics
import time

from benchmarks.servers import describe_machine
from kvrelay.config.hub import model_folder
from kvrelay.config.settings import DEFAULT_MODEL, EngineSettings
from kvrelay.core.sampling_params import SampledToken, SamplingParams
from kvrelay.engine.assembly import EngineConfig, LoadedEngine, load_engine
from kvrelay.engine.step_loop import Observer
from kvrelay.kv_transfer.rank_pool import LocalRankPool
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.worker.host_cache import attach_host_tier

_WAYS = ("computed", "host tier", "pool")


class FirstToken(Observer):
    def __init__(self) -> None:
        self.token: asyncio.Future[SampledToken] = asyncio.Future()

    def sampled(self, tokens: list[SampledToken]) -> None:
        self.token.set_result(tokens[0])


async def first_token(engine: LoadedEngine, prompt: list[int]) -> tuple[float, SampledToken]:
    observer, started = FirstToken(), time.perf_counter()
    engine.loop.submit(Sequence(Kind.GENERATE, prompt.copy(), SamplingParams(1)), observer)
    token = await observer.token
    return time.perf_counter() - started, token


async def measure(model: str, prefix: int, repeats: int) -> dict[str, float]:
    """Median seconds. The pool holds one prompt, so each pushes the one before it out."""
    engine = load_engine(
        EngineConfig(model_folder(model), EngineSettings(max_total_tokens=prefix + 1))
    )
    gigabytes = 4 * engine.pool.pages * engine.page_bytes / 1e9
    await attach_host_tier(engine, [LocalRankPool(0, engine.pool, None)], gigabytes)
    running, rng = asyncio.create_task(engine.loop.run()), random.Random(0)
    seconds: dict[str, list[float]] = {way: [] for way in _WAYS}
    for _ in range(repeats):
        vocabulary = range(engine.loop.limits.vocab_size)
        prompt, other = (rng.choices(vocabulary, k=prefix + 1) for _ in range(2))
        tokens = set()
        for way in _WAYS:
            if way == "host tier":
                await first_token(engine, other)
            taken, token = await first_token(engine, prompt)
            seconds[way].append(taken)
            tokens.add((token.id, token.logprob))
        assert len(tokens) == 1
    running.cancel()
    whole_pages = prefix - prefix % engine.pool.page_size
    assert engine.loop.scheduler.kv_manager.hit_tokens["host"] == repeats * whole_pages
    return {way: statistics.median(each) for way, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prefix", type=int, default=1024, help="Tokens.")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if min(options.prefix, options.repeats) < 1:
        parser.error("--prefix and --repeats must be at least 1")
    seconds = asyncio.run(measure(options.model, options.prefix, options.repeats))
    print(f"{options.model}, a prefix of {options.prefix} tokens; {describe_machine()}")
    for way, taken in seconds.items():
        print(f"{way:12}{taken * 1e3:9.1f} ms{seconds['computed'] / taken:8.1f}x")


if __name__ == "__main__":
    main()
