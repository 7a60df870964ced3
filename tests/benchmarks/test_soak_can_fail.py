"""The soak's judges, shown answers and trends that are wrong."""

import asyncio
import copy
import math
import random

import pytest

from benchmarks.rig.asks import Answer, Ask, Choice, RequestFailed
from benchmarks.rig.caller import Caller
from benchmarks.rig.memory import Trend
from benchmarks.soak.counters import Counters
from benchmarks.soak.faults import FaultInjector
from benchmarks.soak.report import MEMORY_SECONDS, Report
from benchmarks.soak.scripts import Script
from benchmarks.soak.traffic import Traffic

EXPECTED = Answer({0: Choice([5, 6], [-0.5, -1.5], "ab", finish="length")})


class Scripted(Caller):
    def __init__(self, alter):
        self._alter = alter

    async def ask(self, ask, answer):
        answer.choices.update(copy.deepcopy(EXPECTED.choices))
        answer.migrations = 1
        answer.note_event()
        self._alter(answer)
        return answer

    async def post(self, path, **body):
        pass


async def problems(alter=lambda answer: None, trend=((100, 104), (30, 35)), tracebacks=()):
    traffic = Traffic([Scripted(alter)] * 2, [Script("plain", [(Ask("grpc"), EXPECTED)])])
    client = asyncio.create_task(traffic.run_client(random.Random(0)))
    await asyncio.sleep(0)
    traffic.finish()
    await client
    faults, trends = FaultInjector(None, None, traffic, 0), [Trend("router-0", *trend)]
    return Report(MEMORY_SECONDS, traffic, faults, Counters(), trends, 1, tracebacks).problems()


def change_one_bit(answer):
    answer.choices[0].logprobs[1] = math.nextafter(-1.5, 0)


def fail(answer):
    raise RequestFailed(503, "No worker.")


async def test_a_sound_run_passes():
    assert await problems() == []


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"alter": change_one_bit}, "changed: choice 0, logprobs[1]"),
        ({"alter": lambda answer: answer.choices[0].tokens.pop()}, "changed: choice 0, tokens[1]"),
        ({"alter": fail}, "failed: 503"),
        ({"alter": lambda answer: setattr(answer, "migrations", 0)}, "No fault moved a request"),
        ({"trend": ((100, 106), (30, 30))}, "router-0 grew"),
        ({"trend": ((100, 100), (30, 90))}, "router-0 grew"),
        ({"tracebacks": ["decode-1"]}, "decode-1 has a traceback"),
    ],
)
async def test_each_flaw_is_reported(flaw, words):
    (problem,) = await problems(**flaw)
    assert words in problem
