import asyncio

from kvrelay_router.runtime.flow_control import StreamPacer, WriteWindow


async def test_the_loop_runs_between_wakeups_and_every_stream_is_woken_in_order():
    turns, woken = StreamPacer(), []
    waiters = [asyncio.get_running_loop().create_future() for _ in range(1000)]
    for waiter in waiters:
        waiter.add_done_callback(woken.append)
        turns.wake(waiter)
    waiters.pop(500).cancel()
    await waiters[0]
    assert not waiters[-1].done()
    await waiters[-1]
    assert [each for each in woken if not each.cancelled()] == waiters


async def test_a_lone_stream_never_waits_for_a_pass():
    turns = StreamPacer()
    for _ in range(100):
        turns.wake(waiter := asyncio.get_running_loop().create_future())
        assert waiter.done()
        await asyncio.sleep(0)


async def test_few_writes_run_at_once_and_stalled_clients_hold_nobody_up():
    window, sent = WriteWindow(), []

    async def send(number):
        sent.append(number)
        if number < 300:
            await asyncio.Future()

    writes = [asyncio.create_task(window.write(send, number)) for number in range(400)]
    await asyncio.sleep(0)
    assert 0 < len(sent) < 100
    writes[200].cancel()
    await asyncio.gather(*writes[300:])
    assert sent == [number for number in range(400) if number != 200]
    for write in writes:
        write.cancel()
