"""`X-Request-Id`: the caller's name for a call, or else a new one, on every response."""

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Scope, Send

from kvrelay_router.core.request import MAX_ID_CHARACTERS, new_request_id
from kvrelay_router.serving.access_log import ID_HEADER


def with_request_id(scope: Scope, send: Send) -> Send:
    """Puts the id among the request's headers, and returns a `send` that adds it to the reply."""
    headers = MutableHeaders(scope=scope)
    given = headers.get(ID_HEADER, "")
    is_usable = 0 < len(given) <= MAX_ID_CHARACTERS and given.isascii() and given.isprintable()
    headers[ID_HEADER] = call_id = given if is_usable else new_request_id()
    header = ID_HEADER.encode(), call_id.encode()

    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), header]}
        await send(message)

    return send_with_id
