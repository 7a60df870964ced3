"""One stream's longest gap, and the router's memory, while large requests arrive."""

import argparse
import asyncio
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.bystander.cases import CASES, Case
from benchmarks.bystander.senders import post
from benchmarks.bystander.trial import RouterMemory, Trial, run_trial
from benchmarks.rig.checkpoints import save_tiny_chat_model, save_tiny_vision_config
from benchmarks.rig.deployment import Deployment, deployed, log_folder
from benchmarks.servers import describe_machine

_CONTEXT_LENGTH = 131_072
_HEADER = """\
| request | at once | outcomes | took, s | longest gap, ms | peak, MiB | left, MiB | missed |
| --- | --- | --- | --- | --- | --- | --- | --- |"""


def measure(cases: Sequence[Case], counts: Sequence[int], folder: Path) -> list[Trial]:
    trials = []
    if text := [case for case in cases if not case.needs_vision]:
        model = save_tiny_chat_model(folder / "text", _CONTEXT_LENGTH)
        with deployed(model, model, prefill=1, decode=1) as deployment:
            trials += asyncio.run(_run_all(deployment, text, counts))
    if vision := [case for case in cases if case.needs_vision]:
        model, dummy = (
            save_tiny_vision_config(folder / "vision", _CONTEXT_LENGTH),
            ["--load-format=dummy"],
        )
        with deployed(model, model, dummy, [dummy], prefill=1, decode=1) as deployment:
            trials += asyncio.run(_run_all(deployment, vision, counts))
    return trials


async def _run_all(
    deployment: Deployment, cases: Sequence[Case], counts: Sequence[int]
) -> list[Trial]:
    router, trials = deployment.routers[0], []
    await deployment.until_idle()
    await post(
        "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=8
    ).send(router)
    memory = RouterMemory(router.pid)
    for case in cases:
        call = case.build()
        for at_once in counts:
            trials.append(await run_trial(deployment, memory, case, call, at_once))
            print(_row(trials[-1]), flush=True)
    return trials


def _row(trial: Trial) -> str:
    cells = (
        trial.case.name + ("" if trial.case.is_legal else " (over a limit)"),
        str(trial.outcomes.total()),
        ", ".join(f"{count} {outcome}" for outcome, count in sorted(trial.outcomes.items())),
        f"{trial.seconds:.1f}",
        f"{1000 * trial.longest_gap:.0f}",
        f"{trial.peak_mib:.0f}",
        f"{trial.left_mib:.0f}",
        ", ".join(trial.misses),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="Parts of the cases' names.")
    parser.add_argument("--at-once", nargs="+", type=int, default=[1, 8])
    args = parser.parse_args()
    cases = [case for case in CASES if any(part in case.name for part in args.only)]
    if not cases:
        parser.error(f"--only matches none of: {'; '.join(case.name for case in CASES)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the services would outlive it
    print(_HEADER)
    with log_folder() as folder:
        trials = measure(cases, args.at_once, folder)
    missed = sum(bool(trial.misses) for trial in trials)
    print(
        f"{missed} of {len(trials)} trials missed a target. "
        f"Longest gap: {1000 * max(trial.longest_gap for trial in trials):.0f} ms. "
        f"Most memory above idle: {max(trial.peak_mib for trial in trials):.0f} MiB."
    )
    print(describe_machine())
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
