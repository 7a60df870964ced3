import asyncio

from kvrelay_router.turns import Turns


async def test_the_loop_runs_between_turns_and_every_stream_gets_its_own_in_order():
    turns, woken = Turns(), []
    waiters = [asyncio.get_running_loop().create_future() for _ in range(1000)]
    for waiter in waiters:
        waiter.add_done_callback(woken.append)
        turns.wake(waiter)
    waiters.pop(500).cancel()
    await waiters[0]
    assert not waiters[-1].done()
    await waiters[-1]
    assert [each for each in woken if not each.cancelled()] == waiters
