"""Builds a sequence's logits processor from its sampling parameters."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from kvrelay.config.settings import EngineSettings
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.errors import InvalidRequest
from kvrelay.sampling.custom_processors import (
    CustomLogitProcessor,
    ProcessorThreads,
    load_processors,
)
from kvrelay.sampling.grammar.compiler import GrammarCompiler
from kvrelay.sampling.grammar.state import GrammarState
from kvrelay.sampling.logits_processor import LogitsProcessor, needs_processing
from kvrelay.sampling.penalties import TokenEdits


class SamplingSetup:
    def __init__(
        self,
        settings: EngineSettings,
        vocab_size: int,
        tokenizer_folder: Callable[[], Path],
        hidden_size: int,
    ) -> None:
        self.speculates = settings.speculative_algorithm is not None
        self.grammars = GrammarCompiler(tokenizer_folder, vocab_size)
        self._settings = settings
        self._vocab_size = vocab_size
        self._hidden_size = hidden_size
        self._processors = load_processors(settings.logit_processor or ())
        self._processor_threads = ProcessorThreads()

    async def check(self, params: SamplingParams) -> None:
        """Refuse an unknown processor, or a grammar that does not compile. That may take long."""
        if params.processor and params.processor.name not in self._processors:
            known = ", ".join(sorted(self._processors)) or "none"
            raise InvalidRequest(
                f"There is no logit processor {params.processor.name!r:.100}: "
                f"--logit-processor has registered {known}.",
                "custom_logit_processor",
            )
        if params.grammar:
            await self.grammars.check(params.grammar)

    def logits_processor(
        self,
        params: SamplingParams,
        tokens: list[int],
        prompt_length: int,
        input_embeds: bytes,
        cross_prefix: int,  # leading tokens that are not the caller's
    ) -> LogitsProcessor | None:
        """For `params` that have passed `check`."""
        placeholders = cross_prefix + len(input_embeds) // (4 * self._hidden_size)
        if not needs_processing(params):
            return None
        edits = grammar = processor = None
        if params.logit_bias or params.has_penalties:
            edits = self._edits(params, tokens[placeholders:prompt_length])
        if params.grammar:
            stops = params.stop_token_ids
            grammar = GrammarState(self.grammars, params.grammar, stops, prompt_length)
        if call := params.processor:
            function, prompt = self._processors[call.name], tokens[cross_prefix:prompt_length]
            processor = CustomLogitProcessor(function, call, prompt, self._processor_threads)
        jumps_forward = not self._settings.disable_jump_forward
        return LogitsProcessor(
            params,
            tokens,
            prompt_length,
            self._vocab_size,
            edits,
            grammar,
            processor,
            jumps_forward,
        )

    def _edits(self, params: SamplingParams, prompt: list[int]) -> TokenEdits:
        repeated = np.array(prompt if params.repetition_penalty != 1 else [], np.int64)
        # A model may read tokens that it has no logits for.
        return TokenEdits(params, repeated[repeated < self._vocab_size])
