"""The retry policy alone, with no worker and no clock."""

import math
from dataclasses import replace

import pytest

from kvrelay.errors import Aborted, InvalidRequest, Overloaded, Superseded, Unavailable
from kvrelay_router.core.request_state import ModelVersion, RequestBatch, RequestKind, RequestState
from kvrelay_router.dispatch.retry import Retry, RetryPolicy, WorkerLeaving, WorkerLost

POLICY = RetryPolicy(max_migrations=2)
FULL = Overloaded("The queue is full.")


@pytest.fixture(params=[RequestKind.GENERATE, RequestKind.SCORE, RequestKind.POOL])
def state(request):
    state = RequestState(request.param, "id", [1, 2, 3], deadline=110)
    state.start(now=10)
    return state


def after(state, error, worker="a", alternatives=("a",), now=10):
    return POLICY.after_failure(state, error, worker, alternatives, now)


def test_lost_workers_count_against_max_migrations_and_draining_ones_do_not(state):
    for error in (WorkerLeaving(), WorkerLost(), WorkerLeaving(), WorkerLost(), WorkerLeaving()):
        assert after(state, error) is Retry.NOW
    assert state.stats.migrations == 5
    with pytest.raises(Unavailable, match=r"at most 2 times \(--max-migrations\)"):
        after(state, WorkerLost())


def test_a_worker_with_other_weights_costs_a_wait_and_no_migration(state):
    for error in (Unavailable("Other weights."), Superseded("No such adapter.")):
        assert after(state, error) is Retry.AFTER_FLEET_CHANGE
    assert (state.stats.migrations, state.lost_workers) == (0, 0)


def test_other_errors_are_final(state):
    for error in (InvalidRequest("A bad grammar."), Aborted("A slow client."), KeyError()):
        assert after(state, error, alternatives=["a", "b"]) is Retry.NEVER


def test_each_worker_with_capacity_is_tried_once(state):
    assert after(state, FULL, "a", ["a", "b"]) is Retry.NOW
    assert state.refused_by == {"a"}
    assert after(state, FULL, "b", ["a", "b"]) is Retry.NEVER


def test_a_batch_waits_for_capacity_unless_a_field_is_at_fault(state):
    state.batch = RequestBatch()
    assert after(state, FULL) is Retry.AFTER_BATCH_PROGRESS
    assert not state.refused_by
    assert after(state, Overloaded("Too many slow grammars.", "grammar")) is Retry.NEVER


def test_a_sequence_is_shed_at_half_of_its_time_unless_it_or_its_batch_has_results(state):
    state.batch = RequestBatch()
    assert after(state, FULL, "a", ["b"], now=59) is Retry.NOW
    assert after(state, FULL, "a", ["b"], now=60) is Retry.NEVER
    state.batch.note_progress()
    assert after(state, FULL, "a", ["b"], now=60) is Retry.NOW
    state.batch, state.model_version = None, ModelVersion("weights")
    assert state.queue_timeout(now=109) == math.inf


def test_prefill_is_given_up_once_too_many_sources_have_failed(state):
    state.failed_kv_sources = frozenset("ab")
    assert POLICY.may_use_prefill(state)
    state.failed_kv_sources = frozenset("abc")
    assert not POLICY.may_use_prefill(state)


def test_a_copy_of_a_state_has_none_of_its_progress(state):
    after(state, WorkerLost())
    after(state, FULL)
    assert replace(state) == RequestState(state.kind, "id", [1, 2, 3], deadline=110)
