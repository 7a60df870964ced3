"""Check the GPU path against its oracles, then measure it against its targets."""

import argparse
import json
import sys
import time
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.gpu_check import report
from benchmarks.gpu_check.baseline import measure_transformers
from benchmarks.gpu_check.catalogue import all_checks
from benchmarks.gpu_check.isolation import Check, Outcome, run_checks
from benchmarks.gpu_check.speed import measure_engine
from benchmarks.gpu_check.stage import GPU, REHEARSAL
from kvrelay.process.machine import usable_cores

_REHEARSAL = "REHEARSAL on the CPU, in Triton's interpreter: this says nothing about any GPU."
_ENGINE, _BASELINE = "speed of kvrelay", "speed of transformers"
_MAX_PROCESSES = 8  # each holds a CUDA context
_CHECKS_SHARE = 0.6  # of the time, so that a hung check leaves some for the benchmark


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    stage = REHEARSAL if options.rehearse else GPU
    if not stage.is_rehearsal and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no GPU, so nothing was checked. "
            "`make gpu-check ARGS=--rehearse` runs the same code on the CPU."
        )
    speeds = [
        Check(_BASELINE, partial(measure_transformers, stage)),
        Check(_ENGINE, partial(measure_engine, stage)),
    ]
    checks, speeds = (
        [check for check in group if options.only in check.name]
        for group in (all_checks(stage), speeds)
    )
    if not checks and not speeds:
        sys.exit(f"No check has {options.only!r} in its name.")

    machine = _REHEARSAL if stage.is_rehearsal else torch.cuda.get_device_name(stage.device)
    versions = {
        name: import_module(name).__version__ for name in ("torch", "triton", "transformers")
    }
    print(machine, ", ".join(f"{name} {number}" for name, number in versions.items()), sep="\n")
    stage.set_environment()
    cores, seconds, started = usable_cores(), options.minutes * 60, time.monotonic()
    processes = min(cores, _MAX_PROCESSES)
    prepare = partial(stage.prepare_process, cores // processes)
    share = _CHECKS_SHARE if speeds else 1
    outcomes = _printed(run_checks(checks, processes, seconds * share, prepare))
    # One at a time, with the GPU to itself.
    prepare = partial(stage.prepare_process, 1 if stage.is_rehearsal else cores)
    outcomes += _printed(run_checks(speeds, 1, started + seconds - time.monotonic(), prepare))

    measured = {outcome.name: outcome.detail for outcome in outcomes if outcome.status == "ok"}
    speed = None
    if _ENGINE in measured:
        record = report.speed_record(measured[_ENGINE], measured.get(_BASELINE))
        table = report.speed_table(record)
        speed = None if stage.is_rehearsal else record
        print(f"\n{table if speed else 'The benchmark ran. A rehearsal shows no figures.'}")
    print(f"\n{report.summary(outcomes)}\n{machine}")

    results = [
        {"name": each.name, "status": each.status, "seconds": round(each.seconds, 1)}
        | ({"detail": each.detail} if isinstance(each.detail, str) else {})
        for each in outcomes
    ]
    saved = {"machine": machine, "versions": versions, "checks": results, "speed": speed}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps(saved, indent=2) + "\n")
    print(f"Took {time.monotonic() - started:.0f} s, and wrote {options.json}.")
    return int(any(outcome.status == "FAILED" for outcome in outcomes))


def _printed(outcomes: Iterable[Outcome]) -> list[Outcome]:
    seen = []
    for outcome in outcomes:
        print(report.outcome_line(outcome), flush=True)
        seen.append(outcome)
    return seen


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--rehearse", action="store_true", help="Run on the CPU, interpreted, at tiny sizes.")
    add("--only", default="", metavar="TEXT", help="Run the checks with this in their name.")
    add("--minutes", type=float, default=7.5, help="What has not ended by then fails.")
    add("--json", type=Path, default=Path("build/gpu-check.json"), help="Where to save it all.")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
