"""Reads JSON request bodies: bounded, typed, and with no option silently dropped."""

import asyncio
import codecs
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import Request

from kvrelay.errors import InvalidRequest
from kvrelay_router.cluster import Cluster, Limits
from kvrelay_router.field_checks import check_size
from kvrelay_router.http.json_tensors import LiftedArrays
from kvrelay_router.http.text_size import check_text_size
from kvrelay_router.http.upload import Uploads
from kvrelay_router.planning import MAX_BATCH_TOKENS
from kvrelay_router.request import MAX_BATCH_PROMPTS, MAX_BODY_BYTES, longest_sequence

Item = TypeVar("Item")
# Otherwise a million wrong items would make a million errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenIds = Items[Annotated[StrictInt, Field(json_schema_extra={"minimum": 0})]]

NOT_EMPTY: dict[str, Any] = {"minLength": 1, "minItems": 1}  # for the OpenAPI document

# A larger body may hold enough objects to keep the validators busy for a noticeable time.
_INLINE_BYTES = 128 * 2**10
_VALUES_BESIDE_TOKEN_IDS = 100_000  # ten for each message of the longest chat
_MAX_QUOTED_CHARACTERS = 100
_TYPE_NAMES = {"str", "int", "float", "bool"}
_CLOSED: dict[str, Any] = {"additionalProperties": False}
_FILLED = {"type": ["string", "array"], **NOT_EMPTY}


def example(*alternatives: str, **body: Any) -> ConfigDict:
    """A `model_config` with an example for OpenAPI. Just one of `alternatives` may be sent."""
    schema: dict[str, Any] = {**_CLOSED, "examples": [body]}
    if alternatives:
        schema["oneOf"] = [
            {"required": [name], "properties": {name: _FILLED}} for name in alternatives
        ]
    return ConfigDict(json_schema_extra=schema)


def limited(
    description: str, low: float | None = None, high: float | None = None, **more: Any
) -> Any:
    """An optional field whose limits the OpenAPI document states. The request checks them."""
    limits = {"minimum": low, "maximum": high, **more}
    stated = {name: limit for name, limit in limits.items() if limit is not None}
    return Field(None, description=description, json_schema_extra=stated)


class Fields(BaseModel):
    """A JSON object. A null stands for the default, and an undeclared field is refused."""

    model_config = ConfigDict(
        extra="allow",
        protected_namespaces=(),
        defer_build=True,
        json_schema_extra=_CLOSED,
    )

    # Options that are not built, each with the values that ask for nothing and so are accepted.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # Options that are built, but under another name or in another place.
    elsewhere: ClassVar[Mapping[str, str]] = {}
    # Fields that may hold a processor's output.
    tensor_fields: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            accepted = self.neutral.get(name, ())
            if value is not None and value not in accepted:
                if name in self.elsewhere:
                    raise InvalidRequest(f"Send {name} as {self.elsewhere[name]}.", name)
                shown = name[:_MAX_QUOTED_CHARACTERS]
                advice = f", or send {json.dumps(accepted[0])}" if accepted else ""
                raise InvalidRequest(f"{shown} is not supported: leave it out{advice}.", shown)
        return self

    def refuse_unless(self, is_usable: bool, fields: Iterable[str], needed: str) -> None:
        """Refuses any of `fields` that is set, and would have no effect without `needed`."""
        if not is_usable and (name := next((each for each in fields if getattr(self, each)), None)):
            raise InvalidRequest(f"{name} needs {needed}.", name)

    def only_one_of(self, *fields: str) -> tuple[str, Any]:
        """The one of these fields that was sent, and its value."""
        defaults = type(self).model_fields
        sent = [name for name in fields if getattr(self, name) != defaults[name].default]
        if len(sent) != 1:
            listed = f"{', '.join(fields[:-1])} and {fields[-1]}"
            raise InvalidRequest(f"Send exactly one of {listed}.", fields[0])
        return sent[0], getattr(self, sent[0])


