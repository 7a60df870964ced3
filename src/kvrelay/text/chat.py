"""A conversation, as chat templates take it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrelay.errors import InvalidRequest

# "developer" is OpenAI's newer name for "system", which is the one that templates know.
_TEMPLATE_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        role = _TEMPLATE_ROLES.get(self.role)
        if role is None:
            raise InvalidRequest(
                f"Each role in messages must be one of {', '.join(_TEMPLATE_ROLES)}.", "messages"
            )
        turn = {"role": role, "content": self.content}
        if self.name:
            turn["name"] = self.name
        return turn


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
