"""N-gram speculation (prompt lookup): drafts what last followed the newest tokens."""

from itertools import cycle, islice, takewhile

import numpy as np

from kvrelay.kernels.batch import ForwardBatch
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import Step
from kvrelay.speculative.draft_lengths import Acceptance
from kvrelay.speculative.proposer import Proposer
from kvrelay.speculative.verify import LastDraws

_MATCH = 3


class NgramLookup(Acceptance):
    """One sequence's tokens as text, a character for each: a search of that is quick, and needs no
    index to be built."""

    def __init__(self, tokens: list[int], first: int) -> None:
        """Tokens before `first` are placeholders, and are not searched."""
        super().__init__()
        self.in_flight: list[int] = []  # its last draft
        self._tokens = tokens
        self._first = first
        self._text = _as_text(tokens[first:])

    def continuation(self, length: int) -> list[int]:
        """What followed its last tokens the last time that they came, or nothing."""
        tokens = self._tokens
        self._text += _as_text(tokens[self._first + len(self._text) :])
        if (found := self._text.rfind(self._text[-_MATCH:], 0, -1)) < 0:
            return []
        start = self._first + found + _MATCH
        return list(islice(cycle(tokens[start : start + length]), length))


class NgramProposer(Proposer):
    """It searches while the step is planned, since only a match is worth any rows. A step in flight
    is assumed to go on as the match does, so nothing waits for it."""

    def __init__(self, vocab_size: int, config: SchedulerConfig, max_tokens: int) -> None:
        super().__init__(config, max_tokens)
        self._vocab_size = vocab_size

    def begin(self, sequence: Sequence) -> None:
        embedded = len(sequence.input_embeds) // (4 * self._config.hidden_size or 1)
        hidden = sequence.media.cross_prefix if sequence.media else 0
        sequence.proposer_state = NgramLookup(sequence.tokens, hidden + embedded)

    def plan(self, limits: dict[Sequence, int], budget: int, rows: int) -> list[list[int]]:
        drafts = {each: self._match(each)[:limit] for each, limit in limits.items()}
        matched = {each: len(draft) for each, draft in drafts.items() if draft}
        for sequence, length in zip(matched, self._choose(matched, budget, rows), strict=True):
            del drafts[sequence][length:]
            _lookup(sequence).in_flight = drafts[sequence]
        return list(drafts.values())

    def propose(self, step: Step, batch: ForwardBatch, last: LastDraws | None) -> None:
        """Its tokens are already in the step."""

    def _match(self, sequence: Sequence) -> list[int]:
        lookup, unknown = _lookup(sequence), sequence.num_scheduled + 1 - len(sequence.tokens)
        following = lookup.continuation(unknown + self._max_tokens)
        if unknown:
            pairs = zip(lookup.in_flight[: sequence.unverified], following, strict=False)
            wrong = (at for at, (drafted, token) in enumerate(pairs) if drafted != token)
            del following[: 1 + next(wrong, sequence.unverified)]
        # A prompt may hold tokens that the model has no logits for.
        return list(takewhile(self._vocab_size.__gt__, following))


def _lookup(sequence: Sequence) -> NgramLookup:
    assert isinstance(sequence.proposer_state, NgramLookup)
    return sequence.proposer_state


def _as_text(tokens: list[int]) -> str:
    """Ids are moved past the surrogates. Tokens that share a character only cause bad drafts."""
    codes = np.array(tokens, "<u4") % 0x100000 + 0xE000
    return str(codes.tobytes(), "utf-32-le")
