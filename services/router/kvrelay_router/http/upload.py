"""Receives request bodies, with a bound on the time for each and on the memory for all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from kvrelay.errors import Overloaded, TimedOut, TooLarge
from kvrelay_router.request import MAX_BODY_BYTES

MAX_UPLOAD_SECONDS = 120.0
MAX_BYTES_AT_ONCE = 256 * 2**20
# So much of a body is always taken: stalled large uploads cannot keep ordinary requests out.
UNCOUNTED_BYTES = 64 * 2**10


class Uploads:
    def __init__(self, most_body_bytes: int = MAX_BODY_BYTES) -> None:
        self._media_bytes = most_body_bytes - MAX_BODY_BYTES
        self.held_bytes = 0

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytearray]:
        """The whole body, which counts against the bound until the block ends."""
        most = MAX_BODY_BYTES + self._media_bytes
        limit = f"{most} bytes (--max-media-mb)" if self._media_bytes else f"{most} bytes"
        too_large = TooLarge(f"The request's body is over the limit of {limit}.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        raw, counted = bytearray(), 0
        try:
            try:
                async with asyncio.timeout(MAX_UPLOAD_SECONDS):
                    async for chunk in request.stream():
                        raw += chunk
                        if len(raw) > most:
                            raise too_large
                        counted += self._take(len(raw) - UNCOUNTED_BYTES - counted)
            except TimeoutError:
                raise TimedOut(f"The body took over {MAX_UPLOAD_SECONDS:g} s to arrive.") from None
            yield raw
        finally:
            self.held_bytes -= counted

    def _take(self, count: int) -> int:
        if count <= 0:
            return 0
        if self.held_bytes + count > MAX_BYTES_AT_ONCE + 4 * self._media_bytes:
            raise Overloaded("Too many large bodies are being read. Try again later.")
        self.held_bytes += count
        return count
