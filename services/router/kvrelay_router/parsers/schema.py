"""Reads a tool's JSON schema for the formats that do not write their arguments as JSON."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

# `$ref`s can make a small schema stand for a huge or an endless one, and this runs on the loop.
_MAX_COPIED_ENTRIES = 4096
_MAX_REFERENCES = 128  # followed for one schema, which may refer to itself
_MAX_REFERENCE_CHARACTERS = 512
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type` or none.

    A schema that is too involved to take apart is its own only branch.
    """
    found: list[Schema] = []
    pending = [schema]
    budget, references = _MAX_COPIED_ENTRIES, 0
    while pending:
        current = pending.pop()
        if current is False:
            continue
        current = current if isinstance(current, Mapping) else {}
        keyword, options = _options(current, root)
        if not keyword:
            found.append(current)
            continue
        references += keyword == "$ref"
        rest = {key: value for key, value in current.items() if key != keyword}
        for option in reversed(options):
            budget -= 1 + _entries(rest) + _entries(option)
            if budget < 0 or references > _MAX_REFERENCES:
                return [schema]
            pending.append(_merged(rest, option))
    return found


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def required_of(schema: Schema) -> list[str]:
    required = schema.get("required")
    return [key for key in required if isinstance(key, str)] if isinstance(required, list) else []


def declared_keys(root: Schema) -> set[str]:
    return {key for each in branches(root, root) for key in properties_of(each)}


def argument_types(root: Schema, key: str) -> frozenset[str]:
    """Empty if the schema does not say."""
    declared = (
        properties_of(each).get(key, each.get("additionalProperties", False))
        for each in branches(root, root)
    )
    schema: Any = next((each for each in declared if each is not False), {})
    types = [each.get("type") for each in branches(schema, root)]
    return frozenset(map(str, types)) if all(types) else frozenset()


def _options(schema: Schema, root: Schema) -> tuple[str, list[Any]]:
    """A keyword that stands for other schemas, and those schemas."""
    if isinstance(schema.get("$ref"), str):
        return "$ref", [_resolved(schema["$ref"], root)]
    for keyword in ("anyOf", "oneOf", "allOf"):
        options = schema.get(keyword)
        if isinstance(options, list) and (keyword != "allOf" or len(options) == 1):
            return keyword, options
    if isinstance(schema.get("type"), list):
        return "type", [{"type": each} for each in schema["type"][: len(_TYPE_NAMES)]]
    if "const" in schema:
        return "const", [{"enum": [schema["const"]]}]
    if "type" not in schema and isinstance(schema.get("enum"), list):
        kinds = dict.fromkeys(map(type, schema["enum"][:_MAX_COPIED_ENTRIES]))
        return "type", [{"type": _TYPE_NAMES[each]} for each in kinds]
    return "", []


def _resolved(reference: str, root: Schema) -> Any:
    target: Any = root if reference.startswith("#") else {}
    for step in reference[:_MAX_REFERENCE_CHARACTERS].split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if not isinstance(target, Mapping) or key not in target:
            return {}  # at once, so that a schema's depth bounds the steps
        target = target[key]
    return target


def _entries(schema: Any) -> int:
    if not isinstance(schema, Mapping):
        return 0
    parts = (schema, schema.get("properties"), schema.get("required"))
    enum = schema.get("enum")  # only scanned, which is far quicker than a copy
    scanned = len(enum) // 16 if isinstance(enum, list) else 0
    return scanned + sum(len(each) for each in parts if isinstance(each, Mapping | list))


def _merged(outer: Schema, inner: Any) -> Any:
    if not isinstance(inner, Mapping):
        return inner and outer
    merged = {**outer, **inner}
    if "properties" in outer and "properties" in inner:
        merged["properties"] = {**properties_of(outer), **properties_of(inner)}
    if "required" in outer and "required" in inner:
        merged["required"] = required_of(outer) + required_of(inner)
    return merged
