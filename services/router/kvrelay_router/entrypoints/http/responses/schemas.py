"""The shapes of Responses' replies, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class ResponseObject(BaseModel):
    """It also repeats the request's options."""

    model_config = ConfigDict(defer_build=True)

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    output: list[dict[str, Any]] = Field(description="reasoning, message and function_call items.")
    usage: dict[str, Any]
    store: bool = Field(description="Whether it was stored.")


class DeletedResponse(BaseModel):
    model_config = ConfigDict(defer_build=True)

    id: str
    object: Literal["response"]
    deleted: Literal[True]
