"""Wraps every public RPC: receives, measures and parses its message, and maps its errors."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError

from kvrelay.errors import InvalidRequest, TooLarge
from kvrelay.rpc.convert import Context
from kvrelay_router.core.request import MAX_BODY_BYTES
from kvrelay_router.entrypoints.grpc.reads import ReadSlots
from kvrelay_router.entrypoints.grpc.scan import scan_message
from kvrelay_router.entrypoints.grpc.status import errors_as_status
from kvrelay_router.runtime.offload import offload
from kvrelay_router.runtime.request_memory import RequestMemory, hold, hold_parsed, release_frames

MAX_STANDARD_MESSAGE_BYTES = 4096  # of health and reflection, which hold a name
READS_AT_ONCE = 16
READS_OF_FILES_AT_ONCE = 6
STANDARD_READS_AT_ONCE = 4
STALL_SECONDS = 5.0  # a slow upload cannot be told from a stalled one
STANDARD_STALL_SECONDS = 0.5  # a probe is given one second
# Text is skipped, so most messages take far less than their size might.
_QUICK_SCAN_FIELDS = 1000
_SCAN_SECONDS_PER_BYTE = 5e-7

_ENDINGS = (grpc.aio.BaseError, asyncio.CancelledError)  # gRPC keeps these in reference cycles
_Parse = Callable[[bytes], Any]


class MessageGate(grpc.aio.ServerInterceptor):
    """Gives gRPC handlers that take a stream. For any other, it would read the message at once."""

    def __init__(self, memory: RequestMemory, max_message_bytes: int) -> None:
        self._memory = memory
        takes_files = max_message_bytes > MAX_BODY_BYTES
        slots = READS_OF_FILES_AT_ONCE if takes_files else READS_AT_ONCE
        self._reads = ReadSlots(slots, max_message_bytes, STALL_SECONDS, share=slots * 3 // 4)
        # Apart, since health needs no key. These messages are small, so a slow one is stalled.
        self._standard_reads = ReadSlots(
            STANDARD_READS_AT_ONCE, max_message_bytes, STANDARD_STALL_SECONDS
        )

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None
        method = handler_call_details.method
        serialize = partial(_serialized, handler.response_serializer)
        if handler.request_streaming:
            return grpc.stream_stream_rpc_method_handler(
                partial(self._reflect, handler), None, serialize
            )
        answer = partial(self._answer, method, handler)
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(answer, None, serialize)
        return grpc.stream_unary_rpc_method_handler(answer, None, serialize)

    async def _answer(self, method: str, handler: Any, unread: object, context: Context) -> Any:
        try:
            with self._memory.call():
                return await self._read_and_answer(method, handler, context)
        except _ENDINGS as error:
            release_frames(error)
            raise

    async def _read_and_answer(self, method: str, handler: Any, context: Context) -> Any:
        parse = handler.request_deserializer
        async with errors_as_status(context):
            if method.startswith("/kvrelay."):
                message = await self._own_message(method, parse, context)
            else:
                message = await self._standard_message(parse, context)
            if message is None:
                raise InvalidRequest("The call ended without a request.")
            return await (handler.unary_unary or handler.unary_stream)(message, context)

    async def _reflect(self, handler: Any, unread: object, context: Context) -> None:
        """Reflection is the only RPC that takes a stream."""

        async def messages() -> AsyncIterator[Any]:
            parse = handler.request_deserializer
            while (message := await self._standard_message(parse, context)) is not None:
                yield message

        try:
            async with errors_as_status(context):
                async for response in handler.stream_stream(messages(), context):
                    await context.write(response)
        except _ENDINGS as error:
            release_frames(error)
            raise

    async def _own_message(self, method: str, parse: _Parse, context: Context) -> Any:
        if (raw := await self._reads.read(context)) is grpc.aio.EOF:
            return None
        hold(len(raw))
        name = method[1:].replace("/", ".")
        message_type = descriptor_pool.Default().FindMethodByName(name).input_type
        scan = partial(scan_message, raw, message_type)
        cost = scan(_QUICK_SCAN_FIELDS) or await offload(scan, len(raw) * _SCAN_SECONDS_PER_BYTE)
        assert cost
        hold_parsed(cost, len(raw))
        return await offload(partial(_parsed, parse, raw), cost.seconds)

    async def _standard_message(self, parse: _Parse, context: Context) -> Any:
        if (raw := await self._standard_reads.read(context)) is grpc.aio.EOF:
            return None
        if len(raw) > MAX_STANDARD_MESSAGE_BYTES:
            self._memory.heap.trim_soon()  # no call has counted this memory
            raise TooLarge(f"This call takes at most {MAX_STANDARD_MESSAGE_BYTES} bytes.")
        return _parsed(parse, raw)


def _parsed(parse: _Parse, raw: bytes) -> Any:
    try:
        return parse(raw)
    except DecodeError as error:
        raise InvalidRequest(f"The request is not a valid protobuf message: {error}") from None


def _serialized(serialize: Callable[[Any], bytes], response: Any) -> bytes:
    """A handler serializes a large response itself, off the event loop."""
    return response if isinstance(response, bytes) else serialize(response)
