"""Collects the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from kvrelay.core.sampling_params import JSON_SPACING
from kvrelay.errors import InvalidRequest
from kvrelay_router.parsers.formats import ID, MARKER

ANY_TEXT = "(?s:.*)"
MAX_BUILT_CHARACTERS = 2**21

# llguidance's lexer is greedy and never goes back, so "\n" and "\n</a>" must not both be lexemes.
_LEXEME = re.compile(rf"[\s{ID}]|[^\s{ID}]+")


class Lark:
    """Each method returns an expression, and records the rules that it refers to."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` are the markers that are added tokens. Those are matched by id."""
        self._marker_ids = marker_ids
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._characters = 0
        self.subject = ""  # of the rules that follow, for a worker to name if it refuses one

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start.strip()}", *self._lines])

    def rule(self, kind: str, body: str, attributes: str = "") -> str:
        """A `kind` in capitals makes it a terminal."""
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}_{len(self._names)}"
            comment = f" // {self.subject}" if self.subject else ""
            self._lines.append(f"{name}{attributes}: {body}{comment}")
        # With repeats, which `$ref`s can multiply. A caller's own grammar has its own limit.
        self._characters += len(body) if self.subject else 0
        if self._characters > MAX_BUILT_CHARACTERS:
            raise InvalidRequest(
                "The grammar for tools is too large: offer fewer tools, or smaller schemas.",
                "tools",
            )
        return self._names[kind, body]

    def json(self, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
        """A rule of its own keeps each schema the root of its `$ref`s."""
        options = {**JSON_SPACING, "lenient": True} if lenient else JSON_SPACING
        return self.rule("json", "%json " + json.dumps({"x-guidance": options, **schema}))

    def literal(self, text: str) -> str:
        """For a format's own text."""
        parts = []
        for piece in MARKER.split(text):
            if piece in self._marker_ids:
                parts.append(f"<[{self._marker_ids[piece]}]>")
            else:
                lexemes = _LEXEME.findall(piece)
                parts += ["/[A-Za-z0-9]{1,9}/" if each == ID else quoted(each) for each in lexemes]
        return " ".join(parts)

    def is_spelled(self, text: str) -> bool:
        return not any(piece in self._marker_ids for piece in MARKER.split(text))

    def text_through(self, text: str, ending: str) -> str:
        """The regex `text`, up to the first `ending` as the parser sees it: however spelled."""
        if self.is_spelled(ending):
            return self.rule("text", f"/{text}{escaped(ending)}/", "[lazy]")
        return self.terminal_through(f"/{text}/", ending)

    def terminal_through(self, terminal: str, ending: str) -> str:
        """As `text_through`, for a terminal that may not match all that comes before `ending`."""
        pieces = MARKER.split(ending)
        count = next(
            (at for at, each in enumerate(pieces) if each in self._marker_ids), len(pieces)
        )
        spelled, rest = "".join(pieces[:count]), "".join(pieces[count:])
        body = without(terminal, pieces[count] if rest else ending.strip())
        before = self.rule("TEXT", f"({body}) {quoted(spelled)}" if spelled else body)
        return self.rule("through", f"{before} {self.literal(rest)}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def without(terminal: str, literal: str) -> str:
    return f"{terminal} & ~/{ANY_TEXT}{escaped(literal)}{ANY_TEXT}/"


def escaped(literal: str) -> str:
    return regex_to_lark(re.sub(r"[][\\.+*?()|{}^$]", r"\\\g<0>", literal), "")
