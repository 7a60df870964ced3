"""A response and its events, in the format of OpenAI's Responses API."""

import itertools
import time
from typing import Any

import orjson
from pydantic_core import to_json

from kvrelay_router.entrypoints.http.blocks.replies import Block, BlockReply
from kvrelay_router.entrypoints.http.errors import HttpError
from kvrelay_router.entrypoints.http.responses.requests import ResponsesBody
from kvrelay_router.entrypoints.http.serialization import EventTemplate, sse_event

_Json = dict[str, Any]

_REPEATED_AS_SENT = (
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "temperature",
    "top_p",
)
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseReply(BlockReply):
    """Building one encodes the request's tools, so its size is the caller's."""

    def __init__(self, response_id: str, model: str, body: ResponsesBody) -> None:
        super().__init__()
        self.id = response_id
        self.wants_storing = body.store is not False
        self.reasoning_tokens = 0
        self._head = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **_repeated_options(body),
        }
        self._numbers = itertools.count()
        self._templates: dict[int, EventTemplate] = {}

    @property
    def reasoning(self) -> str:
        return "".join(each.content.decode() for each in self.blocks if each.kind == "reasoning")

    def output(self) -> list[_Json]:
        return [self._finished_item(block) for block in self.blocks]

    def whole(self) -> _Json:
        is_cut = self.last.finish and self.last.finish.reason == "length"
        return self._response(self._status) | {
            "completed_at": int(time.time()) if self._status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self.output(),
            "usage": self._usage(),
        }

    def end_of_stream(self) -> bytes:
        """Nothing: `last_event` has to wait until the response has been stored."""
        return b""

    def last_event(self, whole: _Json) -> bytes:
        return self._event(f"response.{self._status}", response=whole)

    def stream_error(self, error: HttpError) -> bytes:
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        failure = {"error": {"code": code, "message": error.message}, "store": False}
        return self._event("response.failed", response=self._response("failed") | failure)

    def _start_events(self) -> bytes:
        response = self._response("in_progress")
        names = ("response.created", "response.in_progress")
        return b"".join(self._event(name, response=response) for name in names)

    def _open_events(self, block: Block) -> bytes:
        name, place = f"{_EVENT_STEMS[block.kind]}.delta", self._place(block)
        self._templates[block.index] = EventTemplate(
            lambda text: _unnumbered(name, **place, **_no_logprobs(block), delta=text)
        )
        item = self._item(block, "in_progress", None)
        events = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            events += self._event("response.content_part.added", **place, part=_part(block, ""))
        return events

    def _delta_event(self, block: Block, text: str) -> bytes:
        return self._numbered(self._templates[block.index].fill(text))

    def _close_events(self, block: Block) -> bytes:
        name, place = f"{_EVENT_STEMS[block.kind]}.done", self._place(block)
        text, item = block.content.decode(), self._finished_item(block)
        if block.kind == "call":
            events = self._event(name, **place, name=block.name, arguments=text)
        else:
            events = self._event(name, **place, **_no_logprobs(block), text=text)
            events += self._event("response.content_part.done", **place, part=_part(block, text))
        done = self._event("response.output_item.done", output_index=block.index, item=item)
        return events + done

    @property
    def _status(self) -> str:
        is_cut = self.last.finish and self.last.finish.reason in ("length", "abort")
        return "incomplete" if is_cut else "completed"

    def _response(self, status: str) -> _Json:
        empty: _Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**self._head, **empty, "status": status, "store": self.wants_storing}

    def _finished_item(self, block: Block) -> _Json:
        status = self._status if block is self.blocks[-1] else "completed"
        return self._item(block, status, block.content.decode())

    def _item(self, block: Block, status: str, text: str | None) -> _Json:
        item: _Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": text or ""}
            return {**item, "type": "function_call", **call}
        item["content"] = [] if text is None else [_part(block, text)]
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": []}
        return {**item, "type": "message", "role": "assistant"}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix('resp_')}_{block.index}"

    def _place(self, block: Block) -> _Json:
        place: _Json = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else {**place, "content_index": 0}

    def _usage(self) -> _Json:
        prompt, completion = self.last.prompt_tokens, self.last.completion_tokens
        cached = self.last.route.cached_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": min(self.reasoning_tokens, completion)},
            "total_tokens": prompt + completion,
        }

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return self._numbered(_unnumbered(kind, **fields))

    def _numbered(self, event: bytes) -> bytes:
        return b'%b,"sequence_number":%d}\n\n' % (event, next(self._numbers))


def _unnumbered(kind: str, /, **fields: Any) -> bytes:
    """An event whose JSON is left open, so that one template serves all of a block's deltas."""
    return sse_event({"type": kind, **fields}, kind).removesuffix(b"}\n\n")


def _part(block: Block, text: str) -> _Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _no_logprobs(block: Block) -> _Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _repeated_options(body: ResponsesBody) -> dict[str, orjson.Fragment]:
    """Encoded once for all events, and not by orjson, which refuses a schema's huge integers."""
    text_format = body.text.format if body.text else None
    is_schema = text_format and text_format.type == "json_schema"
    plain_format = {"type": text_format.type if text_format else "text"}
    options = {
        **{name: getattr(body, name) for name in _REPEATED_AS_SENT},
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": text_format if is_schema else plain_format},
        "reasoning": {"effort": body.reasoning.effort if body.reasoning else None},
        "truncation": "disabled",
        "metadata": body.metadata or {},
    }
    return {
        name: orjson.Fragment(to_json(value, by_alias=True, inf_nan_mode="null"))
        for name, value in options.items()
    }
