"""Run the same workloads on `kvrelay serve` and on each peer, one server at a time."""

import argparse
import asyncio
import contextlib
import itertools
import random
import shlex
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import orjson
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.charts import draw
from benchmarks.figures import (
    TARGETS,
    Comparison,
    Measurement,
    Spread,
    compare,
    compare_all,
    figures,
    merit,
)
from benchmarks.peers import LLAMA_FLAGS, add_peer_arguments, peers_from
from benchmarks.servers import Running, Server, describe_machine, kvrelay_server, running
from kvrelay.bench.load import Benchmark, Report, run
from kvrelay.bench.workload import PRESETS
from kvrelay.client.http import Endpoint
from kvrelay.config.settings import DEFAULT_MODEL
from kvrelay.errors import SetupError

__all__ = ["LLAMA_FLAGS", "Comparison", "Measurement", "Spread", "compare", "peers_from"]

# Of a core. Threads that meet at barriers slow down many times over when one of them is held up.
_DISTURBING_PERCENT = 10
_FAR_BEHIND = 1.5  # more than the spread between runs

Verdict = Callable[[dict[str, float]], bool]


def measure(server: Server, workloads: list[str], seeds: range) -> Measurement:
    return measure_in_turns([server], workloads, seeds, None)[server.name]


def measure_in_turns(
    servers: list[Server], workloads: list[str], seeds: range, rivals: dict[str, Measurement] | None
) -> dict[str, Measurement]:
    """All are started, and take turns at each run. A peer is stopped outside its turn.

    With `rivals`, a peer does not repeat a workload on which one of those or another is far ahead.
    """
    runs = {server.name: Measurement({name: [] for name in workloads}, 0) for server in servers}
    with contextlib.ExitStack() as stack:
        instances = [_started(server, stack) for server in servers]
        for seed, workload in itertools.product(seeds, workloads):
            peers = {server.name: runs[server.name] for server in servers if not server.is_ours}
            is_far_behind = far_behind({} if rivals is None else rivals | peers)
            for server, instance in zip(servers, instances, strict=True):
                earlier = runs[server.name].reports[workload]
                if earlier and not server.is_ours and is_far_behind(figures(workload, earlier[0])):
                    continue
                report, percent = _take_turn(server, instance, workload, seed)
                earlier.append(report)
                percent = max(percent, runs[server.name].others_cpu_percent)
                runs[server.name] = replace(runs[server.name], others_cpu_percent=percent)
    return runs


def _started(server: Server, stack: contextlib.ExitStack) -> Running:
    print(f"{server.name}: starting", file=sys.stderr)
    instance = stack.enter_context(running(server))
    if not server.is_ours:  # kvrelay idles at 1% of a core, and its heartbeats would miss the time
        stack.callback(instance.signal, signal.SIGCONT)
        instance.signal(signal.SIGSTOP)
    return instance


def _take_turn(server: Server, instance: Running, workload: str, seed: int) -> tuple[Report, float]:
    """Also the percentage of a core that other programs used meanwhile."""
    instance.signal(signal.SIGCONT)
    started, others = time.perf_counter(), instance.others_cpu_seconds()
    report = asyncio.run(run(Benchmark(Endpoint(instance.url), PRESETS[workload], seed)))
    percent = 100 * (instance.others_cpu_seconds() - others) / (time.perf_counter() - started)
    if not server.is_ours:
        instance.signal(signal.SIGSTOP)
    if causes := [cause for result in report.results for cause in result.failures]:
        raise SetupError(f"{server.name} failed requests of {workload}: {causes[0]}")
    for figure, value in figures(workload, report).items():
        print(f"{server.name}: {figure}: {value:,.1f}", file=sys.stderr)
    return report, percent


def far_behind(peers: dict[str, Measurement]) -> Verdict:
    best = {
        each.figure: max(merit(each.figure, spread.median) for spread in each.servers.values())
        for each in compare_all(peers)
    }
    return lambda found: all(
        merit(figure, value) * _FAR_BEHIND < best.get(figure, 0) for figure, value in found.items()
    )


def measure_group(
    servers: list[Server], workloads: list[str], seeds: range, args: argparse.Namespace
) -> dict[str, Measurement]:
    """Servers of one weight width, kvrelay first."""
    runs: dict[str, Measurement] = {}
    for together in [servers] if args.interleave else [[server] for server in servers]:
        rivals = dict(list(runs.items())[1:]) if args.quick else None
        runs |= measure_in_turns(together, workloads, seeds, rivals)
    return runs


