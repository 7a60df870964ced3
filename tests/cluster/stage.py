"""Holds requests at known stages on real workers, and knows what their answers must be."""

import random
import secrets
from dataclasses import replace

from benchmarks.rig.asks import Ask
from benchmarks.rig.prompts import token_ids, words
from benchmarks.rig.service import total

CHUNK, PAGE_BYTES = 64, 16 * 2 * 2 * 32 * 2
PREFILL_STEPS, DECODE_STEPS, LENGTH = 3, 24, 48
PENALTIES = {"frequency_penalty": 0.6, "presence_penalty": 0.3, "repetition_penalty": 1.2}
EVERYTHING = {"max_tokens": LENGTH, "seed": 7, "adapter": "tuned"}
EVERYTHING["sampling"] = {"temperature": 1, "n": 2, **PENALTIES}
NOTE = {"type": "object", "properties": {"a": {"type": "string", "minLength": 900}}}


def asks(length):
    """A grammar over HTTP, and a required tool call over gRPC. Neither can end early.

    The grammar allows few tokens, so that they repeat and the penalties matter.
    """
    generator = random.Random(length)
    question = [{"role": "user", "content": words(generator, length)}]
    return [
        Ask("generate", token_ids(generator, length), regex="[a-c ]{900}", **EVERYTHING),
        Ask("grpc", messages=question, tool=NOTE | {"required": ["a"]}, **EVERYTHING),
    ]


LONG, SHORT = asks(600), asks(20)


def uncached(ask, **changes):
    return replace(ask, salt=secrets.token_hex(8), id=secrets.token_hex(8), **changes)


class Stage:
    """2 + 2 workers. `usual` goes through a default router. `direct` goes through one that takes
    the decode workers in turn and asks nothing of prefill, whose steps may be held."""

    def __init__(self, fleet, limits, usual, direct):
        self.fleet, self.limits, self.usual, self.direct = fleet, limits, usual, direct
        self._undisturbed = []

    async def rehearse(self):
        self._undisturbed = [(ask, await self.usual.ask(uncached(ask))) for ask in LONG + SHORT]

    def undisturbed(self, ask):
        plain = replace(ask, salt="", id="")
        return next(answer for each, answer in self._undisturbed if each == plain)

    async def finish(self, calls):
        self.limits.lift(self.fleet.workers)
        for call in calls:
            answer, expected = await call.task, self.undisturbed(call.ask)
            assert answer == expected, answer.difference_from(expected)

    async def counts(self, workers, name):
        return [total(await worker.metrics(), name) for worker in workers]

    async def send_and_see_queued(self, caller, ask):
        before = sum(await self.counts(self.fleet.decode, "sequences"))
        call = caller.start(uncached(ask))

        async def is_queued():
            assert not call.task.done(), call.task.result()
            now = sum(await self.counts(self.fleet.decode, "sequences"))
            return now == before + ask.sampling["n"]

        await self.fleet.until("the request is on a decode worker", is_queued)
        return call

    async def hold_mid_transfer(self, ask):
        """Two requests. Each prefill worker has computed part of one, and stands still. Each
        decode worker has pulled that part, and holds a lease for the rest."""
        fleet, part = self.fleet, PREFILL_STEPS * CHUNK
        rows = await self.counts(fleet.prefill, "rows_total")
        pulled = await self.counts(fleet.decode, "transfer_bytes_total")
        self.limits.allow(fleet.prefill, PREFILL_STEPS)
        calls = [await self.send_and_see_queued(self.usual, ask) for _ in range(2)]
        goal = [each + part // 16 * PAGE_BYTES for each in pulled]

        async def has_pulled():
            return await self.counts(fleet.decode, "transfer_bytes_total") == goal

        await fleet.until("each decode worker has pulled the first chunks", has_pulled)
        assert await self.counts(fleet.prefill, "rows_total") == [each + part for each in rows]
        return calls

    async def hold_mid_prefill(self, ask):
        """Two more, one on each worker. Prefill has taken them, and has lent no page yet."""
        calls = []
        for taken in (3, 4):
            calls.append(await self.send_and_see_queued(self.usual, ask))

            async def is_taken(taken=taken):
                return sum(await self.counts(self.fleet.prefill, "sequences")) == taken

            await self.fleet.until("a prefill worker has taken it", is_taken)
        assert await self.counts(self.fleet.prefill, "sequences") == [2, 2]
        return calls

    async def hold_mid_stream(self):
        """Two of each short request. Every choice has some tokens, and cannot get them all."""
        self.limits.allow(self.fleet.decode, 0)
        calls = [
            await self.send_and_see_queued(self.direct, ask) for ask in SHORT for _ in range(2)
        ]
        self.limits.allow(self.fleet.decode, DECODE_STEPS)

        async def have_begun():
            choices = [call.answer.choices.get(i) for call in calls for i in range(2)]
            return all(each and each.tokens for each in choices)

        await self.fleet.until("every choice has a token", have_begun)
        assert not any(call.task.done() for call in calls)
        return calls
