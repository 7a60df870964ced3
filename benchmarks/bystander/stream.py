"""The bystander: one long stream, in a process of its own so that the senders cannot delay it."""

import asyncio
import contextlib
import json
import select
import sys
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable

from kvrelay.errors import SetupError

MAX_TOKENS = 120_000
_WARM_UP_LINES = 40


@contextlib.asynccontextmanager
async def bystander(url: str) -> AsyncIterator[Callable[[], Awaitable[float]]]:
    """Yields once it streams, with a call that ends it and gives its longest gap."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", __file__, url, stdin=pipe, stdout=pipe
    )

    async def longest_gap() -> float:
        output, _ = await process.communicate(b"\n")
        if process.returncode:
            raise SetupError("The bystander's stream ended before it was stopped.")
        return float(output)

    try:
        assert process.stdout
        await process.stdout.readline()
        yield longest_gap
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _stream_until_stopped(url: str) -> float:
    body = {"prompt": "Once upon", "max_tokens": MAX_TOKENS, "ignore_eos": True, "stream": True}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        for _ in range(_WARM_UP_LINES):
            response.readline()
        print("streaming", flush=True)
        longest, last = 0.0, time.perf_counter()
        for line in response:
            now = time.perf_counter()
            longest, last = max(longest, now - last), now
            if line.startswith(b'data: {"error"'):
                sys.exit(line.decode())
            if select.select([sys.stdin], [], [], 0)[0]:
                return longest
    sys.exit("The stream ran out of tokens.")


if __name__ == "__main__":
    print(_stream_until_stopped(sys.argv[1]))
