from kvrelay.kv_cache.host_tier import HostTier
from tests.scheduler.test_priority import submit_pin
from tests.scheduler.test_scheduler import new_scheduler, run_step, submit


def with_tier(pages, slots, **config):
    scheduler = new_scheduler(pages, **config)
    scheduler.kv_manager.host = host = HostTier(scheduler.cache, slots, max_per_save=4)
    return scheduler, host


def run_with_copies(scheduler):
    host = scheduler.kv_manager.host
    while not scheduler.is_idle:
        run_step(scheduler)
        for copy in host.take_copies():
            host.finish(copy)


def cached(scheduler, first, pages):
    sequence = submit(scheduler, range(first, first + 4 * pages))
    run_with_copies(scheduler)
    return sequence.page_hashes


def test_the_tier_drops_its_oldest_leaves_and_the_directory_follows():
    scheduler, _ = with_tier(pages=4, slots=7)
    prompts = [cached(scheduler, 100 * n, pages=4) for n in range(4)]
    assert [scheduler.cache.directory.leading(hashes) for hashes in prompts] == [0, 2, 4, 4]
    assert scheduler.host_pages == 7


def test_only_the_stream_that_lacks_a_page_waits_for_a_save():
    scheduler, host = with_tier(pages=8, slots=8)
    cached(scheduler, 100, pages=4)
    hungry, fed = submit(scheduler, [1, 2, 3, 4], new=20), submit(scheduler, [5], new=20)
    while hungry in run_step(scheduler).sequences:
        pass
    assert (fed.steps_in_flight, scheduler.retractions, scheduler.cache.available) == (0, 0, 0)
    assert run_step(scheduler).sequences == [fed]
    (save,) = host.take_copies()
    assert save.pages[0] not in hungry.pages
    host.finish(save)
    assert hungry in run_step(scheduler).sequences
    assert hungry.pages[-1] == save.pages[0]


def test_a_pin_brings_its_pages_back_without_a_running_slot_and_publishes_them_only_then():
    scheduler, host = with_tier(pages=8, slots=32, max_running=1)
    hashes = cached(scheduler, 100, pages=2)
    cached(scheduler, 200, pages=8)
    scheduler.cache.evict_all()
    submit(scheduler, [1], new=3)
    run_step(scheduler)
    pin = submit_pin(scheduler, range(100, 108))
    assert scheduler.backlog_tokens == 0
    assert scheduler.admit() == scheduler.cache.match(hashes) == []
    for copy in host.take_copies():
        host.finish(copy)
    assert scheduler.admit() == [pin]
    assert (pin.num_computed, scheduler.cache.match(hashes)) == (8, pin.pages.tolist())


def test_a_flush_forgets_even_what_is_on_its_way_to_the_tier():
    scheduler, host = with_tier(pages=4, slots=8)
    first = submit(scheduler, range(16))
    run_step(scheduler)
    (save,) = host.take_copies()
    scheduler.drop_cache()
    host.finish(save)
    assert scheduler.host_pages == scheduler.cache.directory.leading(first.page_hashes[::-1]) == 0
