"""One engine with no worker around it, for tests of what it computes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from kvrelay.config.settings import EngineSettings
from kvrelay.core.sampling_params import SampledToken, SamplingParams
from kvrelay.engine.assembly import EngineConfig, LoadedEngine, load_engine
from kvrelay.engine.step_loop import Observer
from kvrelay.errors import RequestError
from kvrelay.kv_cache.page_hash import root_hash
from kvrelay.scheduler.sequence import Kind, Sequence
from tests.support.routing import in_background, until

PLAIN = {"disable_radix_cache": True, "disable_overlap_schedule": True, "disable_cuda_graph": True}


class Answer(Observer):
    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.tokens: list[SampledToken] = []
        self.done: asyncio.Future[list[SampledToken]] = asyncio.get_running_loop().create_future()

    def sampled(self, tokens: list[SampledToken]) -> None:
        self.tokens += tokens
        if self.sequence.finish:
            self.done.set_result(self.tokens)

    def failed(self, error: RequestError) -> None:
        self.done.set_exception(error)


async def submit(
    engine: LoadedEngine,
    prompt: list[int],
    new_tokens: int = 8,
    adapter: str = "",
    embeds: bytes = b"",
    **sampling: Any,
) -> Answer:
    params = SamplingParams(new_tokens, **sampling)
    root = root_hash(engine.model_id, "", adapter, embeds)
    sequence = Sequence(
        Kind.GENERATE, list(prompt), params, root=root, adapter=adapter, input_embeds=embeds
    )
    await engine.sampling.check(params)
    sequence.logits_processor = engine.sampling.logits_processor(
        params, sequence.tokens, len(prompt), embeds, 0
    )
    engine.loop.submit(sequence, answer := Answer(sequence))
    return answer


async def generate(*arguments: Any, **options: Any) -> list[SampledToken]:
    async with asyncio.timeout(300):
        return await (await submit(*arguments, **options)).done


async def idle(engine: LoadedEngine) -> None:
    await until(lambda: engine.loop.scheduler.is_idle)


@contextlib.asynccontextmanager
async def running_engine(
    folder: Path, overrides: str | None = None, is_embedding: bool = False, **flags: Any
) -> AsyncIterator[LoadedEngine]:
    """At float32, unless `flags` say otherwise. Leaving the block checks that no page is in use."""
    defaults: dict[str, Any] = {
        "max_total_tokens": 2048,
        "dtype": "float32",
        "max_running_requests": 8,
    }
    settings = EngineSettings(**defaults | flags)
    engine = load_engine(
        EngineConfig(folder, settings, overrides=overrides, is_embedding=is_embedding)
    )
    async with in_background(engine.loop.run()) as running:
        user = asyncio.current_task()
        assert user
        running.add_done_callback(lambda _: running.cancelled() or user.cancel())  # a step failed
        yield engine
        await idle(engine)
    assert engine.loop.scheduler.cache.counts().in_use == 0
