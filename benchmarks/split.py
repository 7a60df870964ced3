"""What the split costs: time to the first token with `--disaggregate always`, and colocated."""

import argparse
import asyncio
import contextlib
import random
import statistics

from benchmarks.servers import describe_machine, kvrelay_server, running
from kvrelay.bench.endpoint import Endpoint
from kvrelay.bench.load import Benchmark, run
from kvrelay.bench.workload import Traffic
from kvrelay.errors import SetupError
from kvrelay.settings import DEFAULT_MODEL

_FLAGS = {"colocated": ["--prefill", "0"], "split": ["--disaggregate", "always"]}
_TARGET = 1.10


def first_token_ms(url: str, prompt_tokens: int) -> float:
    workload = (Traffic(1, prompt_tokens, 1, concurrency=1),)
    benchmark = Benchmark(Endpoint(url), workload, random.getrandbits(32), warm_up=False)
    [result] = asyncio.run(run(benchmark)).results
    if result.ttft_ms is None:
        raise SetupError(f"The request failed: {next(iter(result.failures))}")
    return result.ttft_ms.mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--pairs", type=int, default=15)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:  # both at once, so that the runs can alternate
        servers = (kvrelay_server(args.model, flags) for flags in _FLAGS.values())
        urls = [stack.enter_context(running(server)).url for server in servers]
        pairs = [
            [first_token_ms(url, args.prompt_tokens) for url in urls] for _ in range(1 + args.pairs)
        ]
    del pairs[0]  # the warm-up
    for name, times in zip(_FLAGS, zip(*pairs, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.0f} ms ({min(times):.0f}-{max(times):.0f})")
    ratios = [split / colocated for colocated, split in pairs]
    ratio = statistics.median(ratios)
    print(
        f"split over colocated: {ratio:.3f} ({min(ratios):.3f}-{max(ratios):.3f}); the target, "
        f"under {_TARGET}, is {'met' if ratio < _TARGET else 'MISSED'}. {describe_machine()}."
    )


if __name__ == "__main__":
    main()
