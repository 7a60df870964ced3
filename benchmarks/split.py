"""What the split costs: time to the first token with `--disaggregate always`, and colocated."""

import argparse
import asyncio
import contextlib
import http.client
import random
import signal
import statistics
import sys
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import describe_machine, kvrelay_server, running
from kvrelay.bench.load import Benchmark, run
from kvrelay.bench.workload import Traffic
from kvrelay.client.http import Endpoint
from kvrelay.config.settings import DEFAULT_MODEL
from kvrelay.errors import SetupError

_FLAGS = {"colocated": ["--prefill", "0"], "split": ["--disaggregate", "always"]}
_TARGET = 1.10


def first_token_ms(url: str, prompt_tokens: int) -> float:
    workload = (Traffic(1, prompt_tokens, 1, concurrency=1),)
    benchmark = Benchmark(Endpoint(url), workload, random.getrandbits(32), warm_up=False)
    [result] = asyncio.run(run(benchmark)).results
    if result.ttft_ms is None:
        raise SetupError(f"The request failed: {next(iter(result.failures))}")
    return result.ttft_ms.mean


def check_was_split(url: str, requests: int, prompt_tokens: int) -> None:
    """Decode computes what it cannot pull, and the split would then seem to cost nothing."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as router:
        router.request("GET", "/metrics")
        families = text_string_to_metric_families(router.getresponse().read().decode())
    samples = (sample for family in families for sample in family.samples)
    pulled = sum(each.value for each in samples if each.name == "kvrelay_transferred_tokens_total")
    if pulled < (expected := requests * (prompt_tokens - 1)):
        raise SetupError(f"Decode pulled {pulled:.0f} tokens of {expected}, and computed the rest.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--pairs", type=int, default=15)
    args = parser.parse_args()
    if args.pairs < 1:
        parser.error("--pairs must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the servers would outlive it
    with contextlib.ExitStack() as stack:  # both at once, so that the runs can alternate
        servers = (kvrelay_server(args.model, flags) for flags in _FLAGS.values())
        urls = [stack.enter_context(running(server)).url for server in servers]
        pairs = [
            [first_token_ms(url, args.prompt_tokens) for url in urls] for _ in range(1 + args.pairs)
        ]
        check_was_split(urls[1], args.pairs, args.prompt_tokens)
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
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
