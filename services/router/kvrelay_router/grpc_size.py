"""A vision model's gRPC messages may be large, but only by their files.

Parsing holds the event loop, and turns two bytes of an empty message into two hundred. So a large
message is measured before it is parsed.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor

from kvrelay.errors import TooLarge
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_router.grpc_status import Context, errors_as_status
from kvrelay_router.request import MAX_BODY_BYTES, TOO_MUCH_TEXT

_MAX_FIELDS = 100_000  # that are looked at; the rest count as text
_ON_THE_WAY_TO_FILES = {each.DESCRIPTOR for each in (pb.Input, pb.Chat, pb.ChatMessage, pb.Media)}
_FILES = set(pb.Media.DESCRIPTOR.oneofs_by_name["source"].fields)
_VARINT, _WITH_LENGTH = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}


class TextBound(grpc.aio.ServerInterceptor):
    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or not method.startswith("/kvrelay."):
            return handler
        shape = "unary_stream" if handler.response_streaming else "unary_unary"

        async def answer(raw: bytes, context: Context) -> Any:
            if len(raw) > MAX_BODY_BYTES:
                async with errors_as_status(context):
                    if len(raw) - _file_bytes(raw, _request_type(method)) > MAX_BODY_BYTES:
                        raise TooLarge(TOO_MUCH_TEXT)
            return await getattr(handler, shape)(handler.request_deserializer(raw), context)

        return handler._replace(request_deserializer=None, **{shape: answer})


def _request_type(method: str) -> Any:
    return descriptor_pool.Default().FindMethodByName(method[1:].replace("/", ".")).input_type


def _file_bytes(raw: bytes, kind: Descriptor) -> int:
    """Of the sources of every `Media`, up to the first thing that is not well formed."""
    total = at = 0
    inside: list[tuple[Any, int]] = [(kind, len(raw))]  # each message's type, and where it ends
    for _ in range(_MAX_FIELDS):
        while inside and at == inside[-1][1]:
            inside.pop()
        if not inside:
            break
        kind, stop = inside[-1]
        tag, at = _varint(raw, at)
        field, wire_type = kind.fields_by_number.get(tag >> 3 & 0x1FFFFFFF), tag & 7
        if wire_type in (_VARINT, _WITH_LENGTH):
            number, at = _varint(raw, at)
            length = number if wire_type == _WITH_LENGTH else 0
        else:
            length = _FIXED_BYTES.get(wire_type, len(raw))
        if at + length > stop:
            break
        if field and wire_type == _WITH_LENGTH:
            if field.message_type in _ON_THE_WAY_TO_FILES:
                inside.append((field.message_type, at + length))
                continue
            if field in _FILES:
                total += length
        at += length
    return total


def _varint(raw: bytes, start: int) -> tuple[int, int]:
    """Its value and its end, which is past that of `raw` if it has none."""
    value = 0
    for index, byte in enumerate(raw[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    return 0, len(raw) + 1
