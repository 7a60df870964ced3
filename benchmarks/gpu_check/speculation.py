"""Drafts in their graphs, with overlap and across a transfer, against plain decoding."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.gpu_check.answers import generate_all, same_bits
from benchmarks.gpu_check.stage import Stage, name_of
from kvrelay.speculative.draft_lengths import DraftLengths
from tests.support.draft_heads import AGREEING_CASES
from tests.support.speculation import choosing_among
from tests.support.tiny_models import save_tiny_model

ALGORITHMS = ("standalone", "eagle", "eagle3", "nextn")

_REHEARSED_REQUESTS = ((17, 6), (3, 5))
_MIN_ACCEPTANCE = 0.6  # a proposer with wrong inputs changes no answer, and shows only in this


def check_speculation(stage: Stage, algorithm: str) -> str:
    """Each proposer is made to agree with its target."""
    if stage.is_rehearsal:
        stage = replace(stage, requests=_REHEARSED_REQUESTS)
    flags: dict[str, Any] = {"dtype": name_of(stage.dtypes[-1]), "deterministic": True}
    lengths = (2, 1) if stage.is_rehearsal else (0, 1, 2, 3, 5)
    with (
        tempfile.TemporaryDirectory(prefix="gpu-check-") as folder,
        mock.patch.object(DraftLengths, "choose", choosing_among(*lengths)),
        mock.patch.object(DraftLengths, "record") as recorded,
    ):
        target, draft = _save_pair(stage, algorithm, Path(folder))
        expected = generate_all(stage, target, None, **flags)
        flags["speculative_algorithm"] = algorithm
        flags["speculative_draft_model_path"] = draft and str(draft)
        summary = same_bits(generate_all(stage, target, "grpc", **flags), expected)
    drafted, accepted = (sum(call.args[at] for call in recorded.call_args_list) for at in (1, 2))
    acceptance = f"{accepted} of {drafted} draft tokens were accepted"
    assert accepted > _MIN_ACCEPTANCE * drafted, f"only {acceptance}"
    return f"{summary}, and {acceptance}"


def _save_pair(stage: Stage, algorithm: str, folder: Path) -> tuple[Path, Path | None]:
    if algorithm == "standalone":
        return save_tiny_model(folder, **stage.tiny_shape), folder
    pair = AGREEING_CASES[algorithm].save(folder)
    return pair.target, pair.head
