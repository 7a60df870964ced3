"""A message, its events and its errors, in Anthropic's format."""

from typing import Any

import orjson
from pydantic_core import from_json, to_json

from kvrelay.errors import RequestError
from kvrelay_router.core.field_checks import CONTEXT_EXCEEDED
from kvrelay_router.entrypoints.http.blocks.replies import Block, BlockReply
from kvrelay_router.entrypoints.http.errors import HttpError
from kvrelay_router.entrypoints.http.serialization import EventTemplate, sse_event

_Json = dict[str, Any]

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# The type of a block's deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Nothing checks it, but some clients drop a thinking block whose signature is empty.
_SIGNATURE = "unsigned"


def anthropic_error_body(error: HttpError) -> _Json:
    default = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, default)
    # Anthropic's words, which its clients look for.
    prefix = "prompt is too long: " if CONTEXT_EXCEEDED in error.message else ""
    return {"type": "error", "error": {"type": kind, "message": prefix + error.message}}


class MessageReply(BlockReply):
    def __init__(self, message_id: str, model: str, max_tokens: int) -> None:
        super().__init__()
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}
        self._max_tokens = max_tokens
        self._templates: dict[int, EventTemplate] = {}

    def whole(self) -> _Json:
        if self.last.finish and self.last.finish.reason == "tool_calls":
            for block in self.blocks:
                _check_whole(block)
        content = [_content_block(each, each.content.decode(), _SIGNATURE) for each in self.blocks]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage()}

    def end_of_stream(self) -> bytes:
        totals = _event("message_delta", delta=self._stop(), usage=self._usage())
        return totals + _event("message_stop")

    def stream_error(self, error: HttpError) -> bytes:
        return sse_event(anthropic_error_body(error), "error")

    def _start_events(self) -> bytes:
        empty: _Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return _event("message_start", message={**self._head, **empty, "usage": self._usage()})

    def _open_events(self, block: Block) -> bytes:
        kind, key = _DELTAS[block.kind]
        self._templates[block.index] = EventTemplate(
            lambda text: _block_delta(block, {"type": kind, key: text})
        )
        empty = _content_block(block, "", "")
        return _event("content_block_start", index=block.index, content_block=empty)

    def _delta_event(self, block: Block, text: str) -> bytes:
        return self._templates[block.index].fill(text)

    def _close_events(self, block: Block) -> bytes:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        return _block_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}) + stop

    def _stop(self) -> _Json:
        assert self.last.finish
        finish, matched = self.last.finish
        reason, sequence = None, None  # Anthropic has no name for an abort
        if finish == "tool_calls":
            reason = "tool_use"
        elif finish == "length":
            is_as_asked = self.last.completion_tokens >= self._max_tokens
            reason = "max_tokens" if is_as_asked else "model_context_window_exceeded"
        elif isinstance(matched, str):
            reason, sequence = "stop_sequence", matched
        elif finish == "stop":
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> _Json:
        """Anthropic's three counts of input add up to the prompt."""
        cached = self.last.route.cached_tokens
        return {
            "input_tokens": self.last.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.last.completion_tokens,
        }


def _event(name: str, **fields: Any) -> bytes:
    return sse_event({"type": name, **fields}, name)


def _block_delta(block: Block, delta: _Json) -> bytes:
    return _event("content_block_delta", index=block.index, delta=delta)


def _content_block(block: Block, text: str, signature: str) -> _Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(text)}


def _check_whole(block: Block) -> None:
    """`input` is an object, and one with arguments missing would have the tool run wrongly."""
    try:
        if block.kind == "call":
            from_json(block.content, allow_inf_nan=False)
    except ValueError:
        raise RequestError(
            f"The model's arguments for {block.name} are not JSON: try again, or mark the tool as "
            "strict."
        ) from None


def _input(arguments: str) -> orjson.Fragment | _Json:
    """Of a call that was cut short, the complete part, as the SDK makes of a stream."""
    try:
        parsed = from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    # orjson itself refuses integers of over 64 bits.
    return orjson.Fragment(to_json(parsed, inf_nan_mode="null")) if isinstance(parsed, dict) else {}
