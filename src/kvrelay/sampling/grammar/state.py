"""One sequence's grammar state in the worker: the mask and forced tokens that its process sent."""

import asyncio
import contextlib

from kvrelay.core.sampling_params import Grammar
from kvrelay.sampling.grammar import messages
from kvrelay.sampling.grammar.compiler import GrammarCompiler
from kvrelay.sampling.grammar.processes import GrammarProcess, ProcessDied

_REPLAYED_TOKENS = 64  # in one request, since the limit on time is for each
_REBUILDS = 2  # the first may only find that the process to fork from has died too


class GrammarState:
    """Positions are those of the sequence. The process can be rebuilt from its tokens."""

    def __init__(
        self,
        compiler: GrammarCompiler,
        grammar: Grammar,
        stop_token_ids: frozenset[int],
        prompt_length: int,
    ) -> None:
        self.mask: bytes | None = None  # of the token after those that are forced
        self._forced: list[int] = []
        self._first_forced = prompt_length
        self._compiler = compiler
        self._grammar = grammar
        self._stop_token_ids = stop_token_ids
        self._prompt_length = prompt_length
        self._process: GrammarProcess | None = None
        self._consumed = prompt_length  # tokens that the process has taken in
        self._held = contextlib.ExitStack()

    def knows(self, position: int) -> bool:
        """Whether it has the token at `position`, or that token's mask."""
        return position < self._first_forced + len(self._forced) + (self.mask is not None)

    def forced(self, position: int) -> int | None:
        index = position - self._first_forced
        return self._forced[index] if index < len(self._forced) else None

    async def advance(self, tokens: list[int]) -> None:
        """Find out what may follow `tokens`."""
        for _ in range(_REBUILDS):
            try:
                await self._advance(tokens)
                return
            except ProcessDied:  # perhaps by no fault of its own
                self.release()
        await self._advance(tokens)

    def release(self) -> None:
        """End its process. What it knows stays, for any step in flight."""
        self._process = None
        self._held.close()

    async def _advance(self, tokens: list[int]) -> None:
        process = self._process or await self._start()
        while len(tokens) - self._consumed > _REPLAYED_TOKENS:
            stop = self._consumed + _REPLAYED_TOKENS
            await process.call(messages.Replay(tokens[self._consumed : stop]))
            self._consumed = stop
        self._forced, self.mask = await process.call(messages.Advance(tokens[self._consumed :]))
        self._first_forced = len(tokens)
        self._consumed = len(tokens) + len(self._forced)

    async def _start(self) -> GrammarProcess:
        compiling = self._held.enter_context(self._compiler.compiled(self._grammar))
        process = await (await asyncio.shield(compiling)).fork()
        self._held.callback(process.close)
        await process.call(messages.Begin(self._stop_token_ids))
        self._process, self._consumed = process, self._prompt_length
        return process
