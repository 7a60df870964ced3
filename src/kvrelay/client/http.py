"""The HTTP client of the command-line tools, for any OpenAI-compatible server.

Whatever goes wrong becomes a one-line `ServerError`.
"""

import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import orjson
from aiohttp.http_exceptions import HttpProcessingError

from kvrelay.errors import SetupError
from kvrelay.security.certificates import demand_certificate, read_certificates, read_identity

_QUERY_SECONDS = 10.0
_MAX_REPLY_BYTES = 16 << 20
_MAX_POST_REPLY_BYTES = 128 << 20  # thousands of embeddings
_MAX_MESSAGE_LENGTH = 300


class ServerError(Exception):
    """A call failed. The message is one line that is safe to print."""

    def __init__(self, message: str) -> None:
        printable = "".join(c if c.isprintable() else " " for c in message[:_MAX_MESSAGE_LENGTH])
        super().__init__(" ".join(printable.split()))


class Unreachable(ServerError):
    """No connection could be made."""


class Disconnected(ServerError):
    """The connection broke before the answer ended."""


class Untrusted(ServerError):
    """The server's certificate was refused."""


def root_url(text: str) -> str:
    """`host:port`, `http://host:port/` and `http://host:port/v1` all name the same server."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    except ValueError:
        pass
    raise SetupError(f"--url {text!r} is not an HTTP address. Give one like http://127.0.0.1:30000")


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600.0  # seconds for one whole streamed answer
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", root_url(self.url))
        if self.api_key and not self.api_key.isprintable():
            raise SetupError("--api-key holds a control character. Give the key alone.")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise SetupError("--tls-cert and --tls-key go together: give both.")

    def tls_context(self) -> ssl.SSLContext | None:
        """None where the defaults will do."""
        if not (self.url.startswith("https:") and (self.tls_ca or self.tls_cert)):
            return None
        if self.tls_cert and self.tls_key:
            own = read_identity(self.tls_cert, self.tls_key, ("--tls-cert", "--tls-key"))
            context = own.context(ssl.PROTOCOL_TLS_CLIENT)
        else:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.tls_ca:
            demand_certificate(context, read_certificates("--tls-ca", self.tls_ca))
        else:
            context.load_default_certs()
        return context


@dataclass(frozen=True)
class Reply:
    status: int
    request_id: str | None
    body: dict[str, Any] | None  # None for an error that is not JSON, such as a proxy's
    error_message: str = ""


class HttpSession:
    """Calls to one endpoint, for the duration of an `async with`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        headers = {"Content-Type": "application/json"}
        if endpoint.api_key:
            headers["Authorization"] = f"Bearer {endpoint.api_key}"
        # A socket for each call: a server may close an idle one just as it is reused, which would
        # count as its failure. Callers bound the number of calls in flight.
        connector = aiohttp.TCPConnector(
            limit=0, force_close=True, ssl=endpoint.tls_context() or True
        )
        self._session = aiohttp.ClientSession(connector=connector, headers=headers)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> dict[str, Any]:
        async with self._call("GET", path, None, _QUERY_SECONDS) as response:
            return _parse_object(await _read_bounded(response))

    async def post(self, path: str, body: bytes) -> Reply:
        """The whole reply, whatever its status."""
        async with self._request("POST", path, body, self._endpoint.timeout) as response:
            data = await _read_bounded(response, _MAX_POST_REPLY_BYTES)
        request_id = response.headers.get("X-Request-Id")
        if response.status == 200:
            return Reply(200, request_id, _parse_object(data))
        try:
            error = _parse_object(data)
        except ServerError:
            error = None
        return Reply(response.status, request_id, error, _error_message(data))

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """The server-sent events of a POST, up to `[DONE]`."""
        async with self._call("POST", path, orjson.dumps(body), self._endpoint.timeout) as response:
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                data = line[5:].strip()
                if data == b"[DONE]":
                    return
                event = _parse_object(data)
                if event.get("error"):
                    raise ServerError(f"error in the stream: {_error_message(data)}")
                yield event
        raise ServerError("the stream ended without [DONE]")

    async def first_model(self) -> str:
        """The name of the served model. As a tool's first call, it fails with a `SetupError`."""
        url = self._endpoint.url
        try:
            return str((await self.get("/v1/models"))["data"][0]["id"])
        except ServerError as error:
            raise first_call_failed(f"{url}/v1/models", error) from None
        except (LookupError, TypeError):
            raise SetupError(f"{url}/v1/models lists no model. Name one with --model.") from None

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: bytes | None, seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._request(method, path, body, seconds) as response:
            if response.status != 200:
                message = _error_message(await _read_bounded(response)) or response.reason
                raise ServerError(f"HTTP {response.status}: {message}")
            yield response

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: bytes | None, seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._endpoint.url + path
        timeout = aiohttp.ClientTimeout(total=seconds)
        try:
            async with self._session.request(method, url, data=body, timeout=timeout) as response:
                yield response
        except TimeoutError:
            raise ServerError(f"no complete answer within {seconds:g} s") from None
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", "not valid")
            raise Untrusted(f"its certificate is refused: {reason}") from None
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(f"cannot connect: {_reason(error.os_error)}") from None
        except (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError):
            raise Disconnected("the connection broke before the answer ended") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise ServerError(f"not a readable HTTP answer ({type(error).__name__})") from None


def first_call_failed(url: str, error: ServerError) -> SetupError:
    if isinstance(error, Untrusted):
        return SetupError(f"{url}: {str(error).rstrip('.')}. Check --url and --tls-ca.")
    if isinstance(error, Unreachable):
        return SetupError(f"{url}: {error}. Start a server with 'kvrelay serve', or set --url.")
    return SetupError(f"{url}: {str(error).rstrip('.')}. Check --url and --api-key.")


def _reason(error: OSError) -> str:
    # asyncio reports a refusal as "Connect call failed", which hides the cause.
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return error.strerror or str(error)


async def _read_bounded(response: aiohttp.ClientResponse, limit: int = _MAX_REPLY_BYTES) -> bytes:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > limit:
            raise ServerError(f"the reply is over {limit >> 20} MiB")
    return bytes(body)


def _parse_object(data: bytes) -> dict[str, Any]:
    try:
        parsed = orjson.loads(data)
    except orjson.JSONDecodeError:
        parsed = None
    if not isinstance(parsed, dict):
        raise ServerError(f"not a JSON object: {data[:60].decode(errors='replace')}")
    return parsed


def _error_message(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["error"]["message"])
    except (orjson.JSONDecodeError, LookupError, TypeError):
        return body[:_MAX_MESSAGE_LENGTH].decode(errors="replace")
