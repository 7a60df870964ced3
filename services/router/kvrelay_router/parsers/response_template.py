"""A checkpoint's `response_template`: how transformers cuts its replies into regions."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kvrelay_router.parsers.arguments import typed_json
from kvrelay_router.parsers.reasoning_parser import NO_REASONING, Reasoning, ReasoningFormat
from kvrelay_router.parsers.schema import Schema, argument_types

CALLS_FIELD = "tool_calls"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Added to what a region of calls captures, so that one which holds no call can be given back.
_OPENER, _BODY, _CLOSER = "_opener", "_body", "_closer"
_TYPED_CONTENT = ("json", "python-call-list")


class ResponseTemplate:
    """transformers finds the regions. Calls are read apart, since an error would end its stream."""

    def __init__(self, spec: Any, special_tokens: Iterable[str]) -> None:
        """Raises what transformers does for a template that it cannot read."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        fields = load_response_template(spec).fields
        self._calls: Any = fields.get(CALLS_FIELD)
        self.has_calls = bool(self._calls and self._calls.open_re)
        thought = next((fields[name] for name in REASONING_FIELDS if name in fields), None)
        self.has_reasoning = thought is not None
        self.reasoning = _between_literals(thought) if thought else NO_REASONING

        regions = {name: _region(field) for name, field in fields.items()}
        if self.has_calls:
            regions[CALLS_FIELD] = _capturing_region(self._calls)
        if "content" not in fields and all(field.open_re for field in fields.values()):
            regions["content"] = {}
        self._regions = load_response_template({**spec, "defaults": {}, "fields": regions})
        longest_first = sorted(filter(None, special_tokens), key=len, reverse=True)
        self.special_tokens = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def parser_after(self, prompt_end: str) -> Any:
        """transformers' `ResponseParser`. The prompt may have opened a region."""
        from transformers.utils.chat_parsing.response_parser import ResponseParser

        # Without its anchor, transformers would take a user's words for the reply's start.
        has_anchor = self._regions.start_anchor_re.search(prompt_end)
        return ResponseParser(self._regions, prompt_end if has_anchor else "")

    def is_closed(self, reply_end: str) -> bool:
        """Whether a region of calls that lasts to the end of the reply is whole."""
        closer = self._calls.close_re
        return not closer or any(
            each.end() == len(reply_end) for each in closer.finditer(reply_end)
        )

    def text_of(self, region: Mapping[str, str]) -> str:
        return region[_OPENER] + region[_BODY] + region[_CLOSER]

    def calls_in(
        self, region: Mapping[str, str], schemas: Mapping[str, Schema]
    ) -> list[tuple[str, str]]:
        """Names and JSON arguments. Empty unless each is a call to a tool in `schemas`."""
        from transformers.utils.chat_parsing.content_parsers import process_field

        try:
            value = process_field(region[_BODY], self._calls, dict(region))
            calls = value if isinstance(value, list) else [value]
            functions = [call.get("function", call) for call in calls]
            return [(f["name"], self._arguments(f, schemas[f["name"]])) for f in functions]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []

    def _arguments(self, function: Mapping[str, Any], schema: Schema) -> str:
        arguments = function.get("arguments", function.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        is_typed = self._calls.content in _TYPED_CONTENT
        is_typed |= "value_parser_by" in self._calls.content_args
        for key, value in arguments.items():
            types = argument_types(schema, key) if isinstance(value, str) else frozenset()
            if types and not (is_typed and "string" in types):
                arguments[key] = json.loads(typed_json(value, types))
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        written.encode()  # an escape can spell a lone surrogate, which no reply could carry
        return written


def _between_literals(field: Any) -> Reasoning:
    """The reasoning parser can also hold a grammar back until the reasoning ends."""
    tags = [tag.strip() for tag in (*(field.open_literals or ()), *(field.close_literals or ()))]
    is_pair = field.open_literals and field.close_literals and len(tags) == 2 and all(tags)
    return Reasoning(ReasoningFormat(*tags)) if is_pair else NO_REASONING


def _region(field: Any) -> dict[str, Any]:
    """Only its delimiters, so that nothing in it can fail to parse."""
    region: dict[str, Any] = {"transform": "{content}"}
    for side in ("open", "close"):
        if literals := getattr(field, f"{side}_literals"):
            region[side] = literals
        elif pattern := getattr(field, f"{side}_re"):
            region[f"{side}_pattern"] = pattern.pattern
    return region


def _capturing_region(field: Any) -> dict[str, Any]:
    names = [*field.open_re.groupindex, *(field.close_re.groupindex if field.close_re else ())]
    defaults = "".join(f"(?P<{name}>)" for name in (*names, _CLOSER))  # a later capture wins
    captures = {name: f"{{{name}}}" for name in (*names, _OPENER, _CLOSER)}
    region = {
        "open_pattern": f"{defaults}(?P<{_OPENER}>{field.open_re.pattern})",
        "content_args": {"strip": False},
        "transform": {**captures, _BODY: "{content}"},
    }
    if field.close_re:
        region["close_pattern"] = f"(?P<{_CLOSER}>{field.close_re.pattern})"
    return region
