"""Reads JSON request bodies: bounded, typed, and with no option silently dropped."""

import asyncio
import codecs
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator
from starlette.requests import Request

from kvrelay.errors import InvalidRequest, TooLarge
from kvrelay_router.cluster import Cluster, Limits
from kvrelay_router.field_checks import check_size
from kvrelay_router.planning import MAX_BATCH_TOKENS
from kvrelay_router.request import MAX_BATCH_PROMPTS, MAX_BODY_BYTES, longest_sequence

Item = TypeVar("Item")
# Otherwise a million wrong items would make a million errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenIds = Items[StrictInt]

# A larger body may hold enough objects to keep the validators busy for a noticeable time.
_INLINE_BYTES = 128 * 2**10
_VALUES_BESIDE_TOKEN_IDS = 100_000  # ten for each message of the longest chat
_MAX_QUOTED_CHARACTERS = 100
_TYPE_NAMES = {"str", "int", "bool"}


class Fields(BaseModel):
    """A JSON object. A null stands for the default, and an undeclared field is refused."""

    model_config = ConfigDict(
        extra="allow",
        protected_namespaces=(),
        defer_build=True,
        json_schema_extra={"additionalProperties": False},
    )

    # Options that are not built, each with the values that ask for nothing and so are accepted.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # Options that are built, but under another name or in another place.
    elsewhere: ClassVar[Mapping[str, str]] = {}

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


Body = TypeVar("Body", bound=Fields)


async def read_body(request: Request, shape: type[Body], cluster: Cluster) -> Body:
    too_large = TooLarge(f"The request's body is over the limit of {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY_BYTES:
            raise too_large
    raw = raw.removeprefix(codecs.BOM_UTF8)  # Windows editors write one
    try:
        # Unlike orjson, this parser keeps NaN and huge integers, so their field can be named.
        if len(raw) <= _INLINE_BYTES:
            return shape.model_validate_json(raw)
        return await asyncio.to_thread(_parse_large, raw, shape, cluster.limits())
    except ValidationError as error:
        raise _explain(error) from None


def is_batch(prompt: str | Sequence[object]) -> bool:
    return not isinstance(prompt, str) and bool(prompt) and not isinstance(prompt[0], int)


def listed_prompts(field: str, prompt: str | Sequence[Any]) -> Sequence[str | list[int]]:
    """The prompts of a batch, or a lone prompt as a list of one."""
    prompts: Sequence[Any] = prompt if is_batch(prompt) else [prompt]
    check_size(field, prompts, MAX_BATCH_PROMPTS, "prompts")
    return prompts


def _parse_large(raw: bytearray, shape: type[Body], limits: Limits) -> Body:
    """The parser holds the GIL, so even in a thread millions of values would pause every stream.

    Numbers are the quickest to parse, and only token ids come in such quantity.
    """
    most_strings = 2 * _VALUES_BESIDE_TOKEN_IDS  # a key and a string for every value
    pieces = raw.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"', 2 * most_strings + 1)
    _check_count(len(pieces) // 2, most_strings, "strings")
    between_strings = b"".join(pieces[::2])
    containers = between_strings.count(b"[") + between_strings.count(b"{")
    _check_count(containers, _VALUES_BESIDE_TOKEN_IDS, "arrays and objects")
    # Each value follows a comma or an opening bracket.
    most_values = MAX_BATCH_TOKENS + longest_sequence(limits) + _VALUES_BESIDE_TOKEN_IDS
    _check_count(containers + between_strings.count(b","), most_values, "values")
    return shape.model_validate_json(raw)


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
