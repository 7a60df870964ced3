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
from kvrelay_router.request import MAX_BODY_BYTES, describe_length_limit, longest_sequence

Item = TypeVar("Item")
# Otherwise a million wrong items would make a million errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenIds = Items[StrictInt]

# A larger body may hold enough objects to keep the validators busy for a noticeable time.
_INLINE_BYTES = 128 * 2**10
_VALUES_BESIDE_TOKEN_IDS = 100_000  # ten for each message of the longest chat
_MAX_QUOTED_CHARACTERS = 100
_TYPE_NAMES = {"str", "int"}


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


def single_prompt(field: str, prompt: str | Sequence[Any]) -> str | list[int]:
    """The prompt itself, or the one prompt of a batch."""
    prompts: Sequence[Any] = prompt if is_batch(prompt) else [prompt]
    if len(prompts) > 1:
        raise InvalidRequest(
            f"{field} is a batch of {len(prompts)} prompts, and the limit is 1.", field
        )
    only: str | list[int] = prompts[0]
    return only


def _parse_large(raw: bytearray, shape: type[Body], limits: Limits) -> Body:
    # The parser holds the GIL, so even in a thread millions of values would pause every stream.
    most = longest_sequence(limits) + _VALUES_BESIDE_TOKEN_IDS
    if _holds_more_values(raw, most):
        raise InvalidRequest(
            f"The body holds more than {most} JSON values, too many for "
            f"{describe_length_limit(limits)}."
        )
    return shape.model_validate_json(raw)


def _holds_more_values(raw: bytearray, most: int) -> bool:
    """Each value follows a comma or an opening bracket that is not inside a string."""
    most_quotes = 4 * most  # a key and a string for every value
    pieces = raw.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"', most_quotes)
    between_strings = b"".join(pieces[::2])
    return len(pieces) > most_quotes or sum(map(between_strings.count, b",[{")) > most


def _explain(error: ValidationError) -> InvalidRequest:
    # Of a union's complaints, the one that got deepest is about what the caller meant.
    problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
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
