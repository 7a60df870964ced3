"""Run the same workloads on `kvrelay serve` and on each peer, one server at a time."""

import argparse
import asyncio
import random
import shlex
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import orjson
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.servers import Server, describe_machine, kvrelay_server, running, usable_cores
from kvrelay.bench.endpoint import Endpoint
from kvrelay.bench.load import Benchmark, Report, run
from kvrelay.bench.workload import PRESETS
from kvrelay.errors import SetupError
from kvrelay.settings import DEFAULT_MODEL

# Its best found: a slot for each request of `batch`, each long enough for `interference`.
LLAMA_FLAGS = "-np 16 -c 36864 --no-kv-unified -fa on -b 512 -ub 512"
# Of a core. Threads that meet at barriers slow down many times over when one of them is held up.
_DISTURBING_PERCENT = 10


@dataclass(frozen=True)
class Measurement:
    """Of one server."""

    reports: dict[str, list[Report]]  # by workload, one for each repeat
    others_cpu_percent: float  # of a core, used meanwhile by other programs


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    figure: str
    servers: dict[str, Spread]
    best_peer: str | None
    ratio: float | None  # above 1, kvrelay is ahead


def figures(workload: str, report: Report) -> dict[str, float]:
    if workload != "interference":
        return {f"{workload}, tokens/s": report.results[0].output_tokens_per_s}
    streams, long_prompts = report.results
    if streams.itl_ms is None:
        raise SetupError(f"{report.url} sent each answer in one chunk, so it has no gaps to time.")
    return {"p99 gap, ms": streams.itl_ms.p99, "long prompts, s": long_prompts.duration_s}


def compare(figure: str, samples: dict[str, list[float]]) -> Comparison:
    """The first server in `samples` is kvrelay."""
    spreads = {
        name: Spread(statistics.median(values), min(values), max(values))
        for name, values in samples.items()
    }
    ours, *peers = spreads
    if not peers:
        return Comparison(figure, spreads, None, None)
    exponent = 1 if figure.endswith("tokens/s") else -1  # less is better in the other figures
    best = max(peers, key=lambda peer: spreads[peer].median ** exponent)
    ratio = (spreads[ours].median / spreads[best].median) ** exponent
    return Comparison(figure, spreads, best, ratio)


def compare_all(runs: dict[str, Measurement]) -> list[Comparison]:
    samples: dict[str, dict[str, list[float]]] = {}
    for server, measurement in runs.items():
        for workload, repeats in measurement.reports.items():
            for report in repeats:
                for figure, value in figures(workload, report).items():
                    samples.setdefault(figure, {}).setdefault(server, []).append(value)
    return [compare(figure, by_server) for figure, by_server in samples.items()]


def measure(server: Server, workloads: list[str], seeds: range) -> Measurement:
    reports: dict[str, list[Report]] = {workload: [] for workload in workloads}
    print(f"{server.name}: starting", file=sys.stderr)
    with running(server) as instance:
        started, others = time.perf_counter(), instance.others_cpu_seconds()
        for seed in seeds:
            for workload in reports:
                benchmark = Benchmark(Endpoint(instance.url), PRESETS[workload], seed)
                report = asyncio.run(run(benchmark))
                if causes := [cause for result in report.results for cause in result.failures]:
                    raise SetupError(f"{server.name} failed requests of {workload}: {causes[0]}")
                for figure, value in figures(workload, report).items():
                    print(f"{server.name}: {figure}: {value:,.1f}", file=sys.stderr)
                reports[workload].append(report)
        percent = 100 * (instance.others_cpu_seconds() - others) / (time.perf_counter() - started)
    return Measurement(reports, percent)


def print_table(comparisons: list[Comparison], caption: str) -> None:
    table = Table("", box=box.SIMPLE_HEAD, caption=caption)
    for comparison in comparisons:
        table.add_column(comparison.figure, justify="right")
    for server in comparisons[0].servers:
        spreads = (comparison.servers[server] for comparison in comparisons)
        cells = (f"{each.median:,.1f} ({each.low:,.1f}-{each.high:,.1f})" for each in spreads)
        table.add_row(server, *cells)
    if comparisons[0].best_peer:
        ratios = (f"{comparison.ratio:.2f}x" for comparison in comparisons)
        table.add_row("lead over the best peer", *ratios, style="bold")
    Console(markup=False, width=None if sys.stdout.isatty() else 160).print(table)


def peers_from(args: argparse.Namespace) -> list[Server]:
    if bool(args.llama_server) != bool(args.gguf):
        raise SetupError("--llama-server and --gguf go together.")
    if missing := [path for path in (args.llama_server, *args.gguf) if path and not path.is_file()]:
        raise SetupError(f"There is no file {missing[0]}.")
    threads = str(usable_cores())
    flags = ["--port", "{port}", "-t", threads, "-tb", threads, *shlex.split(args.llama_flags)]
    peers = [
        Server(
            f"llama.cpp {gguf.stem}", [str(args.llama_server.resolve()), "-m", str(gguf), *flags]
        )
        for gguf in args.gguf
    ]
    for peer in args.peer:
        name, _, command = peer.partition("=")
        if "{port}" not in command:
            raise SetupError(f"--peer {peer!r} must be NAME=COMMAND, with {{port}} in the command.")
        peers.append(Server(name, shlex.split(command)))
    return peers


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--serve-flags", default="", help="more flags for kvrelay, as --serve-flags='--prefill 0'")
    add("--llama-server", type=Path, help="llama.cpp's server program")
    add("--gguf", type=Path, nargs="+", default=[], help="the model for llama.cpp; each is a peer")
    add("--llama-flags", default=LLAMA_FLAGS, help="default: %(default)s")
    add("--peer", action="append", default=[], help="any other server: NAME=COMMAND, with {port}")
    add("--workloads", nargs="+", choices=PRESETS, default=list(PRESETS))
    add("--repeats", type=int, default=3)
    add("--output", type=Path, default=Path("build/compare.json"))
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    servers = [kvrelay_server(args.model, shlex.split(args.serve_flags)), *peers_from(args)]
    if len({server.name for server in servers}) < len(servers):
        raise SetupError("Two servers have the same name. Rename a GGUF file or a --peer.")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    # Every server gets the same prompts, and no server gets a prompt twice.
    first_seed = random.getrandbits(32)
    seeds = range(first_seed, first_seed + args.repeats)
    runs = {server.name: measure(server, args.workloads, seeds) for server in servers}
    comparisons = compare_all(runs)
    machine = describe_machine()
    print_table(comparisons, f"Median (lowest-highest) of {args.repeats}. {machine}.")
    for name, measurement in runs.items():
        if (percent := measurement.others_cpu_percent) > _DISTURBING_PERCENT:
            print(f"Measure again: other programs used {percent:.0f}% of a core while {name} ran.")
    document = {"machine": machine, "servers": servers, "figures": comparisons, "runs": runs}
    args.output.write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2))
    print(f"Wrote {args.output}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
