"""Events on their way to one router. Those of a step leave as one message."""

import asyncio

from kvrelay.v1 import worker_pb2 as pb

MAX_EVENTS = 1 << 18


class Outbox:
    def __init__(self) -> None:
        self.overflowed = asyncio.Event()  # the router has stopped reading
        self._response = pb.DecodeResponse()
        self._has_events = asyncio.Event()

    def add(self, sequence_id: int) -> pb.SequenceEvent:
        """A new event, for the caller to fill in before it next awaits."""
        self._has_events.set()
        if len(self._response.events) >= MAX_EVENTS:
            self.overflowed.set()
        return self._response.events.add(sequence=sequence_id)

    async def take(self) -> pb.DecodeResponse:
        await self._has_events.wait()
        self._has_events.clear()
        response, self._response = self._response, pb.DecodeResponse()
        return response
