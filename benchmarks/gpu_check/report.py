"""What `make gpu-check` prints and saves."""

import textwrap
from dataclasses import asdict
from typing import Any

from benchmarks.gpu_check.isolation import Outcome
from benchmarks.gpu_check.speed import Speed

_HEADINGS = (
    "",
    "ms",
    "tokens/s",
    "bound, ms",
    "of bound",
    "target",
    "transformers, ms",
    "speed-up",
)


def outcome_line(outcome: Outcome) -> str:
    line = f"{outcome.status:8}{outcome.name}"
    if outcome.status == "FAILED":
        return f"{line}\n{textwrap.indent(outcome.detail.rstrip(), ' ' * 8)}"
    return f"{line}: {outcome.detail}" if isinstance(outcome.detail, str) else line


def summary(outcomes: list[Outcome]) -> str:
    passed = sum(outcome.status == "ok" for outcome in outcomes)
    skipped = [outcome for outcome in outcomes if outcome.status == "skipped"]
    failed = [outcome for outcome in outcomes if outcome.status == "FAILED"]
    lines = [f"{passed} passed, {len(failed)} failed, {len(skipped)} skipped."]
    lines += map(outcome_line, skipped)
    return "\n".join([*lines, *(f"FAILED  {outcome.name}" for outcome in failed)])


def speed_record(speed: Speed, baseline: list[float] | None) -> dict[str, Any]:
    record = asdict(speed)
    beside = baseline if baseline else [None for _ in speed.timings]
    for timing, seconds in zip(record["timings"], beside, strict=True):
        share = timing["bound_seconds"] / timing["seconds"]
        timing.update(share=share, met=share >= timing["target"], transformers_seconds=seconds)
    return record


def speed_table(record: dict[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for timing in record["timings"]:
        seconds, baseline = timing["seconds"], timing["transformers_seconds"]
        rows.append(
            (
                timing["name"],
                f"{seconds * 1e3:.2f}",
                f"{timing['tokens'] / seconds:,.0f}",
                f"{timing['bound_seconds'] * 1e3:.2f}",
                f"{timing['share']:.1%}",
                f"{timing['target']:.0%} {'met' if timing['met'] else 'MISSED'}",
                f"{baseline * 1e3:.2f}" if baseline else "-",
                f"{baseline / seconds:.2f}x" if baseline else "-",
            )
        )
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    title = (
        f"The {record['backend']} back end, against {record['bytes_per_second'] / 1e12:.2f} TB/s "
        f"and {record['flops_per_second'] / 1e12:.0f} TFLOP/s as measured in this run:"
    )
    lines = (
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
    return "\n".join([title, *lines])
