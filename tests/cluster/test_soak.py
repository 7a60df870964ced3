import pytest

from benchmarks.soak.run import Plan, soak
from benchmarks.soak.scripts import KINDS


@pytest.mark.timeout(600)  # it starts eight processes, which is slow on a busy machine
@pytest.mark.slow
async def test_a_short_soak_fails_and_changes_nothing(tmp_path):
    report = await soak(Plan(seconds=12, seed=0, clients=12, scripts=2 * len(KINDS)), tmp_path)
    print(*report.rows(), sep="\n")
    assert report.problems() == []
    assert report.migrations
