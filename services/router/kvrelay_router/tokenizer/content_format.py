"""The content format that a vision model's template takes: a string, or a list of parts."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from kvrelay_router.core.chat import MEDIA_MARKS
from kvrelay_router.core.media import Modality

Turn = dict[str, Any]
_PROBE = "probe-content"
# A short conversation for each role, and which of its turns to try.
_PROBE_ROLES = {
    "user": (["user"], 0),
    "system": (["system", "user"], 0),
    "assistant": (["user", "assistant", "user"], 1),
    "tool": (["user", "assistant", "tool"], 2),
}


class ContentFormat:
    """Found by trying, role by role: many templates show an image only in the user's turns."""

    def __init__(
        self, render: Callable[[list[Turn]], str], placeholders: Mapping[Modality, str]
    ) -> None:
        """`render` gives an empty prompt if the template refuses."""
        self._render = render
        self._placeholders = placeholders
        self._needs_parts: set[str] = set()
        self._shown: set[tuple[str, str]] = set()  # roles and kinds
        text = [_text_part(_PROBE)]
        for role in _PROBE_ROLES:
            if not (as_parts := self._probe(role, text)):
                continue
            if not self._probe(role, _PROBE):
                self._needs_parts.add(role)
            for kind, placeholder in placeholders.items():
                with_item = self._probe(role, [{"type": kind}, *text])
                if with_item.count(placeholder) > as_parts.count(placeholder):
                    self._shown.add((role, kind))

    def convert(self, turn: Turn) -> Turn:
        """Its content is text, with a mark for each image or video."""
        role = turn["role"]
        text, *rest = MEDIA_MARKS.split(turn["content"])
        parts: list[dict[str, str]] = []
        for kind, following in zip(cast(list[Modality], rest[::2]), rest[1::2], strict=True):
            if (role, kind) in self._shown:
                parts += [_text_part(text), {"type": kind}] if text else [{"type": kind}]
                text = following
            else:  # on a line of its own, as LLaVA was trained
                text += self._placeholders[kind] + "\n" + following.removeprefix("\n")
        if not parts and role not in self._needs_parts:
            return {**turn, "content": text}
        return {**turn, "content": [*parts, _text_part(text)] if text or not parts else parts}

    def _probe(self, role: str, content: Any) -> str:
        """Empty unless the text shows, and not as the repr of a list."""
        roles, tried = _PROBE_ROLES[role]
        turns = [self.convert({"role": each, "content": "other"}) for each in roles]
        turns[tried]["content"] = content
        prompt = self._render(turns)
        is_quoted = f"'{_PROBE}'" in prompt or f'"text": "{_PROBE}"' in prompt
        return prompt if _PROBE in prompt and not is_quoted else ""


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