Body = TypeVar("Body", bound=Fields)


async def read_body(request: Request, shape: type[Body], cluster: Cluster) -> Body:
    uploads: Uploads = request.app.state.uploads
    async with uploads.receive(request) as raw:
        if raw.startswith(codecs.BOM_UTF8):  # Windows editors write one
            del raw[: len(codecs.BOM_UTF8)]
        try:
            # Unlike orjson, this parser keeps NaN and huge integers, so their field can be named.
            if len(raw) <= _INLINE_BYTES:
                return shape.model_validate_json(raw)
            return await asyncio.to_thread(_parse_large, raw, shape, cluster.limits())
        except ValidationError as error:
            raise _explain(error) from None


def is_batch(prompt: str | Sequence[object]) -> bool:
    return not isinstance(prompt, str) and bool(prompt) and not isinstance(prompt[0], int)


def listed_prompts(
    field: str, prompt: str | Sequence[Any], most: int = MAX_BATCH_PROMPTS
) -> Sequence[str | list[int]]:
    """The prompts of a batch, or a lone prompt as a list of one."""
    prompts: Sequence[Any] = prompt if is_batch(prompt) else [prompt]
    check_size(field, prompts, most, "prompts")
    return prompts


def _parse_large(raw: bytearray, shape: type[Body], limits: Limits) -> Body:
    """The parser holds the GIL, so even in a thread millions of values would pause every stream.

    Numbers are the quickest to parse, and only token ids come in such quantity.
    """
    lifted = LiftedArrays(raw) if shape.tensor_fields and b'"processor_output"' in raw else None
    raw = lifted.rest if lifted else raw
    most_strings = 2 * _VALUES_BESIDE_TOKEN_IDS  # a key and a string for every value
    unescaped = raw.replace(rb"\\", b"").replace(rb"\"", b"") if b"\\" in raw else raw
    pieces = unescaped.split(b'"', 2 * most_strings + 1)
    _check_count(len(pieces) // 2, most_strings, "strings")
    between_strings = b"".join(pieces[::2])
    containers = between_strings.count(b"[") + between_strings.count(b"{")
    _check_count(containers, _VALUES_BESIDE_TOKEN_IDS, "arrays and objects")
    # Each value follows a comma or an opening bracket.
    most_values = MAX_BATCH_TOKENS + longest_sequence(limits) + _VALUES_BESIDE_TOKEN_IDS
    _check_count(containers + between_strings.count(b","), most_values, "values")
    try:
        parsed = from_json(raw)  # apart from validation, which then lets other threads take turns
    except ValueError as error:
        raise InvalidRequest(f"The body must be a JSON object. Invalid JSON: {error}.") from None
    if len(raw) > MAX_BODY_BYTES:
        check_text_size(parsed, shape.tensor_fields)
    if lifted:
        lifted.put_back(parsed, shape.tensor_fields)
    return shape.model_validate(parsed)


def _check_count(count: int, most: int, kind: str) -> None:
    if count > most:
        raise InvalidRequest(f"The body holds more than {most} JSON {kind}.")


def _explain(error: ValidationError) -> InvalidRequest:
    # Of a union's complaints, the one that got furthest is about what the caller meant.
    problem = max(
        error.errors(include_input=False),
        key=lambda problem: (len(problem["loc"]), problem["type"] == "too_long"),
    )
    if not problem["loc"]:
        return InvalidRequest(f"The body must be a JSON object. {problem['msg']}.")
    path = ""
    for step in problem["loc"]:
        if isinstance(step, int):
            path += f"[{step}]"
        elif step.isidentifier() and step not in _TYPE_NAMES:  # the rest name a union's members
            path += f".{step}"
    field = path.removeprefix(".").removeprefix("sampling_params.")
    return InvalidRequest(f"{field}: {problem['msg']}.", field)
