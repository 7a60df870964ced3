"""Keeps the search for `stop_regex` to short turns on the event loop."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from kvrelay_router.core.request_state import TokenUpdate
from kvrelay_router.runtime.offload import INLINE_SECONDS
from kvrelay_router.tokenizer.stop_regex import StopPatterns
from kvrelay_router.tokenizer.vocabulary import Vocabulary

Updates = AsyncGenerator[TokenUpdate, None]


class StopPacer:
    """One for all the answers of a call, since a step wakes them in the same turn of the loop."""

    def __init__(self, patterns: StopPatterns, vocabulary: Vocabulary) -> None:
        self.patterns = patterns
        self._vocabulary = vocabulary
        self._seconds = 0.0  # an estimate of the search since the last pause
        self._pausing = asyncio.Lock()

    async def paced(self, updates: Updates) -> Updates:
        """The same tokens, with a pause wherever the search has had its turn."""
        async with aclosing(updates):
            async for update in updates:
                tokens, start = update.tokens, 0
                for at, token in enumerate(tokens):
                    if self._seconds > INLINE_SECONDS:
                        if at > start:
                            yield TokenUpdate(tokens[start:at], None, update.route)
                        start = at
                        await self._pause()
                    characters = len(self._vocabulary.bytes_of(token.id))
                    self._seconds += self.patterns.seconds_to_search(characters)
                yield replace(update, tokens=tokens[start:]) if start else update

    async def _pause(self) -> None:
        async with self._pausing:  # answers resume one by one, or their turns would add up
            if self._seconds > INLINE_SECONDS:
                await asyncio.sleep(0)
                self._seconds = 0.0
