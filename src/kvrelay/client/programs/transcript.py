"""What a program has said and been told so far."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvrelay.client.options import Messages, Options
from kvrelay.errors import InvalidRequest

_MIXED = "A program is either plain text or turns: put all of its text inside roles, or none."


class Turn(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Transcript:
    """Never changed in place, so branches can share one and a failed step leaves no trace."""

    plain_text: str = ""
    turns: tuple[Turn, ...] = ()
    in_turn: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    meta_info: Mapping[str, dict[str, Any]] = field(default_factory=dict)

    def with_text(self, text: str) -> "Transcript":
        if self.in_turn:
            *earlier, (role, content) = self.turns
            return dataclasses.replace(self, turns=(*earlier, Turn(role, content + text)))
        if self.turns:
            raise InvalidRequest(_MIXED)
        return dataclasses.replace(self, plain_text=self.plain_text + text)

    def with_turn_begun(self, role: str) -> "Transcript":
        if self.in_turn:
            raise InvalidRequest(f"Roles do not nest: {role} is inside {self.turns[-1].role}.")
        if self.plain_text:
            raise InvalidRequest(_MIXED)
        return dataclasses.replace(self, turns=(*self.turns, Turn(role, "")), in_turn=True)

    def with_turn_ended(self) -> "Transcript":
        return dataclasses.replace(self, in_turn=False)

    def with_variable(self, name: str, value: Any) -> "Transcript":
        return dataclasses.replace(self, variables={**self.variables, name: value})

    def with_answer(self, name: str | None, text: str, meta_info: dict[str, Any]) -> "Transcript":
        longer = self.with_text(text)
        if name is None:
            return longer
        named = longer.with_variable(name, text)
        return dataclasses.replace(named, meta_info={**self.meta_info, name: meta_info})

    def messages(self) -> list[dict[str, str]]:
        return [turn._asdict() for turn in self.turns]

    def prompt(self) -> tuple[str | Messages, Options]:
        """What to send so that the model carries on from here."""
        if not self.turns:
            return self.plain_text, {}
        if not self.in_turn or self.turns[-1].role != "assistant":
            raise InvalidRequest("In a program with roles, gen and select go inside assistant.")
        # Reasoning stays in the text, or the next request would continue without it.
        if self.turns[-1].content:
            return self.messages(), {"separate_reasoning": False, "continue_final_message": True}
        return self.messages()[:-1], {"separate_reasoning": False}
