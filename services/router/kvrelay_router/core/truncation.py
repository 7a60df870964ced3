"""vLLM's `truncate_prompt_tokens` and `truncation_side`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kvrelay_router.core.field_checks import invalid

ALL_THAT_FIT = -1
Side = Literal["left", "right"]


@dataclass(frozen=True, slots=True)
class Truncation:
    tokens: int  # how many to keep, or `ALL_THAT_FIT`
    side: Side = "left"  # the end that is cut

    def __post_init__(self) -> None:
        if self.tokens < 1 and self.tokens != ALL_THAT_FIT:
            raise invalid("truncate_prompt_tokens", "must be at least 1, or -1 for all that fit")

    def cut_text(self, text: str, characters: int) -> str:
        return text[-characters:] if self.side == "left" else text[:characters]

    def cut(self, token_ids: Sequence[int], added: tuple[int, int] = (0, 0)) -> Sequence[int]:
        """`added` counts the tokens that the tokenizer put before a text and after it. They stay,
        if there is room for them."""
        excess = len(token_ids) - self.tokens
        if excess <= 0:
            return token_ids
        before, after = added if sum(added) <= self.tokens else (0, 0)
        start = before if self.side == "left" else self.tokens - after
        return [*token_ids[:start], *token_ids[start + excess :]]
