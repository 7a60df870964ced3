"""The choice of draft lengths, run against machines whose step times are known."""

import random
from functools import partial

import pytest

from kvrelay.speculative.draft_lengths import Acceptance, DraftLengths

MAX_TOKENS, BUDGET = 8, 512


def step_seconds(free_rows, rows):
    """Bound by memory up to so many rows, and by compute from there on."""
    return max(1, rows / free_rows)


CPU, GPU = partial(step_seconds, 8), partial(step_seconds, 200)
DRAFT_SHARE = 0.1


def expected_speed(machine, rate, streams, length):
    tokens = sum(rate**depth for depth in range(length + 1))
    seconds = machine(streams * (length + 1)) + length * DRAFT_SHARE * machine(streams)
    return tokens * machine(streams) / seconds


class Worker:
    def __init__(self, machine):
        self.machine = machine
        self.lengths = DraftLengths(repeats_rows=False)
        self.random = random.Random(0)

    def run(self, rates, steps=400, slowdown=lambda: 1):
        """Returns its speed over that of plain decoding, and each stream's mean draft length."""
        records, streams = [Acceptance() for _ in rates], len(rates)
        tokens, seconds, drafted = 0, 0, [0] * streams
        for _ in range(steps):
            chosen = self.lengths.choose(records, [MAX_TOKENS] * streams, BUDGET, streams)
            rows, factor = streams + sum(chosen), slowdown()
            self.lengths.verify_times.record(rows, factor * self.machine(rows))
            seconds += self.machine(rows)
            if passes := max(chosen):
                sizes = (sum(length > done for length in chosen) for done in range(passes))
                drafting = DRAFT_SHARE * sum(map(self.machine, sizes))
                mean_rows = round(sum(chosen) / passes)
                self.lengths.draft_times.record(mean_rows, factor * drafting / passes)
                seconds += drafting
            for at, (record, rate, length) in enumerate(zip(records, rates, chosen, strict=True)):
                accepted = next((n for n in range(length) if self.random.random() > rate), length)
                if length:
                    self.lengths.record(record, length, accepted)
                tokens, drafted[at] = tokens + 1 + accepted, drafted[at] + length
        speed = tokens / streams * self.machine(streams) / seconds
        return speed, [each / steps for each in drafted]


@pytest.mark.parametrize("streams", [1, 2, 4, 8, 32, 128])
@pytest.mark.parametrize("rate", [0, 0.3, 0.6, 0.85])
@pytest.mark.parametrize("machine", [CPU, GPU], ids=["cpu", "gpu"])
def test_it_comes_near_the_best_fixed_length_and_never_costs_much(machine, rate, streams):
    best = max(expected_speed(machine, rate, streams, n) for n in range(MAX_TOKENS + 1))
    speed, _ = Worker(machine).run([rate] * streams, steps=min(1000, 8000 // streams + 150))
    assert speed > max(0.96, 0.9 * best)


def test_each_stream_drafts_by_its_own_acceptance():
    _, (good, bad) = Worker(CPU).run([0.9, 0.1])
    assert good > 4 and bad < 1.5


def test_it_stops_under_load_and_starts_again_afterwards():
    worker = Worker(CPU)
    assert worker.run([0.8])[0] > 2
    assert max(worker.run([0.8] * 32)[1]) < 0.2
    assert worker.run([0.8])[0] > 2


def test_it_starts_again_after_text_that_could_not_be_predicted():
    worker = Worker(CPU)
    assert worker.run([0], steps=2000)[1][0] < 0.1
    assert worker.run([0.8])[0] > 1.7


def test_other_work_on_the_machine_does_not_mislead_it():
    worker, noise = Worker(CPU), random.Random(1)
    worker.run([0.8], steps=100, slowdown=lambda: 3)
    assert worker.run([0.8], slowdown=lambda: noise.choice([1, 1, 1.2, 4]))[0] > 2


def test_one_size_that_ran_at_a_bad_time_does_not_make_larger_steps_look_cheap():
    lengths = DraftLengths(repeats_rows=False)
    for rows in 2 * [1, 8, 27, 37, 80]:
        lengths.verify_times.record(rows, CPU(rows) * (1.35 if rows == 27 else 1))
    assert not any(lengths.choose([Acceptance() for _ in range(27)], [8] * 27, BUDGET, 27))


def test_limits_and_the_budget_hold():
    worker = Worker(GPU)
    worker.run([0.9] * 3)
    records = [Acceptance(100, 95) for _ in range(3)]
    for _ in range(70):  # through both kinds of probe
        chosen = worker.lengths.choose(records, [0, 2, 8], budget=7, rows=3)
        assert chosen[0] == 0 and chosen[1] <= 2 and 4 <= sum(chosen) <= 7
