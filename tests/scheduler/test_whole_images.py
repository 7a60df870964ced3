"""No chunk ends inside an image whose tokens attend to each other, however short the pool is."""

import random
from itertools import pairwise

import pytest

from kvrelay.core.cache_groups import CacheGroups, Window
from kvrelay.core.media_layout import MediaLayout, Run
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.kv_cache.page_cache import PageCache
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Kind, Phase, Sequence

LARGEST, WINDOW = 40, Window(8, False, 2)


def config_of(chunk):
    groups = CacheGroups((WINDOW,))
    return SchedulerConfig(4, 4, chunk, chunk, groups=groups, max_bidirectional_rows=LARGEST)


def with_images(*extents):
    runs = tuple(Run(start, stop, bytes([stop - start])) for start, stop in extents)
    tokens, sampling = [1] * (runs[-1].stop + 3), SamplingParams(max_new_tokens=6)
    return Sequence(Kind.GENERATE, tokens, sampling, media=MediaLayout(runs))


def run_step(scheduler):
    """Returns where each sequence's rows began and ended."""
    scheduler.admit()
    for sequence in scheduler.active:
        sequence.encoder_outputs = {run.digest: memoryview(b"") for run in sequence.media.runs}
    if (step := scheduler.schedule()) is None:
        return []
    config, rows = scheduler.config, [stop - start for start, stop in pairwise(step.row_starts)]
    assert len(step.tokens) <= config.chunk_rows + LARGEST + config.max_running
    for sequence, stop in zip(step.sequences, step.kv_lengths, strict=True):
        assert not any(run.start < stop < run.stop for run in sequence.media.runs)
        held = len(sequence.tail.windows[0].pages) // WINDOW.width
        assert held <= config.blocks_in_flight(WINDOW)
    scheduler.commit(step, [1] * len(step.draws))
    return [(stop - count, stop) for count, stop in zip(rows, step.kv_lengths, strict=True)]


def test_a_chunk_stops_before_an_image_and_then_takes_all_of_it():
    scheduler = Scheduler(config_of(chunk=8), PageCache(200))
    scheduler.submit(with_images((10, 50), (52, 55)))
    chunks = [run_step(scheduler) for _ in range(4)]
    assert chunks == [[(0, 8)], [(8, 10)], [(10, 50)], [(50, 58)]]


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_ends_in_the_smallest_pool_that_admits_it(seed):
    rng, sequences = random.Random(seed), []
    for _ in range(8):
        extents, at = [], 0
        for _ in range(rng.randint(1, 5)):
            start = at + rng.choice([2, 9])
            extents.append((start, at := start + rng.choice([3, 22, LARGEST])))
        sequences.append(with_images(*extents))
    config = config_of(rng.choice([1, 7, 30, 64]))
    pages = config.peak_pages(max(len(each.tokens) for each in sequences) + 6)
    scheduler = Scheduler(config, PageCache(pages))
    for sequence in sequences:
        scheduler.submit(sequence)
    for _ in range(2000):
        run_step(scheduler)
        if scheduler.is_idle:
            break
    assert [each.generated for each in sequences] == [6] * 8
    assert scheduler.cache.reclaimable == pages


def test_a_sequence_that_cannot_get_the_pages_for_its_image_is_retracted():
    """Others take the pages that its window releases, and leave enough for a block but not more."""
    scheduler = Scheduler(config_of(chunk=8), cache := PageCache(200))
    scheduler.submit(sequence := with_images((40, 80)))
    while sequence.num_computed < 40:
        run_step(scheduler)
    cache.reserve([], cache.available - WINDOW.width)
    assert run_step(scheduler) == []
    assert (sequence.retractions, sequence.phase) == (1, Phase.WAITING)
