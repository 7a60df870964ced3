"""The holder's side of a lease: pins pages under a ticket, and announces them as they complete."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from kvrelay.cache.names import content_name
from kvrelay.engine.assembly import LoadedEngine
from kvrelay.engine.loop import Observer
from kvrelay.errors import RequestError
from kvrelay.scheduler.sequence import Phase, Sequence
from kvrelay.transfer.shards import Shard
from kvrelay.transfer.transport import PullFailed
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import PageLenderServicer
from kvrelay.wire import HEARTBEAT_SECONDS

Context = grpc.aio.ServicerContext[Any, Any]

# A reader that says nothing for this long is frozen, and its pin is freed.
READER_SILENCE_SECONDS = 30.0
UNREAD_TICKET_SECONDS = 10.0


class Pin(Observer):
    """A sequence that only fills KV, and keeps its pages for one reader."""

    def __init__(self, sequence: Sequence, page_size: int) -> None:
        self.sequence = sequence
        self.ticket = secrets.token_hex(16)
        self.cached_tokens = 0
        self.leased = asyncio.Event()
        self.returned = asyncio.Event()
        self.on_admitted: Callable[[], None] = lambda: None
        self.on_progress: Callable[[], None] = lambda: None
        self.on_fall: Callable[[], None] = lambda: None
        self._page_size = page_size
        self._progressed = asyncio.Event()

    def admitted(self) -> None:
        self.cached_tokens = self.sequence.filled
        self._progressed.set()
        self.on_admitted()
        self.on_progress()

    def filled(self) -> None:
        self._progressed.set()
        self.on_progress()

    def retracted(self) -> None:
        """Pages that it has announced are now someone else's, so it cannot start again."""
        self.on_fall()
        self.leased.set()
        self.returned.set()

    def failed(self, error: RequestError) -> None:
        self.retracted()

    async def until_complete(self) -> None:
        while len(self.complete_pages()) * self._page_size < len(self.sequence.tokens):
            self._progressed.clear()
            await self._progressed.wait()

    async def until_returned(self, unread_seconds: float) -> None:
        """Raises `TimeoutError` if nobody leases it. Every wait of a lease has its own limit."""
        await asyncio.wait_for(self.leased.wait(), unread_seconds)
        await self.returned.wait()

    def complete_pages(self) -> list[int]:
        """The pages that no step will write to again: full ones, and in the end the last."""
        sequence = self.sequence
        if sequence.phase is not Phase.RUNNING:
            return []
        if sequence.filled == len(sequence.tokens):
            return sequence.pages.tolist()
        return sequence.pages[: sequence.filled // self._page_size].tolist()

    async def pages_from(self, first: int) -> list[int]:
        """The complete pages from `first` on. Empty if none comes within a heartbeat."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                while len(self.complete_pages()) <= first:
                    self._progressed.clear()
                    await self._progressed.wait()
        return self.complete_pages()[first:]


class Lender(PageLenderServicer):
    def __init__(self, engine: LoadedEngine, shards: list[Shard]) -> None:
        self._engine = engine
        self._shards = shards
        self._pins: dict[str, Pin] = {}

    @contextlib.contextmanager
    def offer(self, sequence: Sequence) -> Iterator[Pin]:
        """Queue `sequence`. On exit its work stops, and its pages become ordinary cache."""
        pin = Pin(sequence, self._engine.pool.page_size)
        self._engine.loop.submit(sequence, pin)
        self._pins[pin.ticket] = pin

        def fall() -> None:
            if self._pins.pop(pin.ticket, None):
                self._engine.loop.end(sequence)

        pin.on_fall = fall
        try:
            yield pin
        finally:
            fall()

    async def Lease(self, _: Any, context: Context) -> None:
        opening = (await _next_request(context) or pb.LeaseRequest()).open
        pin = await self._standing_pin(opening.ticket, context)
        if pin.leased.is_set():
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, "the ticket is already leased")
        pin.leased.set()
        try:
            held = pin.sequence
            if opening.content_name != content_name(held.root, held.tokens, held.media):
                await context.abort(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    "the ticket is for other tokens, other weights or another page format",
                )
            shards = [shard.description for shard in self._shards if opening.wants_shards]
            await context.write(pb.LeaseResponse(shards=shards))
            await self._answer_reader(pin, opening.first_page, context)
        finally:
            pin.returned.set()

    async def ReadPages(self, request: pb.ReadPagesRequest, context: Context) -> None:
        pin = await self._standing_pin(request.ticket, context)
        if request.rank >= len(self._shards) or not {*request.pages} <= {*pin.complete_pages()}:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "those pages are not on this lease")
        try:
            async for data in self._shards[request.rank].page_bytes(request):
                await self._standing_pin(request.ticket, context)  # or they may be another's now
                await context.write(pb.ReadPagesResponse(data=data))
        except PullFailed as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def _answer_reader(self, pin: Pin, announced: int, context: Context) -> None:
        while request := await _next_request(context):
            pages = await pin.pages_from(announced) if request.HasField("wait") else []
            announced += len(pages)
            await self._standing_pin(pin.ticket, context)
            if self._engine.loop.is_stalled:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "the holder's engine has stalled")
            await context.write(pb.LeaseResponse(pages=pages, cached_tokens=pin.cached_tokens))

    async def _standing_pin(self, ticket: str, context: Context) -> Pin:
        if ticket not in self._pins:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the ticket is unknown or has expired")
        return self._pins[ticket]


async def _next_request(context: Context) -> pb.LeaseRequest | None:
    try:
        async with asyncio.timeout(READER_SILENCE_SECONDS):
            request = await context.read()
    except TimeoutError:
        return None
    return request if isinstance(request, pb.LeaseRequest) else None
