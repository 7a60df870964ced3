"""The other processes of one router (--router-processes), which callers must not tell apart."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

PLACE_VARIABLE = "KVRELAY_ROUTER_SOCKET"  # set by the supervisor, in a folder that is its user's
ANSWER_SECONDS = 2.0


class Siblings:
    """Each process answers on a Unix socket beside the others'. A lone router has no `place`."""

    def __init__(self, place: Path | None = None) -> None:
        self.place = place
        self.answers: dict[str, Callable[..., Awaitable[Any]]] = {}  # by the question

    @classmethod
    def from_environment(cls) -> "Siblings":
        return cls(Path(place) if (place := os.environ.get(PLACE_VARIABLE)) else None)

    async def ask(
        self, question: str, *arguments: Any, seconds: float = ANSWER_SECONDS
    ) -> dict[str, Any]:
        """By the process's number. One that is dead, starting or too slow is left out."""
        if self.place is None:
            return {}
        line = json.dumps([question, *arguments]).encode() + b"\n"
        others = [place for place in self.place.parent.glob("*") if place != self.place]
        answers = await asyncio.gather(*(_ask(place, line, seconds) for place in others))
        return {
            place.name: json.loads(answer)
            for place, answer in zip(others, answers, strict=True)
            if answer
        }

    @contextlib.asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        if self.place is None:
            yield
            return
        with contextlib.closing(await asyncio.start_unix_server(self._answer, self.place)):
            yield

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(ANSWER_SECONDS):
                question, *arguments = json.loads(await reader.readuntil())
                writer.write(json.dumps(await self.answers[question](*arguments)).encode() + b"\n")
                await writer.drain()


async def _ask(place: Path, line: bytes, seconds: float) -> bytes:
    with contextlib.suppress(OSError):  # which a timeout is too
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_unix_connection(place)
            with contextlib.closing(writer):
                writer.write(line)
                if (answer := await reader.read()).endswith(b"\n"):
                    return answer
    return b""
