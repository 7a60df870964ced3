"""Keeps a process for each compiled grammar, from which each answer's own is forked."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kvrelay.core.sampling_params import Grammar
from kvrelay.errors import InvalidRequest
from kvrelay.sampling.grammar import messages
from kvrelay.sampling.grammar.processes import GrammarProcess, GrammarSupervisor, ProcessDied

MAX_CHARACTERS = 1 << 19  # above the router's limits, which are on the parts of a grammar
MAX_COMPILING = 256
CACHED_GRAMMARS = 64  # besides those in use


@dataclass
class _Compiled:
    task: asyncio.Task[GrammarProcess]
    users: int = 0


class GrammarCompiler:
    def __init__(self, tokenizer_folder: Callable[[], Path], vocab_size: int) -> None:
        self.supervisor = GrammarSupervisor(self._evict_a_large_one)
        self._tokenizer_folder = tokenizer_folder
        self._vocab_size = vocab_size
        self._vocabulary: asyncio.Task[GrammarProcess] | None = None
        self._compiling = asyncio.Semaphore(MAX_COMPILING)
        self._in_use: dict[Grammar, _Compiled] = {}
        self._cached: OrderedDict[Grammar, _Compiled] = OrderedDict()  # least recently used first

    async def check(self, grammar: Grammar) -> None:
        """Compile it ahead of its use, so that a bad one is refused before it takes any pages."""
        if len(grammar.text) > MAX_CHARACTERS:
            raise InvalidRequest(f"A grammar may have {MAX_CHARACTERS} characters.")
        with self.compiled(grammar) as compiling:
            await asyncio.shield(compiling)

    @contextlib.contextmanager
    def compiled(self, grammar: Grammar) -> Iterator[asyncio.Task[GrammarProcess]]:
        """Others may await the same task. Its process stays until the last of them has left."""
        entry = self._in_use.get(grammar) or self._cached.pop(grammar, None)
        if entry is None or _is_lost(entry.task):
            if entry:
                _discard(entry.task)
            entry = _Compiled(asyncio.create_task(self._compile(grammar)))
        self._in_use[grammar] = entry
        entry.users += 1
        try:
            yield entry.task
        finally:
            entry.users -= 1
            if not entry.users and self._in_use.get(grammar) is entry:
                self._cache(grammar, self._in_use.pop(grammar))

    def _cache(self, grammar: Grammar, entry: _Compiled) -> None:
        if not entry.task.done() or _is_lost(entry.task):  # no failure is remembered
            _discard(entry.task)
            return
        self._cached[grammar] = entry
        if len(self._cached) > CACHED_GRAMMARS:
            _discard(self._cached.popitem(last=False)[1].task)

    def _evict_a_large_one(self) -> bool:
        for grammar, entry in self._cached.items():
            if entry.task.result().excess_bytes:
                _discard(self._cached.pop(grammar).task)
                return True
        return False

    async def _compile(self, grammar: Grammar) -> GrammarProcess:
        async with self._compiling:
            try:
                process = await self._fork_vocabulary()
            except ProcessDied:  # so recently that it had not been noticed
                process = await self._fork_vocabulary()
            return await _prepared(process, messages.Compile(grammar))

    async def _fork_vocabulary(self) -> GrammarProcess:
        if self._vocabulary is None or _is_lost(self._vocabulary):
            if self._vocabulary:
                _discard(self._vocabulary)
            self._vocabulary = asyncio.create_task(self._load_vocabulary())
        return await (await asyncio.shield(self._vocabulary)).fork()

    async def _load_vocabulary(self) -> GrammarProcess:
        folder = await asyncio.to_thread(self._tokenizer_folder)
        process = await self.supervisor.spawn()
        return await _prepared(process, messages.LoadVocabulary(folder, self._vocab_size))


async def _prepared(process: GrammarProcess, request: messages.Request) -> GrammarProcess:
    try:
        await process.call(request)
    except BaseException:
        process.close()
        raise
    return process


def _is_lost(task: asyncio.Task[GrammarProcess]) -> bool:
    return task.done() and bool(task.cancelled() or task.exception() or not task.result().is_alive)


def _discard(task: asyncio.Task[GrammarProcess]) -> None:
    if not task.done():
        task.cancel()
    elif not (task.cancelled() or task.exception()):
        task.result().close()
