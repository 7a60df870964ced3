"""The step loop and the scheduler run with no model, on a clock that is handed in."""

import asyncio
from concurrent.futures import Future

from kvrelay.core.sampling_params import SampledToken, SamplingParams
from kvrelay.engine.limits import EngineLimits
from kvrelay.engine.step_loop import StepLoop
from kvrelay.scheduler.sequence import Kind, Sequence
from tests.scheduler.test_scheduler import new_scheduler
from tests.support.engines import Answer
from tests.support.routing import in_background


class SimulatedDevice:
    """Both the executor and the clock: a row takes a minute."""

    seconds_without_progress = 0.0

    def __init__(self):
        self.seconds = 0.0

    def now(self):
        return self.seconds

    def launch(self, step):
        self.seconds += 60 * len(step.tokens)
        result = Future()
        result.set_result([SampledToken(7, 0.0)] * len(step.draws))
        return result


async def test_steps_are_timed_by_the_given_clock():
    device = SimulatedDevice()
    loop = StepLoop(new_scheduler(), device, device, EngineLimits(100, 100, 100, 2), overlap=False)
    answer = Answer(Sequence(Kind.GENERATE, [1, 2, 3], SamplingParams(4)))
    async with in_background(loop.run()):
        loop.submit(answer.sequence, answer)
        assert [token.id for token in await asyncio.wait_for(answer.done, 10)] == [7] * 4
    assert (loop.counters.steps, loop.counters.busy_seconds) == (4, 60 * (3 + 3))
