import math

from kvrelay_router.workers.state import LatencyEstimator
from tests.support.clock import ManualClock


def estimator_after(deadline, sequences=20):
    """At time 4, ten answers of 20 tokens that began at time 0 have just ended."""
    clock = ManualClock(4)
    estimator = LatencyEstimator(clock)
    for _ in range(10):
        estimator.record(0, deadline, 20, sequences)
        estimator.record_length(20)
    return estimator, clock


def test_lateness_depends_on_the_length_the_deadline_and_the_batch():
    estimator, _ = estimator_after(deadline=5)  # 0.01 s for each token and sequence
    assert estimator.would_be_late(9, 20, sequences=19)
    assert not estimator.would_be_late(9, 20, sequences=17)
    assert not estimator.would_be_late(9, 2, sequences=100)
    assert not estimator.would_be_late(60, 20, sequences=100)
    assert not estimator.would_be_late(math.inf, 20, sequences=100_000)


def test_a_generous_max_tokens_counts_as_the_usual_length():
    assert not estimator_after(deadline=5)[0].would_be_late(9, 8000, sequences=17)


def test_nothing_is_shed_unless_a_request_recently_came_close_to_its_deadline():
    assert not estimator_after(deadline=60)[0].would_be_late(9, 20, sequences=500)
    assert not estimator_after(deadline=5, sequences=1)[0].would_be_late(9, 20, sequences=500)
    estimator, clock = estimator_after(deadline=5)
    clock.advance(36)
    assert not estimator.would_be_late(45, 20, sequences=500)


def test_a_nearly_idle_worker_sheds_nothing_and_shedding_prolongs_the_alert():
    estimator, clock = estimator_after(deadline=5)
    assert not estimator.would_be_late(4.001, 20, sequences=3)
    for _ in range(10):
        assert estimator.would_be_late(clock.now() + 5, 20, sequences=50)
        clock.advance(20)
