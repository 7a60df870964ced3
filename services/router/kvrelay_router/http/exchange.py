"""One call that runs prompts over HTTP, whichever API it speaks: streaming, errors and hang-ups."""

import asyncio
import math
from abc import abstractmethod
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar, runtime_checkable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.errors import InvalidRequest
from kvrelay.tasks import first_to_end
from kvrelay_router.answer import (
    ENTRIES_PER_VECTOR,
    Delta,
    count_entries,
    whole_answers,
    word_without_stalling,
)
from kvrelay_router.generation import Generations
from kvrelay_router.http.body import Fields, read_body
from kvrelay_router.http.errors import error_body, error_response, json_response
from kvrelay_router.http.events import encode_event
from kvrelay_router.http.pooling_bodies import PoolingBody
from kvrelay_router.http.server import DIRECT_SEND
from kvrelay_router.metrics import Api, RequestMeter
from kvrelay_router.request import GenerationRequest
from kvrelay_router.served_model import ServedModel

TIMEOUT_HEADER = "X-Request-Timeout"

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]
_DONE = b"data: [DONE]\n\n"
_LAST_WRITE_SECONDS = 30.0

Result = TypeVar("Result")


class Reply(Protocol):
    """Words one call's answers in an API's shapes."""

    def events(self, delta: Delta) -> list[dict[str, Any]]:
        """The stream's events for the next delta."""

    def whole(self, answers: Sequence[Delta]) -> Any:
        """The body of an unstreamed response."""


@runtime_checkable
class QuickReply(Protocol):
    """A `Reply` that need not word a plain delta afresh."""

    def plain_event(self, delta: Delta) -> bytes | None:
        """The delta's encoded event. With None, `events` must take the delta."""


class GenerationBody(Fields):
    api: ClassVar[Api]

    stream: bool | None = None

    @property
    def holds_batch(self) -> bool:
        return False

    @property
    def is_slow_to_check(self) -> bool:
        """Each prompt of a batch may bring a grammar of its own."""
        return self.holds_batch

    @abstractmethod
    def to_requests(self) -> list[GenerationRequest]:
        """One for each prompt."""

    @abstractmethod
    def reply(
        self, requests: Sequence[GenerationRequest], model: ServedModel, meter: RequestMeter
    ) -> Reply: ...


class Exchange(Response):
    """Sends nothing before the first token, so that an early failure has a real HTTP status."""

    def __init__(
        self, generations: Generations, shape: type[GenerationBody] | type[PoolingBody]
    ) -> None:
        super().__init__()
        self._generations = generations
        self._shape = shape
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending: Response | bytes
        try:
            request = Request(scope, receive)
            api, timeout = self._shape.api, _own_timeout(request)
            async with self._generations.admit(api, timeout, request.headers) as meter:
                try:
                    body: Any = await read_body(request, self._shape, self._generations.cluster)
                    if isinstance(body, PoolingBody):
                        work = self._pool(body, meter)
                    else:
                        work = self._answer(body, meter, send, scope.get(DIRECT_SEND, send))
                    ending = await unless_hung_up(work, receive)
                except ClientDisconnect:
                    return
        except Exception as error:
            if self._is_streaming:
                ending = encode_event(error_body(error)) + _DONE
            else:
                ending = error_response(error)
        with suppress(TimeoutError):  # a client that has stopped reading
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                if isinstance(ending, Response):
                    await ending(scope, receive, send)
                else:
                    await send({"type": "http.response.body", "body": ending})

    async def _answer(
        self, body: GenerationBody, meter: RequestMeter, send: Send, direct_send: Send
    ) -> Response | bytes:
        """Returns what is left to send: the whole response, or the end of the stream."""
        read = body.to_requests
        requests = await asyncio.to_thread(read) if body.is_slow_to_check else read()
        reply = body.reply(requests, self._generations.model, meter)
        generating = self._generations.generate(requests, meter)
        if not body.stream:
            return await _whole_response(reply, generating)
        quick = reply if isinstance(reply, QuickReply) else None
        async with generating as deltas:
            async for delta in deltas:
                events = quick.plain_event(delta) if quick and delta.is_plain else None
                if events is None:
                    word = partial(_events, reply, delta)
                    events = await word_without_stalling(count_entries(delta), word)
                if not self._is_streaming:
                    await send(
                        {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                    )
                    self._is_streaming = True
                # Middleware only watches for a response's start and end.
                await direct_send({"type": "http.response.body", "body": events, "more_body": True})
        return _DONE

    async def _pool(self, body: PoolingBody, meter: RequestMeter) -> Response | bytes:
        generations = self._generations
        read = partial(body.to_requests, generations.cluster.limits())
        requests = await asyncio.to_thread(read) if body.holds_batch else read()
        results = await generations.pool(requests, meter)
        return await word_without_stalling(
            len(results) * ENTRIES_PER_VECTOR,
            lambda: json_response(body.reply(results, generations.model, meter)),
        )


def _own_timeout(request: Request) -> float:
    with suppress(ValueError):
        if (seconds := float(request.headers.get(TIMEOUT_HEADER, math.inf))) > 0:
            return seconds
    raise InvalidRequest(f"{TIMEOUT_HEADER} must be a number of seconds above 0.", TIMEOUT_HEADER)


async def _whole_response(
    reply: Reply, generating: AbstractAsyncContextManager[AsyncIterator[Delta]]
) -> Response:
    received, entries = [], 0
    async with generating as deltas:
        async for delta in deltas:
            received.append(delta)
            entries += count_entries(delta)
    return await word_without_stalling(
        entries, lambda: json_response(reply.whole(whole_answers(received)))
    )


async def unless_hung_up(work: Coroutine[Any, Any, Result], receive: Receive) -> Result:
    async def hang_up() -> NoReturn:
        await receive()  # once the body has been read, the only message left is the disconnect
        raise ClientDisconnect

    return await first_to_end(work, hang_up())


def _events(reply: Reply, delta: Delta) -> bytes:
    return b"".join(map(encode_event, reply.events(delta)))
