"""Reads JSON request bodies: bounded, typed, and with no option silently dropped."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator
from starlette.requests import Request

from kvrelay.errors import InvalidRequest, TooLarge
from kvrelay_router.request import MAX_BODY_BYTES

Item = TypeVar("Item")
# Otherwise a million wrong items would make a million errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenIds = Items[StrictInt]

# A larger body may hold enough objects to keep the validators busy for a noticeable time.
_INLINE_BYTES = 128 * 2**10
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

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            accepted = self.neutral.get(name, ())
            if value is not None and value not in accepted:
                shown = name[:_MAX_QUOTED_CHARACTERS]
                advice = f", or send {json.dumps(accepted[0])}" if accepted else ""
                raise InvalidRequest(f"{shown} is not supported: leave it out{advice}.", shown)
        return self


Body = TypeVar("Body", bound=Fields)


async def read_body(request: Request, shape: type[Body]) -> Body:
    too_large = TooLarge(f"The request's body is over the limit of {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY_BYTES:
            raise too_large
    try:
        # Unlike orjson, this parser keeps NaN and huge integers, so their field can be named.
        if len(raw) <= _INLINE_BYTES:
            return shape.model_validate_json(raw)
        return await asyncio.to_thread(shape.model_validate_json, raw)
    except ValidationError as error:
        raise _explain(error) from None


def is_batch(prompt: str | Sequence[object]) -> bool:
    return not isinstance(prompt, str) and bool(prompt) and not isinstance(prompt[0], int)


def single_prompt(field: str, prompt: str | Sequence[Any]) -> str | list[int]:
    """The prompt itself, or the one prompt of a batch."""
    if is_batch(prompt):
        if len(prompt) > 1:
            raise InvalidRequest(
                f"{field} is a batch of {len(prompt)} prompts, and the limit is 1.", field
            )
        prompt = prompt[0]
    return prompt if isinstance(prompt, str) else list(prompt)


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
