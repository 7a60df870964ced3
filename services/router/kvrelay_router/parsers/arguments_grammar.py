"""Holds a call's arguments to the tool's schema, in the syntax of the model's format."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from kvrelay.errors import InvalidRequest
from kvrelay_router.core.chat import Tool
from kvrelay_router.core.constraints import map_schemas, without_unknown_format
from kvrelay_router.parsers.formats import LiteralArguments, TaggedArguments
from kvrelay_router.parsers.lark import ANY_TEXT, Lark, escaped, quoted
from kvrelay_router.parsers.schema import Schema, branches, properties_of, required_of

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
# Look-around, back-references and word boundaries, which llguidance's regexes lack.
_UNSUPPORTED_REGEX = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
# These constrain strings or objects, and only llguidance's JSON can enforce them, if anything can.
_JSON_ONLY_KEYWORDS = frozenset(
    [
        *("allOf", "anyOf", "oneOf", "$ref", "not", "if", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependencies", "dependentRequired"),
        *("dependentSchemas", "unevaluatedProperties"),
    ]
)
_PYTHON_CONSTANTS = {"boolean": '("True" | "False")', "null": '"None"'}


class ArgumentsGrammar:
    def __init__(self, lark: Lark, tool: Tool, is_enforced: bool) -> None:
        self._lark = lark
        self._tool = tool
        schema = (tool.parameters or _NO_ARGUMENTS) if is_enforced else {}
        self._root: Schema = map_schemas(schema, self._enforceable)

    def build(self, syntax: TaggedArguments | LiteralArguments | None) -> str:
        if syntax is None:
            # llguidance refuses a constraint beside a recursive `$ref`.
            kind = {} if "$ref" in self._root else {"type": "object"}
            return self._lark.json({**kind, **self._root}, lenient=not self._tool.strict)
        options = branches(self._root, self._root)
        if isinstance(syntax, TaggedArguments):
            return _any_of([self._tagged_pairs(syntax, each) for each in options])
        return _any_of([self._literal_pairs(syntax, each) for each in options])

    def _enforceable(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Without what even llguidance's lenient mode refuses."""
        schema = without_unknown_format(schema)
        for note in ("title", "description", "default", "examples"):
            schema.pop(note, None)
        if _UNSUPPORTED_REGEX.search(str(schema.get("pattern", "")).replace("\\\\", "")):
            self._give_up("pattern")
            del schema["pattern"]
        if not self._tool.strict:
            if not str(schema.get("$ref", "#")).startswith("#") and "$id" not in schema:
                del schema["$ref"]
            patterns = schema.get("patternProperties")
            if isinstance(patterns, dict) and any(map(_UNSUPPORTED_REGEX.search, patterns)):
                del schema["patternProperties"]
                schema.pop("additionalProperties", None)
        return schema

    def _give_up(self, keyword: str) -> None:
        if self._tool.strict:
            raise InvalidRequest(
                f"In tools, {self._tool.name} is strict, and its {keyword} cannot be enforced: "
                "remove that keyword, or set strict to false.",
                "tools",
            )

    def _check_keywords(self, schema: Schema) -> None:
        if keywords := _JSON_ONLY_KEYWORDS.intersection(schema):
            self._give_up(min(keywords))

    def _pairs(self, schema: Schema, pair: Callable[[str, Any], str], separator: str) -> str:
        """The declared keys in their order, or any keys if there are none."""
        self._check_keywords(schema)
        lark, others = self._lark, schema.get("additionalProperties", True)
        required = dict.fromkeys(required_of(schema), others)
        declared = {**properties_of(schema)}
        declared |= {key: value for key, value in required.items() if key not in declared}
        if "properties" not in schema and not declared and others is not False:
            one = lark.rule("pair", pair(_ANY_KEY, others))
            return f"({one} ({separator} {one})*)?"
        # What may follow from each key on: if it would be the first, and if not.
        first = later = '""'
        for key, value in reversed(declared.items()):
            if value is False:
                continue
            one = lark.rule("pair", pair(quoted(key), value))
            is_optional = key not in required
            first = lark.rule("first", f"{one} {later}" + (f" | {first}" if is_optional else ""))
            later = lark.rule("later", f"({separator} {one}){'?' if is_optional else ''} {later}")
        return first

    def _tagged_pairs(self, tags: TaggedArguments, schema: Schema) -> str:
        lark = self._lark

        def pair(key: str, value: Any) -> str:
            strings, others = self._strings_and_others(value)
            closer = lark.literal(tags.json_key_closer or tags.key_closer)
            options = [
                f"{lark.literal(tags.key_closer)} {self._bare_string(each, tags.value_closer)}"
                for each in strings
            ]
            options += [
                f"{closer} {self._json(each)} {lark.literal(tags.value_closer)}" for each in others
            ]
            opener, spacing = lark.literal(tags.key_opener), lark.literal(tags.spacing)
            return f"{opener} {key} {_any_of(options)} {spacing}"

        return self._pairs(schema, pair, "")

    def _strings_and_others(self, schema: Any) -> tuple[list[Schema], list[Any]]:
        options = branches(schema, self._root)
        strings = [each for each in options if each.get("type") == "string" or not each]
        if not strings:
            return [], [schema]
        return strings, [each for each in options if each.get("type") != "string"]

    def _literal_pairs(self, syntax: LiteralArguments, schema: Schema) -> str:
        def pair(key: str, value: Any) -> str:
            return f"{key} {quoted(syntax.assignment)} {self._literal(syntax, value)}"

        return self._pairs(schema, pair, self._lark.literal(syntax.separator))

    def _literal(self, syntax: LiteralArguments, schema: Any) -> str:
        """In the model's own spelling where that is simple. The parser also reads JSON."""
        options = branches(schema, self._root)
        # Following a `$ref` into a container might never end.
        is_inline = '"$ref"' not in json.dumps(schema)
        spelled = [self._spelled(syntax, each, is_inline) for each in options]
        if not any(spelled):
            return self._json(schema)
        return _any_of(
            [own or self._json(each) for own, each in zip(spelled, options, strict=True)]
        )

    def _spelled(self, syntax: LiteralArguments, schema: Schema, is_inline: bool) -> str | None:
        lark, kind, keywords = self._lark, str(schema.get("type")), set(schema) - {"type"}
        if not syntax.quote:
            return None if keywords else _PYTHON_CONSTANTS.get(kind)
        if kind == "string" or not schema:
            text = f"{lark.literal(syntax.quote)} {self._bare_string(schema, syntax.quote)}"
            return text if schema else _any_of([text, self._json(schema)])
        if is_inline and kind == "array" and keywords == {"items"}:
            item = lark.rule("item", self._literal(syntax, schema["items"]))
            return f'"[" ({item} ({lark.literal(syntax.separator)} {item})*)? "]"'
        is_plain = keywords <= {"properties", "required", "additionalProperties"}
        if is_inline and kind == "object" and is_plain:
            return f'"{{" {self._literal_pairs(syntax, schema)} "}}"'
        return None

    def _bare_string(self, schema: Schema, closer: str) -> str:
        self._check_keywords(schema)
        terminals = []
        if isinstance(values := schema.get("enum"), list):
            choices = "|".join(escaped(each) for each in values if isinstance(each, str))
            terminals.append(f"/({choices})/")
        if isinstance(pattern := schema.get("pattern"), str):
            terminals.append(f"/{regex_to_lark(_as_full_match(pattern), 'dw')}/")
        low, high = schema.get("minLength"), schema.get("maxLength")
        if type(low) is int or type(high) is int:
            bounds = f"{low if type(low) is int else 0},{high if type(high) is int else ''}"
            terminals.append(f"/(?s:.{{{bounds}}})/")
        return self._lark.terminal_through(" & ".join(terminals) or f"/{ANY_TEXT}/", closer)

    def _json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if '"$ref"' in json.dumps(schema):  # it needs the root that it was written under
            text = json.dumps({**schema, "$defs": {"root": self._root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._lark.json(schema, lenient=not self._tool.strict)


def _any_of(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def _as_full_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    inner = pattern.removeprefix("^")
    has_end = inner.endswith("$") and not inner.endswith("\\$")
    inner = (inner[:-1] if has_end else inner).replace("$|^", "|")
    return f"{'' if pattern.startswith('^') else ANY_TEXT}({inner}){'' if has_end else ANY_TEXT}"
