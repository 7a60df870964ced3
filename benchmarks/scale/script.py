"""What the stand-in says, so that a client can check every stream against it."""

import itertools
from pathlib import Path

from tokenizers import Tokenizer

_TEXT = (
    " The harbour master kept two ledgers: one for the ships that arrived, and one for the ships"
    ' that said they would. "By 1874," she wrote, "the second was thrice as thick."\n\n'
    "- Nobody in the café asked why.\n"
)


class Script:
    def __init__(self, model: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.ids: list[int] = self._tokenizer.encode(_TEXT, add_special_tokens=False).ids

    def text(self, tokens: int) -> str:
        """Of an answer of that length."""
        ids = list(itertools.islice(itertools.cycle(self.ids), tokens))
        return str(self._tokenizer.decode(ids))
