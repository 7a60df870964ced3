"""A prompt as text, with the place of each of its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.text.detokenizer import Detokenizer
from kvrelay.text.vocabulary import Vocabulary


class Echo(NamedTuple):
    text: str
    text_offsets: list[int]


def echo_of_tokens(detokenizer: Detokenizer, token_ids: Sequence[int]) -> Echo:
    pieces, offsets, characters = [], [], 0
    for token_id in token_ids:
        offsets.append(characters)
        pieces.append(detokenizer.add(token_id))
        characters += len(pieces[-1])
    return Echo("".join(pieces), offsets)


def echo_of_text(vocabulary: Vocabulary, token_ids: Sequence[int], text: str) -> Echo:
    """The caller's own text, which lacks what the tokenizer added: a BOS, or a leading space."""
    detokenizer = Detokenizer(vocabulary, (), keep_special_tokens=True)
    offsets, characters = [], 0
    for token_id in token_ids:
        offsets.append(characters)
        piece = detokenizer.add(token_id)
        if not text.startswith(piece, characters):
            piece = "" if token_id in vocabulary.special_ids else piece.removeprefix(" ")
        characters = min(characters + len(piece), len(text))
    return Echo(text, offsets)
