"""N-gram speculative decoding (prompt lookup): drafts what last followed the newest tokens."""

import numpy as np

_MATCH = 3
_FIRST_LENGTH = 2


class NgramDrafter:
    """Drafts grow while they are accepted, so that copying is fast and free text costs little."""

    def __init__(self, max_tokens: int, tokens: list[int], first: int) -> None:
        """Tokens before `first` are placeholders, and are not searched."""
        self._max_tokens = max_tokens
        self._length = _FIRST_LENGTH
        self._first = first
        # A character for each token: a search of it is quick, and needs no index to be built.
        self._text = _as_text(tokens[first:])
        self._drafted = range(0)  # the positions of the last draft

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        if self._drafted:
            accepted = len(tokens) - 1 - self._drafted.start
            self._length = max(
                _FIRST_LENGTH, 2 * accepted if accepted >= len(self._drafted) else accepted
            )
        self._text += _as_text(tokens[self._first + len(self._text) :])

        found = self._text.rfind(self._text[-_MATCH:], 0, -1)
        start = len(tokens) if found < 0 else self._first + found + _MATCH
        draft = tokens[start : start + min(limit, self._length, self._max_tokens)]
        self._drafted = range(len(tokens), len(tokens) + len(draft))
        return draft


def _as_text(tokens: list[int]) -> str:
    """Ids are moved past the surrogates. Tokens that share a character only cause bad drafts."""
    codes = np.array(tokens, "<u4") % 0x100000 + 0xE000
    return str(codes.tobytes(), "utf-32-le")
