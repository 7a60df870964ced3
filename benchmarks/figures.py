"""From the reports of several servers to kvrelay's lead on each figure."""

import statistics
from dataclasses import dataclass, field

from kvrelay.bench.load import Report
from kvrelay.errors import SetupError

# Leads over the best peer, by the bits of a weight. Long prompts may take half as long again.
TARGETS: dict[int, dict[str, float]] = {
    16: {
        "single, tokens/s": 1.3,
        "batch, tokens/s": 1.3,
        "prefix, tokens/s": 1.3,
        "p99 gap, ms": 3.0,
        "long prompts, s": 1 / 1.5,
    },
    8: {"single, tokens/s": 1.5, "batch, tokens/s": 1.5},
}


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
    runs: int = field(default=0, compare=False)  # 0: not known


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


def merit(figure: str, value: float) -> float:
    """More is better."""
    return value if figure.endswith("tokens/s") else 1 / value


def compare(figure: str, samples: dict[str, list[float]]) -> Comparison:
    """The first server in `samples` is kvrelay."""
    spreads = {
        name: Spread(statistics.median(values), min(values), max(values), len(values))
        for name, values in samples.items()
    }
    ours, *peers = spreads
    if not peers:
        return Comparison(figure, spreads, None, None)
    best = max(peers, key=lambda peer: merit(figure, spreads[peer].median))
    our, their = spreads[ours].median, spreads[best].median
    return Comparison(figure, spreads, best, merit(figure, our / their))


def compare_all(runs: dict[str, Measurement]) -> list[Comparison]:
    samples: dict[str, dict[str, list[float]]] = {}
    for server, measurement in runs.items():
        for workload, repeats in measurement.reports.items():
            for report in repeats:
                for figure, value in figures(workload, report).items():
                    samples.setdefault(figure, {}).setdefault(server, []).append(value)
    return [compare(figure, by_server) for figure, by_server in samples.items()]
