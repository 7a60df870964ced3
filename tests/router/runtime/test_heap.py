"""Python's collector does not walk large requests while they run."""

import asyncio
import gc

from tests.router.harness import STALL, running_router, until


async def test_no_older_generation_is_collected_until_large_calls_have_ended(tokenizer_folder):
    engine = []

    def note(phase, info):
        engine.append(info["generation"])

    async with running_router(tokenizer_folder) as router:
        router.cluster.script, body = [STALL], {"prompt": [[5]] * 1024, "n": 4}
        calls = [
            asyncio.create_task(router.http.post("/v1/completions", json=body)) for _ in range(3)
        ]
        await until(lambda: router.cluster.running == 3 * 128)
        gc.callbacks.append(note)
        try:
            survivors = [[] for _ in range(200_000)]  # enough for Python to collect them all
            await until(lambda: engine)
            assert (set(engine), len(survivors)) == ({0}, 200_000)
            for call in calls:
                call.cancel()
            await until(lambda: 2 in engine and gc.isenabled())
        finally:
            gc.callbacks.remove(note)
