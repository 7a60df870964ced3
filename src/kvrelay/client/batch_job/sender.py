"""Sends a batch's requests, and tells a line's own failure from the server's.

The first is that line's result. The second stops the run and leaves the line for the next one.
"""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from kvrelay.client.batch_job.input_file import Request
from kvrelay.client.batch_job.output_file import Result
from kvrelay.client.http import (
    Disconnected,
    Endpoint,
    HttpSession,
    Reply,
    ServerError,
    Unreachable,
    Untrusted,
)
from kvrelay.errors import SetupError

_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 4.0
_MAX_FAULTS = 3  # a line that breaks the server each time must not hold up the batch for ever
_NOT_SERVING = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)


async def send_all(
    endpoint: Endpoint,
    requests: Iterator[Request],
    record: Callable[[Result], None],
    concurrency: int,
    retry_seconds: float,
) -> None:
    async with HttpSession(endpoint) as session:

        async def send_in_turn() -> None:
            for request in requests:
                record(await _send(session, endpoint, request, retry_seconds))

        await session.first_model()  # a wrong address or key fails now, not after retries
        senders = [asyncio.create_task(send_in_turn()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*senders)
        finally:
            for sender in senders:
                sender.cancel()
            await asyncio.gather(*senders, return_exceptions=True)


async def _send(
    session: HttpSession, endpoint: Endpoint, request: Request, retry_seconds: float
) -> Result:
    pause, faults = _FIRST_PAUSE_SECONDS, 0
    started = time.monotonic()
    down_since: float | None = None
    while True:
        outcome: Reply | ServerError
        try:
            outcome = await session.post(request.route, request.body)
        except ServerError as error:
            outcome = error
        status = outcome.status if isinstance(outcome, Reply) else None
        now = time.monotonic()

        if status == HTTPStatus.UNAUTHORIZED or isinstance(outcome, Untrusted):
            raise _stop(endpoint, outcome)
        if status in _NOT_SERVING or isinstance(outcome, Unreachable):
            down_since = down_since or now
            if now - down_since >= retry_seconds:
                raise _stop(endpoint, outcome)
        elif status == HTTPStatus.TOO_MANY_REQUESTS:  # busy, perhaps with this batch's other lines
            down_since = None
            if now - started >= endpoint.timeout:
                raise _stop(endpoint, outcome)
        else:
            faults += 1
            may_pass = status == HTTPStatus.INTERNAL_SERVER_ERROR or isinstance(
                outcome, Disconnected
            )
            if not may_pass or faults == _MAX_FAULTS:
                if may_pass:
                    await session.first_model()  # a proxy may be answering for a dead server
                return _result(request, outcome)
        await asyncio.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)


def _stop(endpoint: Endpoint, outcome: Reply | ServerError) -> SetupError:
    if isinstance(outcome, Reply):
        outcome = ServerError(f"HTTP {outcome.status}: {outcome.error_message}")
    return SetupError(f"{endpoint.url}: {str(outcome).rstrip('.')}. Run it again to resume.")


def _result(request: Request, outcome: Reply | ServerError) -> Result:
    if isinstance(outcome, ServerError):
        error = {"code": "request_failed", "message": str(outcome)}
        return Result(request.id, request.custom_id, error=error)
    response = {
        "status_code": outcome.status,
        "request_id": outcome.request_id or request.id,
        "body": outcome.body,
    }
    if outcome.status == HTTPStatus.OK:
        return Result(request.id, request.custom_id, response)
    error = {"code": f"http_{outcome.status}", "message": outcome.error_message}
    return Result(request.id, request.custom_id, response, error)
