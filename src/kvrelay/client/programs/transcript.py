"""A program's text, turns, media and variables so far."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvrelay.client.options import Messages, Options, merge_options
from kvrelay.errors import InvalidRequest

_MIXED = "A program is either plain text or turns: put all of its text inside roles, or none."


class Turn(NamedTuple):
    role: str
    content: str


class Attachment(NamedTuple):
    kind: str
    content: str | bytes  # a URL, or the file
    turn: int  # -1 in plain text
    at: int  # in that turn's text


@dataclass(frozen=True)
class Transcript:
    """Never changed in place, so branches can share one and a failed step leaves no trace."""

    plain_text: str = ""
    turns: tuple[Turn, ...] = ()
    in_turn: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    meta_info: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    media: tuple[Attachment, ...] = ()
    num_frames: int | None = None

    def with_text(self, text: str) -> "Transcript":
        if self.in_turn:
            *earlier, (role, content) = self.turns
            return dataclasses.replace(self, turns=(*earlier, Turn(role, content + text)))
        if self.turns:
            raise InvalidRequest(_MIXED)
        return dataclasses.replace(self, plain_text=self.plain_text + text)

    def with_media(
        self, kind: str, content: str | bytes, num_frames: int | None = None
    ) -> "Transcript":
        if self.turns and not self.in_turn:
            raise InvalidRequest(_MIXED)
        text = self.turns[-1].content if self.turns else self.plain_text
        item = Attachment(kind, content, len(self.turns) - 1, len(text))
        if num_frames and self.num_frames not in (None, num_frames):
            raise InvalidRequest("The videos of a program must agree on num_frames.", "num_frames")
        num_frames = num_frames or self.num_frames
        return dataclasses.replace(self, media=(*self.media, item), num_frames=num_frames)

    def with_turn_begun(self, role: str) -> "Transcript":
        if self.in_turn:
            raise InvalidRequest(f"Roles do not nest: {role} is inside {self.turns[-1].role}.")
        if self.plain_text or (self.media and not self.turns):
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

    def messages(self) -> list[dict[str, Any]]:
        return [
            {"role": turn.role, "content": self._content(index)}
            for index, turn in enumerate(self.turns)
        ]

    def media_data(self, *, placed: bool = False) -> Options:
        """If `placed`, the server puts their placeholders in the plain text."""

        def listed(kind: str) -> list[dict[str, Any]] | None:
            items = [item for item in self.media if item.kind == kind]
            return [
                {"url": item.content, "text_offset": item.at if placed else None} for item in items
            ] or None

        return merge_options({"image_data": listed("image"), "video_data": listed("video")})

    def media_options(self, options: Options) -> Mapping[str, Any] | None:
        given = options.get("media_options")
        return {**(given or {}), "num_frames": self.num_frames} if self.num_frames else given

    def prompt(self) -> tuple[str | Messages, Options]:
        """What to send so that the model continues from here."""
        if not self.turns:
            return self.plain_text, self.media_data(placed=True)
        if not self.in_turn or self.turns[-1].role != "assistant":
            raise InvalidRequest("In a program with roles, gen and select go inside assistant.")
        # Reasoning stays in the text, or the next request would continue without it.
        if self.turns[-1].content:
            return self.messages(), {"separate_reasoning": False, "continue_final_message": True}
        return self.messages()[:-1], {"separate_reasoning": False}

    def _content(self, turn: int) -> str | list[dict[str, Any]]:
        text, start = self.turns[turn].content, 0
        parts: list[dict[str, Any]] = []
        for item in self.media:
            if item.turn == turn:
                name = f"{item.kind}_url"
                parts += [{"type": "text", "text": text[start : item.at]}] * (item.at > start)
                parts.append({"type": name, name: {"url": item.content}})
                start = item.at
        return [*parts, {"type": "text", "text": text[start:]}] if parts else text
