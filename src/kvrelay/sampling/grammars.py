"""Constrained output with llguidance: compiling grammars, and following one along an answer."""

import asyncio
import functools
import json
import re
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import llguidance
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from kvrelay.errors import InvalidRequest
from kvrelay.sampling.params import JSON_SPACING, Grammar

COMPILE_SECONDS = 10.0
MAX_CHARACTERS = 1 << 19  # above the router's limits, which are on the parts of a grammar
# llguidance recurses along a chain of rules, by some KB for each few characters, and overflowing
# would kill the worker. Only the part that is used takes memory.
_STACK_BYTES = 2048 * MAX_CHARACTERS
_CACHED_GRAMMARS = 128
_QUOTED_CHARACTERS = 300


class Compiled(NamedTuple):
    matcher: LLMatcher
    opening: list[int]  # the tokens that it forces at the start


class GrammarState:
    """Where one answer stands in its grammar. All that it says follows from the tokens so far."""

    def __init__(
        self, compiled: Compiled, endings: Collection[int], tokenizer: LLTokenizer
    ) -> None:
        self._matcher = compiled.matcher.deep_copy()
        self._endings = sorted(endings)
        self._own_ending = tokenizer.eos_token
        self._mask_bytes = -(-tokenizer.vocab_size // 8)
        self._forced = deque(compiled.opening)
        self._has_asked = True

    def accept(self, token: int) -> None:
        if self._forced_run():  # asked at every position, so that a replay finds the same runs
            self._forced.popleft()
        if token not in self._endings:
            self._matcher.consume_token(token)
        self._has_asked = bool(self._forced)

    def forced(self) -> int | None:
        """The one token that can come next, if there is no choice."""
        if run := self._forced_run():
            return run[0]
        _check(self._matcher)
        return self._endings[0] if self._matcher.is_stopped() else None

    def allowed(self) -> np.ndarray:
        """A bit for each token, lowest first, in bytes."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8).copy()
        _check(self._matcher)
        byte, bit = divmod(self._own_ending, 8)
        if bits[byte] >> bit & 1:
            bits[byte] ^= 1 << bit
            for token in self._endings:
                bits[token // 8] |= 1 << token % 8
        return bits[: self._mask_bytes]

    def _forced_run(self) -> deque[int]:
        if not self._has_asked:  # finding a run takes as long as the run is, so it is kept
            self._forced.extend(self._matcher.compute_ff_tokens())
            self._has_asked = True
        return self._forced


class GrammarCompiler:
    """Compiles on threads of its own, which llguidance runs without the GIL."""

    def __init__(self, tokenizer_folder: Callable[[], Path], vocab_size: int) -> None:
        self._tokenizer_folder = tokenizer_folder
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(2, "grammar")
        self._compiled: OrderedDict[Grammar, asyncio.Future[Compiled]] = OrderedDict()

    async def start(self, grammar: Grammar, stop_token_ids: Collection[int]) -> GrammarState:
        if grammar not in self._compiled:
            future = asyncio.wrap_future(self._submit(grammar))
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._compiled[grammar] = future
            if len(self._compiled) > _CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(grammar)
        compiling = self._compiled[grammar]
        if not compiling.done():
            await asyncio.wait([compiling], timeout=COMPILE_SECONDS)
        if not compiling.done() or compiling.cancelled():
            compiling.cancel()  # one that has not begun must not keep later grammars waiting
            self._compiled.pop(grammar, None)
            raise InvalidRequest(f"The grammar did not compile within {COMPILE_SECONDS:g} s.")
        compiled = compiling.result()

        # A stop token that is ordinary text ends an answer only where the grammar has that text.
        endings = [token for token in stop_token_ids if self._tokenizer.is_special_token(token)]
        if not endings:
            raise InvalidRequest("A grammar needs an end-of-sequence token, and there is none.")
        return GrammarState(compiled, endings, self._tokenizer)

    def _submit(self, grammar: Grammar) -> Future[Compiled]:
        if len(grammar.text) > MAX_CHARACTERS:
            raise InvalidRequest(f"A grammar may have {MAX_CHARACTERS} characters.")
        usual = threading.stack_size(_STACK_BYTES)  # for a thread that this call may start
        try:
            return self._threads.submit(self._compile, grammar)
        finally:
            threading.stack_size(usual)

    def _compile(self, grammar: Grammar) -> Compiled:
        try:
            if grammar.kind == "json_schema":
                source = LLMatcher.grammar_from_json_schema(grammar.text, defaults=JSON_SPACING)
            else:
                source = llguidance.grammar_from(grammar.kind, grammar.text)
        except (ValueError, RecursionError) as error:
            raise _refusal(str(error)) from None
        matcher = LLMatcher(self._tokenizer, source, log_level=0)
        opening = matcher.compute_ff_tokens()
        matcher.compute_bitmask()  # some faults show only here, and every copy starts warm
        _check(matcher)
        return Compiled(matcher, opening)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Its EOS is the last special token, which stands for whichever ones a request has."""
        try:
            description = json.loads((self._tokenizer_folder() / "tokenizer.json").read_bytes())
            added = description["added_tokens"]  # a model may read some that it cannot write
            added[:] = [token for token in added if token["id"] < self._vocab_size]
            ending = max(_unspell_special_tokens(description))
            return LLTokenizer(json.dumps(description), self._vocab_size, eos_token=ending)
        except Exception as error:
            reason = "there is none" if isinstance(error, FileNotFoundError) else str(error)
            raise InvalidRequest(
                f"Grammars need a tokenizer.json that fits the model: {reason}."
            ) from None


def _unspell_special_tokens(description: dict[str, Any]) -> list[int]:
    """Rename them and return their ids. Forced text that spells one must stay ordinary text."""
    model = description["model"]
    special = [token for token in description["added_tokens"] if token["special"]]
    for token in special:
        name, token["content"] = token["content"], f"<\0{token['id']}>"
        if isinstance(model["vocab"], dict) and name in model["vocab"]:
            model["vocab"][token["content"]] = model["vocab"].pop(name)
        if model.get("unk_token") == name:
            model["unk_token"] = token["content"]
    return [token["id"] for token in special]


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _refusal(matcher.get_error())


def _refusal(reason: str) -> InvalidRequest:
    # After the reason come numbered lines of the grammar as rewritten, and the parser's state.
    summary = re.split(r" \d+ \| |<state>", " ".join(reason.split()))[0]
    summary = summary.replace("NoExtensionBias", "no text can match it")
    return InvalidRequest(f"The grammar cannot be used: {summary[:_QUOTED_CHARACTERS]}")
