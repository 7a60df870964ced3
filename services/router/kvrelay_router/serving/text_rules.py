"""Tokenizes a call's `bad_words` and compiles its `stop_regex`, off the event loop."""

from collections.abc import Sequence
from functools import partial

from kvrelay_router.core.field_checks import invalid
from kvrelay_router.core.request import InferenceRequest
from kvrelay_router.runtime.offload import LANE_SECONDS, offload
from kvrelay_router.runtime.request_memory import hold
from kvrelay_router.serving.served_model import ServedModel
from kvrelay_router.serving.stop_pacer import StopPacer
from kvrelay_router.tokenizer.stop_regex import StopPatterns
from kvrelay_router.tokenizer.tokenizer import Tokenizer

MAX_BAD_WORD_TOKENS = 4096

_SECONDS_PER_WORD, _SECONDS_PER_CHARACTER = 1e-4, 2e-6
_BYTES_PER_WORD, _BYTES_PER_TOKEN = 64, 8

TokenizedWords = tuple[tuple[int, ...], ...]


class TextRules:
    """For the requests of one call. What its prompts share is prepared once."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._words: dict[tuple[str, ...], TokenizedWords] = {(): ()}
        self._pacers: dict[tuple[str, ...], StopPacer | None] = {(): None}

    async def bad_words(self, request: InferenceRequest) -> TokenizedWords:
        words = tuple(request.bad_words)
        if words not in self._words:
            tokenize = partial(_tokenized, self._model.tokenizer_for("bad_words"), words)
            seconds = sum(_SECONDS_PER_WORD + len(word) * _SECONDS_PER_CHARACTER for word in words)
            self._words[words] = tokenized = await offload(tokenize, seconds)
            hold(sum(_BYTES_PER_WORD + len(word) * _BYTES_PER_TOKEN for word in tokenized))
        return self._words[words]

    async def stop_pacer(self, request: InferenceRequest) -> StopPacer | None:
        texts = tuple(request.stop_regex)
        if texts not in self._pacers:
            # A short pattern may have long repeats.
            patterns = await offload(partial(StopPatterns, texts), LANE_SECONDS[0])
            hold(patterns.held_bytes)
            self._pacers[texts] = StopPacer(patterns, self._model.vocabulary)
        return self._pacers[texts]


def _tokenized(tokenizer: Tokenizer, words: Sequence[str]) -> TokenizedWords:
    """Each word as it starts a text, and as it follows a space."""
    spellings: set[tuple[int, ...]] = set()
    tokens = 0
    for word in words:
        for text in (word.lstrip(), f" {word.lstrip()}"):
            ids = tuple(tokenizer.encode(text, add_special_tokens=False))
            if not ids:
                raise invalid("bad_words", f"holds {word!r}, which has no tokens")
            tokens += 0 if ids in spellings else len(ids)
            spellings.add(ids)
        if tokens > MAX_BAD_WORD_TOKENS:
            raise invalid(
                "bad_words",
                f"may hold at most {MAX_BAD_WORD_TOKENS} tokens, counting each word with and "
                "without a space before it",
            )
    return tuple(sorted(spellings))
