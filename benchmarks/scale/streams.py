"""Clients that only keep what they receive, and read it once the clock has stopped."""

import asyncio
import http.client
import io
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import grpc

from kvrelay.v1 import inference_pb2 as pb


class Received(NamedTuple):
    text: str
    tokens: int
    messages: int


Reading = Callable[[], Received]


class _Collector(asyncio.Protocol):
    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.chunks.append(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()


async def over_http(port: int, is_chat: bool, prompt: str, tokens: int) -> Reading:
    asked = {"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt}
    options = {"max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(asked | options)
    head = (
        f"POST /v1/{'chat/' * is_chat}completions HTTP/1.1\r\nhost: localhost\r\n"
        f"connection: close\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n"
    )
    loop = asyncio.get_running_loop()
    transport, collector = await loop.create_connection(_Collector, "127.0.0.1", port)
    transport.write(f"{head}\r\n{body}".encode())
    await collector.closed.wait()
    return lambda: _read_events(b"".join(collector.chunks), is_chat)


def _read_events(raw: bytes, is_chat: bool) -> Received:
    connection = SimpleNamespace(makefile=lambda _: io.BytesIO(raw))
    response = http.client.HTTPResponse(cast(Any, connection))
    response.begin()
    body = response.read()
    if response.status != 200 or b'data: {"error"' in body:
        raise RuntimeError(f"A stream failed: {body[-500:]!r}")
    *events, usage = map(json.loads, body.split(b"data: ")[1:-1])
    choices = [event["choices"][0] for event in events[is_chat:]]  # a chat opens with the role
    text = "".join(each["delta"]["content"] if is_chat else each["text"] for each in choices)
    return Received(text, usage["usage"]["completion_tokens"], len(choices))


async def over_grpc(channel: grpc.aio.Channel, prompt: str, tokens: int) -> Reading:
    request = pb.GenerateRequest(text=prompt)
    request.sampling.max_new_tokens = tokens
    generate: Any = channel.unary_stream("/kvrelay.v1.Inference/Generate")
    raw = [message async for message in generate(request.SerializeToString())]

    def read() -> Received:
        messages = [pb.GenerateResponse.FromString(each) for each in raw]
        text = "".join(message.text for message in messages)
        return Received(text, sum(len(message.output_ids) for message in messages), len(messages))

    return read
