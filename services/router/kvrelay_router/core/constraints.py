"""Bounds the grammars and processor parameters that a request hands to the workers."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from kvrelay.core.sampling_params import Grammar, ProcessorCall
from kvrelay_router.core.field_checks import check_size, invalid

MAX_GRAMMAR_CHARACTERS = 256 * 2**10
MAX_EBNF_CHARACTERS = 32 * 2**10  # llguidance converts it in Python, in quadratic time
MAX_CHOICES = 10_000
MAX_NESTING = 100
MAX_PROCESSOR_NAME_CHARACTERS = 256
MAX_PARAMETER_CHARACTERS = 64 * 2**10

# Closing marks are optional, so that an unclosed string or class is scanned only once.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_CHARACTER_CLASS = r"\[(?:[^]\\]|\\.)*+]?"
# Each matches everything but the brackets that nest.
_FLAT_JSON = re.compile(rf'{_STRING}|[^][{{}}"]+', re.DOTALL)
_FLAT_REGEX = re.compile(rf"\\.?|{_CHARACTER_CLASS}|[^()[\\]+", re.DOTALL)
_FLAT_EBNF = re.compile(rf'{_STRING}|{_CHARACTER_CLASS}|#[^\n]*|[^()["#]+', re.DOTALL)
_DEPTH_CHANGE = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
# `re.escape` also escapes white space, which Rust's syntax does not always allow.
_REGEX_ESCAPES = {ord(character): f"\\{character}" for character in r"\.+*?()|[]{}^$#&-~"}

# The string formats that llguidance enforces. To JSON Schema, any other is only a note.
_KNOWN_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# Keywords that hold a schema or a list of them, and those that hold schemas by name.
_SUBSCHEMAS = frozenset(
    [
        *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
        *("propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    ]
)
_NAMED_SUBSCHEMAS = frozenset(["properties", "patternProperties", "$defs", "definitions"])

JsonObject = str | Mapping[str, Any]  # as text, or parsed
FormatKind = Literal["text", "json_object", "json_schema"]


class Constraint(NamedTuple):
    field: str  # to blame if a worker cannot compile the grammar
    grammar: Grammar


def schema_constraint(field: str, schema: JsonObject) -> Constraint:
    text = _json_object_text(field, schema, MAX_GRAMMAR_CHARACTERS)
    if '"format"' in text:
        known = map_schemas(json.loads(text), without_unknown_format)
        text = json.dumps(known, ensure_ascii=False)
    return Constraint(field, Grammar("json_schema", text))


def format_constraints(field: str, kind: FormatKind, schema: JsonObject | None) -> list[Constraint]:
    """Of OpenAI's `response_format` or `text.format`: one, or none for plain text."""
    if (kind == "json_schema") != (schema is not None):
        raise invalid(field, 'must hold a schema exactly when its type is "json_schema"')
    if kind == "text":
        return []
    return [schema_constraint(field, {"type": "object"} if schema is None else schema)]


def map_schemas(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy, with `change` applied to the schema and to each one in it."""
    if isinstance(schema, list):
        return [map_schemas(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SUBSCHEMAS:
            copy[keyword] = map_schemas(value, change)
        elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: map_schemas(each, change) for name, each in value.items()}
    return change(copy)


def without_unknown_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in schema.items() if key != "format" or each in _KNOWN_FORMATS}


def regex_constraint(field: str, pattern: str) -> Constraint:
    _check_source(field, pattern, MAX_GRAMMAR_CHARACTERS, _FLAT_REGEX)
    return Constraint(field, Grammar("regex", pattern))


def ebnf_constraint(field: str, rules: str) -> Constraint:
    _check_source(field, rules, MAX_EBNF_CHARACTERS, _FLAT_EBNF)
    return Constraint(field, Grammar("ebnf", rules))


def choices_constraint(field: str, choices: Sequence[str]) -> Constraint:
    if not choices:
        raise invalid(field, "must not be empty")
    check_size(field, choices, MAX_CHOICES, "strings")
    check_size(field, "".join(choices), MAX_GRAMMAR_CHARACTERS, "characters")
    pattern = "|".join(choice.translate(_REGEX_ESCAPES) for choice in choices)
    return Constraint(field, Grammar("regex", f"({pattern})"))


def only_constraint(constraints: Sequence[Constraint]) -> Constraint | None:
    if len(constraints) > 1:
        raise invalid(constraints[1].field, f"cannot be combined with {constraints[0].field}")
    return constraints[0] if constraints else None


def processor_call(
    name_field: str, name: str | None, parameters_field: str, parameters: JsonObject | None
) -> ProcessorCall | None:
    if not name:
        if parameters:
            raise invalid(parameters_field, f"needs {name_field}")
        return None
    if len(name) > MAX_PROCESSOR_NAME_CHARACTERS:  # SGLang's clients send pickled code here
        raise invalid(
            name_field,
            f"must be a name of at most {MAX_PROCESSOR_NAME_CHARACTERS} characters, registered "
            "with --logit-processor. Code from a request is never run",
        )
    text = _json_object_text(parameters_field, parameters or {}, MAX_PARAMETER_CHARACTERS)
    return ProcessorCall(name, text)


def parsed_json_object(field: str, text: str, max_characters: int) -> dict[str, Any]:
    _check_source(field, text, max_characters, _FLAT_JSON)
    try:
        parsed = json.loads(text, parse_constant=_refuse_constant)
    except ValueError as error:
        raise invalid(field, f"is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise invalid(field, "must be a JSON object")
    return parsed


def _json_object_text(field: str, value: JsonObject, max_characters: int) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    parsed_json_object(field, text, max_characters)
    return text


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a finite number")


def _check_source(field: str, text: str, max_characters: int, flat: re.Pattern[str]) -> None:
    check_size(field, text, max_characters, "characters")
    depth = max(accumulate(map(_DEPTH_CHANGE.__getitem__, flat.sub("", text))), default=0)
    if depth > MAX_NESTING:
        raise invalid(field, f"may nest at most {MAX_NESTING} levels deep, not {depth}")
