"""One call's many sequences fill a worker, and are preempted for other calls."""

import random

import pytest

from kvrelay.core.clock import LOOP_CLOCK
from kvrelay.engine.limits import EngineLimits
from kvrelay.engine.step_loop import StepLoop
from kvrelay.errors import Overloaded
from kvrelay.scheduler.sequence import Phase
from tests.scheduler.test_priority import queue_on
from tests.scheduler.test_scheduler import new_scheduler, run_all, run_step, submit


def submit_batch(scheduler, batch_id, size, new=50):
    return [submit(scheduler, [batch_id], new, batch_id=batch_id) for _ in range(size)]


def steps_until_done(scheduler, sequence):
    steps = 0
    while not sequence.finish:
        assert run_step(scheduler)
        steps += 1
    return steps


def test_a_lone_batch_takes_every_slot():
    scheduler = new_scheduler(pages=1000, max_running=32)
    batch = submit_batch(scheduler, 1, 40)
    assert scheduler.admit() == batch[:32]


@pytest.mark.parametrize("policy", ["fcfs", "lpm"])
@pytest.mark.parametrize(
    "full", [{"pages": 2000, "max_running": 32}, {"pages": 100, "max_running": 32}]
)
def test_a_request_does_not_wait_for_the_batches_that_fill_a_worker(policy, full):
    scheduler = new_scheduler(policy=policy, **full)
    batches = [each for number in (1, 2, 3) for each in submit_batch(scheduler, number, 100)]
    for _ in range(20):
        run_step(scheduler)
    assert steps_until_done(scheduler, submit(scheduler, [9], new=3)) == 3
    assert not any(each.finish for each in batches)
    run_all(scheduler)
    assert all(each.generated == 50 for each in batches)
    assert scheduler.cache.counts().in_use == 0


def test_a_batch_ends_though_other_requests_never_stop_coming():
    scheduler = new_scheduler(max_running=2)
    batch = submit_batch(scheduler, 1, 10, new=2)
    for _ in range(200):
        while len(scheduler.waiting) - scheduler.waiting.surplus < 4:
            submit(scheduler, [9], new=2)
        run_step(scheduler)
    assert all(each.finish for each in batch)


def test_priority_outranks_a_fair_share():
    scheduler = new_scheduler(max_running=2)
    plain = submit(scheduler, [9])
    urgent = [submit(scheduler, [1], batch_id=1, priority=1) for _ in range(2)]
    assert (scheduler.admit(), plain.phase) == (urgent, Phase.WAITING)


@pytest.mark.parametrize("seed", range(20))
def test_each_batch_has_its_share_however_its_sequences_end(seed):
    choose, scheduler, live = random.Random(seed), new_scheduler(pages=60, max_running=32), []
    for _ in range(150):
        live += submit_batch(
            scheduler, choose.randrange(4), choose.randrange(4), choose.randint(1, 9)
        )
        if live and choose.random() < 0.5:
            scheduler.end(choose.choice(live))
        run_step(scheduler)
        live = [each for each in live if each.phase is not Phase.ENDED]
        for batch_id in (1, 2, 3):
            members = [each.is_surplus for each in live if each.batch_id == batch_id]
            assert members == [place >= 2 for place in range(len(members))]
        assert scheduler.waiting.surplus == sum(each.is_surplus for each in scheduler.waiting)
        ranks = [each.precedence for each in scheduler.active]
        assert ranks == sorted(ranks, reverse=True)
    run_all(scheduler)
    assert not (scheduler.shares._regular or scheduler.shares._surplus)


async def test_a_batch_fills_the_queue_only_for_itself_and_a_burst_first_takes_the_free_slots():
    scheduler = new_scheduler(max_running=4)
    loop = StepLoop(scheduler, None, LOOP_CLOCK, EngineLimits(100, 100, 100, 2), overlap=False)
    for _ in range(4 + 2):
        queue_on(loop, batch_id=1)
    with pytest.raises(Overloaded):
        queue_on(loop, batch_id=1)
    queue_on(loop)
    queue_on(loop, batch_id=2)
    assert len(scheduler.waiting) == 4
