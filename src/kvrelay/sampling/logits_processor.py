"""One sequence's logit bias, penalties, custom processor, `min_new_tokens` and grammar mask.

Their state is rebuilt from the sequence's tokens, so it survives retraction and failover.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.sampling_params import SamplingParams
from kvrelay.kernels.devices import fence, uploaded
from kvrelay.kernels.interface import Kernels
from kvrelay.sampling import custom_processors
from kvrelay.sampling.grammar.state import GrammarState
from kvrelay.sampling.penalties import TokenEdits, apply_edits


def needs_processing(params: SamplingParams) -> bool:
    options = (params.logit_bias, params.has_penalties, params.processor, params.grammar)
    return any(options) or params.min_new_tokens > 0


class LogitsProcessor:
    """Follows one sequence's `tokens`. Used by one thread at a time: the sampler's, or the event
    loop's while the sequence is in no step."""

    def __init__(
        self,
        params: SamplingParams,
        tokens: list[int],
        prompt_length: int,
        vocab_size: int,
        edits: TokenEdits | None,
        grammar: GrammarState | None,
        custom: custom_processors.CustomLogitProcessor | None,
    ) -> None:
        self.edits = edits
        self.custom = custom
        self.output: list[int] = []  # may run ahead of `tokens`, within a step
        self.can_be_late = bool(grammar or custom)
        self.params = params
        self._tokens = tokens
        self._prompt_length = prompt_length
        self._vocab_size = vocab_size
        self._grammar = grammar
        self.catch_up(len(tokens))

    @property
    def is_ready(self) -> bool:
        """Whether a step can draw the next token without waiting."""
        if self._grammar and not self._grammar.knows(len(self._tokens)):
            return False
        return self.custom is None or self.custom.is_ready

    async def get_ready(self) -> None:
        """Raises `RequestError` for a grammar past its limits, or a processor that has failed."""
        if self._grammar and not self._grammar.knows(len(self._tokens)):
            await self._grammar.advance(self._tokens)
        if self.custom:
            await self.custom.wait()

    def release(self) -> None:
        """Free what only a running sequence needs. `get_ready` brings it back."""
        if self._grammar:
            self._grammar.release()
        if self.custom:
            self.custom.cancel()

    def catch_up(self, position: int, last: Callable[[], int] | None = None) -> None:
        """Consume the tokens before `position`. `last` gives the newest, if `tokens` lacks it."""
        for token in self._tokens[self._length : position]:
            self._accept(token)
        while self._length < position and (forced := self.forced(self._length)) is not None:
            self._accept(forced)
        if self._length < position and last:
            self._accept(last())

    def forced(self, position: int) -> int | None:
        return self._grammar.forced(position) if self._grammar else None

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """Jump-forward: what the grammar forces next, as a draft that cannot be wrong."""
        assert self._grammar
        draft = []
        for position in range(len(tokens), len(tokens) + limit):
            token = self._grammar.forced(position)
            if token is None or token in self.params.stop_token_ids:
                break
            if not self._grammar.knows(position + 1):  # a draft's row samples the token after it
                break
            draft.append(token)
        return draft

    def allowed(self) -> np.ndarray | None:
        """A bit for each token that may come next, or None for all of them."""
        mask = self._grammar.mask if self._grammar else None
        bits = None if mask is None else np.frombuffer(mask, np.uint8)
        if len(self.output) >= self.params.min_new_tokens:
            return bits
        no_stops = self._all_but_stops if bits is None else bits & self._all_but_stops
        return no_stops if no_stops.any() else bits  # a finished grammar ends the answer anyway

    @functools.cached_property
    def _all_but_stops(self) -> np.ndarray:
        is_allowed = np.ones(self._vocab_size, bool)
        is_allowed[list(self.params.stop_token_ids)] = False
        return np.packbits(is_allowed, bitorder="little")

    @property
    def _length(self) -> int:
        return self._prompt_length + len(self.output)

    def _accept(self, token: int) -> None:
        self.output.append(token)
        if self.edits and self.edits.has_penalties:
            self.edits.count(token)


def apply_processors(
    kernels: Kernels[Any], logits: Tensor, processors: Sequence[LogitsProcessor]
) -> list[int]:
    """Each row of the float32 `logits` goes through its processor, in place. Returns the rows whose
    custom processor is late or has failed, from which no token may be sampled."""
    if edits := [(row, each.edits) for row, each in enumerate(processors) if each.edits]:
        apply_edits(logits, edits)
    late = _run_custom_processors(logits, processors)
    masks = [each.allowed() for each in processors]
    if any(mask is not None for mask in masks):
        everything = np.full(-(-logits.shape[1] // 8), 0xFF, np.uint8)
        bits = np.stack([everything if mask is None else mask for mask in masks])
        kernels.mask_logits(logits, uploaded(torch.from_numpy(bits), logits.device))
    return late


def _run_custom_processors(logits: Tensor, processors: Sequence[LogitsProcessor]) -> list[int]:
    rows = {row: each.custom for row, each in enumerate(processors) if each.custom}
    if not rows:
        return []
    fence(logits.device)()  # or one that reads its logits would be timed for the forward pass
    quick = []
    for row, processor in rows.items():
        result = processor.start(logits[row], processors[row].output)
        if not processor.is_slow:
            quick.append(result)
    concurrent.futures.wait(quick, custom_processors.STEP_WAIT_SECONDS)
    late = []
    for row, processor in rows.items():
        if (processed := processor.take()) is None:
            late.append(row)
        else:
            logits[row] = processed
    return late
