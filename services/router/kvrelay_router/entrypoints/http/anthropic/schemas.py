"""The shapes of Messages' replies, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class _Schema(BaseModel):
    model_config = ConfigDict(defer_build=True)


class MessageUsage(_Schema):
    input_tokens: int = Field(description="Without those that were cached.")
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageResponse(_Schema):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]] = Field(description="thinking, text and tool_use blocks.")
    stop_reason: str | None
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(_Schema):
    input_tokens: int


class MessagesError(_Schema):
    type: str
    message: str


class MessagesErrorResponse(_Schema):
    type: Literal["error"]
    error: MessagesError
