"""The other processes of one router (--router-processes), which callers must not tell apart."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

SOCKET_VARIABLE = "KVRELAY_ROUTER_SOCKET"  # set by the supervisor, in a folder that is its user's
ANSWER_SECONDS = 2.0


class Siblings:
    """Each process answers on a Unix socket beside the others'. A lone router has none."""

    def __init__(self, socket_path: Path | None = None) -> None:
        self.socket_path = socket_path
        self.answers: dict[str, Callable[..., Awaitable[Any]]] = {}  # by the question

    @classmethod
    def from_environment(cls) -> "Siblings":
        return cls(Path(socket_path) if (socket_path := os.environ.get(SOCKET_VARIABLE)) else None)

    async def ask(
        self, question: str, *arguments: Any, seconds: float = ANSWER_SECONDS
    ) -> dict[str, Any]:
        """By the process's number. One that is dead, starting or too slow is left out."""
        if self.socket_path is None:
            return {}
        line = json.dumps([question, *arguments]).encode() + b"\n"
        others = [path for path in self.socket_path.parent.glob("*") if path != self.socket_path]
        answers = await asyncio.gather(*(_ask(path, line, seconds) for path in others))
        answered = zip(others, answers, strict=True)
        return {path.name: json.loads(answer) for path, answer in answered if answer}

    @contextlib.asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        if self.socket_path is None:
            yield
            return
        with contextlib.closing(await asyncio.start_unix_server(self._answer, self.socket_path)):
            yield

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(ANSWER_SECONDS):
                question, *arguments = json.loads(await reader.readuntil())
                writer.write(json.dumps(await self.answers[question](*arguments)).encode() + b"\n")
                await writer.drain()


async def _ask(socket_path: Path, line: bytes, seconds: float) -> bytes:
    with contextlib.suppress(OSError):  # which a timeout is too
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_unix_connection(socket_path)
            with contextlib.closing(writer):
                writer.write(line)
                if (answer := await reader.read()).endswith(b"\n"):
                    return answer
    return b""