def _cell(spread: Spread) -> str:
    extent = "one run" if spread.runs == 1 else f"{spread.low:,.1f}-{spread.high:,.1f}"
    return f"{spread.median:,.1f} ({extent})"


def print_table(comparisons: list[Comparison], caption: str, bits: int = 16) -> None:
    table = Table("", box=box.SIMPLE_HEAD, caption=caption)
    for comparison in comparisons:
        table.add_column(comparison.figure, justify="right")
    for server in comparisons[0].servers:
        spreads = (comparison.servers[server] for comparison in comparisons)
        table.add_row(server, *map(_cell, spreads))
    if comparisons[0].best_peer:
        ratios = (f"{comparison.ratio:.2f}x" for comparison in comparisons)
        table.add_row("lead over the best peer", *ratios, style="bold")
        targets = (TARGETS[bits][comparison.figure] for comparison in comparisons)
        table.add_row("target, on the default model", *(f"{target:.2f}x" for target in targets))
    Console(markup=False, width=None if sys.stdout.isatty() else 160).print(table)


def servers_by_width(args: argparse.Namespace) -> dict[int, list[Server]]:
    flags = shlex.split(args.serve_flags)
    groups = {16: [kvrelay_server(args.model, flags)]}
    for peer in peers_from(args):
        if peer.bits == 8 and 8 not in groups:
            int8 = kvrelay_server(args.model, ["--quantization", "int8", *flags])
            groups[8] = [replace(int8, name="kvrelay int8", bits=8)]
        if peer.bits not in groups:
            print(f"Unequal widths: {peer.name} has {peer.bits}-bit weights.", file=sys.stderr)
        groups.get(peer.bits, groups[16]).append(peer)
    if len(groups[16]) > 1 and any(flag.startswith("--quantization") for flag in flags):
        print("Unequal widths: --serve-flags quantizes, and some peers do not.", file=sys.stderr)
    names = [server.name for group in groups.values() for server in group]
    if len(set(names)) < len(names):
        raise SetupError("Two servers have the same name. Rename a GGUF file or a --peer.")
    return groups


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--serve-flags", default="", help="more flags for kvrelay, as --serve-flags='--prefill 0'")
    add_peer_arguments(parser)
    add("--workloads", nargs="+", choices=PRESETS, default=list(PRESETS))
    add("--repeats", type=int, default=3)
    add("--quick", action="store_true", help="repeat no peer that is far behind another peer")
    add(
        "--interleave",
        action="store_true",
        help="hold all servers in memory, and alternate their runs",
    )
    add("--output", type=Path, default=Path("build/compare.json"), help="the chart goes beside it")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or a server would outlive it
    groups, machine = servers_by_width(args), describe_machine()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    # Every server gets the same prompts, and no server gets a prompt twice.
    first_seed = random.getrandbits(32)
    seeds = range(first_seed, first_seed + args.repeats)
    runs: dict[str, Measurement] = {}
    comparisons: dict[int, list[Comparison]] = {16: [], 8: []}
    for bits, servers in groups.items():
        workloads = [w for w in args.workloads if bits == 16 or f"{w}, tokens/s" in TARGETS[bits]]
        if workloads:
            runs |= (measured := measure_group(servers, workloads, seeds, args))
            comparisons[bits] = compare_all(measured)
            caption = f"{bits}-bit weights. Median (lowest-highest) of {args.repeats}. {machine}."
            caption += f" kvrelay has {args.serve_flags}." if args.serve_flags else ""
            print_table(comparisons[bits], caption, bits)
    for name, measurement in runs.items():
        if (percent := measurement.others_cpu_percent) > _DISTURBING_PERCENT:
            print(f"Measure again: other programs used {percent:.0f}% of a core while {name} ran.")
    document = {
        "machine": machine,
        "model": args.model,
        "serve_flags": args.serve_flags,
        "servers": [server for servers in groups.values() for server in servers],
        "figures": comparisons[16],
        "int8_figures": comparisons[8],
        "runs": runs,
    }
    args.output.write_bytes(written := orjson.dumps(document, option=orjson.OPT_INDENT_2))
    draw(orjson.loads(written), chart := args.output.with_suffix(".svg"))
    print(f"Wrote {args.output} and {chart}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
