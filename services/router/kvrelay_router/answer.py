"""Builds an answer's text from the cluster's tokens, and decides where it ends."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.sampling.params import FinishReason, SampledToken
from kvrelay.text.detokenizer import Detokenizer
from kvrelay.text.stops import StopStrings
from kvrelay.text.vocabulary import Vocabulary
from kvrelay_router.cluster import Route, TokenUpdate


class Finish(NamedTuple):
    reason: FinishReason
    matched: str | int | None = None  # the stop string or stop token


class Delta(NamedTuple):
    """What is new in an answer, and its totals so far."""

    text: str
    tokens: list[SampledToken]
    text_offsets: list[int]  # for each token, the characters that came before it in the answer
    finish: Finish | None
    prompt_tokens: int
    completion_tokens: int
    route: Route


class Answer:
    """Goes token by token, so the result does not depend on how tokens were grouped."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], stop: Sequence[str]) -> None:
        self._detokenizer = Detokenizer(vocabulary, prompt)
        self._stops = StopStrings(stop)
        self._prompt_tokens = len(prompt)
        self._completion_tokens = 0
        self._characters = 0

    def extend(self, update: TokenUpdate) -> Delta:
        text = ""
        offsets: list[int] = []
        finish = Finish(update.finish) if update.finish else None
        for count, token in enumerate(update.tokens, 1):
            offsets.append(self._characters)
            if update.finish == "stop" and count == len(update.tokens):
                finish = Finish("stop", token.id)
                break
            piece = self._detokenizer.add(token.id)
            self._characters += len(piece)
            text += self._stops.feed(piece)
            if self._stops.matched is not None:
                finish = Finish("stop", self._stops.matched)
                break
        if finish:
            text += self._stops.release()
        self._completion_tokens += len(offsets)
        return Delta(
            text,
            update.tokens[: len(offsets)],
            offsets,
            finish,
            self._prompt_tokens,
            self._completion_tokens,
            update.route,
        )


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """The same answer as one delta."""
    return deltas[-1]._replace(
        text="".join(delta.text for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        text_offsets=[offset for delta in deltas for offset in delta.text_offsets],
    )
