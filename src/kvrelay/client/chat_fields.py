"""Converts OpenAI's messages and tools to the fields of a protobuf `Chat`.

Keys that are not known here are passed on, for protobuf to refuse by name.
"""

import json
from collections.abc import Mapping
from typing import Any

from kvrelay.client.media import media_fields

# OpenAI's clients add these to a reply, which callers send back as they got it.
_ADDED_TO_CALLS = ("index", "parsed_arguments")


def json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def message_fields(message: Mapping[str, Any]) -> dict[str, Any]:
    fields = _without_nones(message)
    fields.pop("parsed", None)
    if fields.get("annotations") == []:
        del fields["annotations"]
    if isinstance(parts := fields.get("content"), list):
        fields |= _content_fields(parts)
    fields["tool_calls"] = [_call_fields(call) for call in fields.get("tool_calls", ())]
    return fields


def tool_fields(tool: Mapping[str, Any]) -> dict[str, Any]:
    return _function_fields(tool, "parameters")


def tool_choice_fields(choice: str | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(choice, str):
        return _flattened(choice)
    if choice not in ("auto", "none", "required"):
        raise ValueError('give "auto", "none", "required" or {"function": {"name": ...}}')
    return {"mode": f"MODE_{choice.upper()}"}


def _call_fields(call: Mapping[str, Any]) -> dict[str, Any]:
    fields = _function_fields(call, "arguments")
    return {key: value for key, value in fields.items() if key not in _ADDED_TO_CALLS}


def _function_fields(entry: Mapping[str, Any], json_key: str) -> dict[str, Any]:
    fields = _flattened(entry)
    if json_key in fields:
        fields[f"{json_key}_json"] = json_text(fields.pop(json_key))
    return fields


def _flattened(entry: Mapping[str, Any]) -> dict[str, Any]:
    """{"type": "function", "function": {"name": "f"}} becomes {"name": "f"}."""
    fields = _without_nones(entry)
    if fields.pop("type", "function") != "function":
        raise ValueError('the only type of tool is "function"')
    function = _without_nones(fields.pop("function", {}))
    return fields | function


def _content_fields(parts: list[Mapping[str, Any]]) -> dict[str, Any]:
    content, media = "", []
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)}:
                content += text
            case {"type": "image_url" | "video_url" | "image" | "video" as name} if name in part:
                item = media_fields(name.removesuffix("_url"), part[name])
                media.append(item | {"text_offset": len(content)})
            case _:
                raise ValueError(
                    'each part of a content must be as {"type": "text", "text": ...} is, with '
                    "text, image_url or video_url"
                )
    return {"content": content, "media": media}


def _without_nones(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in dict(entry).items() if value is not None}
