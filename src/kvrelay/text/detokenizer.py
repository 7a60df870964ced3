"""Turns an answer's tokens into text as they arrive, in constant time for each."""

from codecs import utf_8_decode
from collections.abc import Collection, Sequence

from kvrelay.text.vocabulary import Vocabulary

# A character has at most four bytes, so an unfinished one began within the last three tokens.
_TOKENS_IN_UNFINISHED_CHARACTER = 3


class Detokenizer:
    """A character comes out with the token that completes it, and an unfinished one never does.

    Special tokens give no text unless kept. Bytes that can be part of no character become U+FFFD.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        *,
        keep_special_tokens: bool = False,
        spaces_between_special_tokens: bool = False,
        marker_ids: Collection[int] = (),
    ) -> None:
        """`marker_ids` are for a parser, and count as ordinary text."""
        self._marker_ids = marker_ids
        self._keep_special_tokens = keep_special_tokens
        self._between_special_tokens = b" " if spaces_between_special_tokens else b""
        self._follows_special_token = False
        self._vocabulary = vocabulary
        ending = b"".join(map(vocabulary.bytes_of, prompt[-_TOKENS_IN_UNFINISHED_CHARACTER:]))
        self._unfinished = ending[utf_8_decode(ending, "replace")[1] :]
        self._at_start = True

    def add(self, token_id: int) -> str:
        is_special = token_id in self._vocabulary.special_ids and token_id not in self._marker_ids
        if is_special and not self._keep_special_tokens:
            return ""
        spelling = self._vocabulary.bytes_of(token_id)
        if is_special and self._follows_special_token:
            spelling = self._between_special_tokens + spelling
        self._follows_special_token = is_special
        if self._at_start and spelling:
            self._at_start = False
            if not _continues_character(spelling[0]):
                # What the prompt left unfinished is no fault of the answer.
                self._unfinished = b""
        spelling = self._unfinished + spelling
        text, used = utf_8_decode(spelling, "replace")
        self._unfinished = spelling[used:]
        return text


def _continues_character(byte: int) -> bool:
    return byte & 0b1100_0000 == 0b1000_0000
