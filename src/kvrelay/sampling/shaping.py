"""What a request does to its logits before sampling. Its state is rebuilt from the tokens."""

import functools
import json
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.errors import InvalidRequest, RequestError
from kvrelay.kernels.devices import uploaded
from kvrelay.kernels.interface import Kernels
from kvrelay.sampling.params import Penalties, SamplingParams
from kvrelay.sampling.penalties import TokenEdits, apply_edits
from kvrelay.sampling.processors import Processor

if TYPE_CHECKING:
    from kvrelay.sampling.grammars import GrammarState

log = logging.getLogger(__name__)


def needs_shaping(params: SamplingParams) -> bool:
    wishes = (params.logit_bias, params.penalties, params.processor, params.grammar)
    return any(wishes) or params.min_new_tokens > 0


def _failing_its_request(method: Callable[..., Any]) -> Callable[..., Any]:
    """A grammar past its limits, or a processor that raises, must not fail the whole step."""

    @functools.wraps(method)
    def guarded(self: "Shaper", *arguments: Any) -> Any:
        try:
            return None if self.error else method(self, *arguments)
        except RequestError as error:
            self.error_position = self._length  # first, since the event loop may be reading
            self.error = error
            return None

    return guarded


class Shaper:
    """Follows one sequence's `tokens`. Used by one thread at a time: the sampler's, or the
    scheduler's through `propose` while the sequence is in no step."""

    def __init__(
        self,
        params: SamplingParams,
        tokens: list[int],
        prompt_length: int,
        grammar: "GrammarState | None" = None,
        processor: Processor | None = None,
        placeholders: int = 0,  # leading tokens that only stand for given embeddings
        lead: int = 0,  # those of them that are not the caller's
        vocab_size: int | None = None,  # of the logits, which a prompt's tokens may lie past
    ) -> None:
        self.error: RequestError | None = None
        self.error_position = 0  # with overlap, it may lie past the end of the answer
        self.edits: TokenEdits | None = None
        self._params = params
        self._tokens = tokens
        self._prompt = tokens[:prompt_length]
        self._output: list[int] = []  # may run ahead of `tokens`, by tokens that are forced
        self._lead = lead
        self._grammar = grammar
        self._processor = processor
        if params.logit_bias or params.penalties:
            penalties = params.penalties or Penalties()
            seen = [t for t in set(self._prompt[placeholders:]) if not vocab_size or t < vocab_size]
            self.edits = TokenEdits(params.logit_bias, penalties, seen)
        self.catch_up(len(tokens))

    def catch_up(self, position: int, last: Callable[[], int] | None = None) -> None:
        """Take in the tokens before `position`. `last` gives the newest, if `tokens` lacks it."""
        for token in self._tokens[self._length : position]:
            self._accept(token)
        if self._length < position and last:
            self._accept(last())

    def forced(self, position: int) -> int | None:
        if position < self._length:
            return self._output[position - len(self._prompt)]
        token: int | None = self._forced_by_grammar()
        return token

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """Jump-forward: what the grammar forces next, as a draft that cannot be wrong."""
        self.catch_up(len(tokens))
        while self._length < len(tokens) + limit:
            token = self.forced(self._length)
            if token is None or token in self._params.stop_token_ids:
                break
            self._accept(token)
        return self._output[len(tokens) - len(self._prompt) :][:limit]

    @_failing_its_request
    def process(self, logits: Tensor) -> None:
        call = self._params.processor
        has_ended = not self._params.stop_token_ids.isdisjoint(self._output[-1:])
        if not (call and self._processor) or has_ended:  # overlap runs one step too many
            return
        try:
            prompt = tuple(self._prompt[self._lead :])
            arguments = (prompt, tuple(self._output), json.loads(call.parameters))
            if (result := self._processor(logits, *arguments)) is not None:
                logits.copy_(result)
        except Exception as error:
            log.warning("The logit processor %r raised %s.", call.name, type(error).__name__)
            raise InvalidRequest(
                f"The logit processor {call.name!r} failed: {error!r:.300}",
                "custom_logit_processor",
            ) from None

    @_failing_its_request
    def allowed(self, vocab_size: int) -> np.ndarray | None:
        """A bit for each token that may come next, or None for all of them."""
        bits = self._grammar.allowed() if self._grammar else None
        if len(self._output) >= self._params.min_new_tokens:
            return bits
        going_on = np.full(-(-vocab_size // 8), 0xFF, np.uint8) if bits is None else bits.copy()
        for token in self._params.stop_token_ids:
            going_on[token // 8] &= 0xFF ^ 1 << token % 8
        return going_on if going_on.any() else bits  # a finished grammar ends the answer anyway

    @_failing_its_request
    def _forced_by_grammar(self) -> int | None:
        return self._grammar.forced() if self._grammar else None

    @property
    def _length(self) -> int:
        return len(self._prompt) + len(self._output)

    def _accept(self, token: int) -> None:
        self._output.append(token)
        if self.edits and self._params.penalties:
            self.edits.count(token)
        if self._grammar:
            self._grammar.accept(token)


def shape(kernels: Kernels[Any], logits: Tensor, shapers: Sequence[Shaper]) -> None:
    """Each row of the float32 `logits` goes through its shaper, in place."""
    if edits := [(row, each.edits) for row, each in enumerate(shapers) if each.edits]:
        apply_edits(logits, edits)
    for row, shaper in enumerate(shapers):
        shaper.process(logits[row])
    masks = [shaper.allowed(logits.shape[1]) for shaper in shapers]
    if any(mask is not None for mask in masks):
        everything = np.full(-(-logits.shape[1] // 8), 0xFF, np.uint8)
        bits = np.stack([everything if mask is None else mask for mask in masks])
        kernels.mask_logits(logits, uploaded(torch.from_numpy(bits), logits.device))
