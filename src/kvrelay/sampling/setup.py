"""Turns a request's parameters into the helpers that its sequence carries."""

import asyncio
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kvrelay.errors import InvalidRequest
from kvrelay.sampling.draws import Drafter
from kvrelay.sampling.ngram import NgramDrafter
from kvrelay.sampling.params import SamplingParams
from kvrelay.sampling.processors import load_processors
from kvrelay.sampling.shaping import Shaper, needs_shaping
from kvrelay.settings import EngineSettings

if TYPE_CHECKING:
    from kvrelay.sampling.grammars import GrammarCompiler


class SamplingSetup:
    def __init__(
        self,
        settings: EngineSettings,
        vocab_size: int,
        tokenizer_folder: Callable[[], Path],
        hidden_size: int = 1,
    ) -> None:
        self.speculates = settings.speculative_algorithm is not None
        self._settings = settings
        self._vocab_size = vocab_size
        self._hidden_size = hidden_size
        self._tokenizer_folder = tokenizer_folder
        self._processors = load_processors(settings.logit_processor or ())

    async def helpers(
        self,
        params: SamplingParams,
        tokens: list[int],
        prompt_length: int,
        input_embeds: bytes = b"",
        lead: int = 0,
    ) -> tuple[Shaper | None, Drafter | None]:
        placeholders = lead + len(input_embeds) // (4 * self._hidden_size)
        if not needs_shaping(params):
            most = self._settings.speculative_num_draft_tokens
            return None, NgramDrafter(most, placeholders) if self.speculates else None
        processor = self._processors.get(params.processor.name) if params.processor else None
        if params.processor and not processor:
            known = ", ".join(sorted(self._processors)) or "none"
            raise InvalidRequest(
                f"There is no logit processor {params.processor.name!r:.100}: "
                f"--logit-processor has registered {known}.",
                "custom_logit_processor",
            )
        grammar = None
        if params.grammar:
            grammar = await self._grammars.start(params.grammar, params.stop_token_ids)
        sizes = placeholders, lead, self._vocab_size
        make = functools.partial(Shaper, params, tokens, prompt_length, grammar, processor, *sizes)
        # One that has moved here first replays its whole output.
        shaper = await asyncio.to_thread(make) if len(tokens) > prompt_length else make()
        # A wrong guess would have to be taken out of the shaper again, so only sure ones are made.
        return shaper, shaper if grammar and not self._settings.disable_jump_forward else None

    @functools.cached_property
    def _grammars(self) -> "GrammarCompiler":
        from kvrelay.sampling.grammars import GrammarCompiler  # the engine runs without llguidance

        return GrammarCompiler(self._tokenizer_folder, self._vocab_size)
