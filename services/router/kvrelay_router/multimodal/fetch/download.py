"""Downloads the files at callers' URLs. No error repeats a URL, or anything that a server sent."""

import asyncio
import socket
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from kvrelay.errors import Overloaded
from kvrelay_router.core.field_checks import invalid
from kvrelay_router.multimodal.fetch.addresses import AllowedHosts

MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 8192
MAX_DOWNLOADS_AT_ONCE = 64

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "kvrelay"}
_PIECE_BYTES = 2**20


class Fetcher:
    def __init__(
        self, hosts: AllowedHosts, seconds: float, resolver: AbstractResolver | None
    ) -> None:
        self._hosts = hosts
        self._seconds = seconds
        self._resolver = resolver
        self._slots = asyncio.Semaphore(MAX_DOWNLOADS_AT_ONCE)

    async def fetch(self, url: str, field: str, take: Callable[[int], None]) -> bytes:
        """`take` is told the size of each piece before it is kept, and raises to refuse it."""
        try:  # timed apart, so that no URL is blamed for the wait behind others
            async with asyncio.timeout(self._seconds):
                await self._slots.acquire()
        except TimeoutError:
            raise Overloaded("Too many files are being downloaded. Try again later.") from None
        try:
            async with asyncio.timeout(self._seconds):
                return await self._follow(url, field, take)
        except TimeoutError:
            complaint = f"took over {self._seconds:g} s to download (--media-fetch-timeout)"
        except aiohttp.ClientSSLError:
            complaint = "could not be downloaded: its server's certificate or TLS is not valid"
        except aiohttp.ClientConnectorError:
            complaint = "could not be downloaded: its host is unknown or cannot be reached"
        except ValueError:
            complaint = "is not a valid URL, or redirects to one that is not"
        except (aiohttp.ClientError, OSError, zlib.error):
            complaint = "could not be downloaded: its server's answer was broken or cut off"
        finally:
            self._slots.release()
        raise invalid(field, complaint)

    async def _follow(self, location: str, field: str, take: Callable[[int], None]) -> bytes:
        url = URL()
        for _ in range(MAX_REDIRECTS + 1):
            if len(location) > MAX_URL_CHARACTERS:
                raise invalid(field, f"may be a URL of at most {MAX_URL_CHARACTERS} characters")
            # As it is written if it can be, since escaping it anew would break a signed URL.
            url = url.join(URL(location, encoded=location.isascii() and " " not in location))
            if url.scheme not in ("http", "https") or not location.isprintable():
                raise ValueError
            async with self._get(url, field) as response:
                if response.status == 200:
                    return await _read(response, field, take)
                location = response.headers.get("Location", "")
                if response.status not in _REDIRECTS or not location:
                    raise invalid(field, f"could not be downloaded: HTTP {response.status}")
        raise invalid(field, f"redirects more than {MAX_REDIRECTS} times")

    @asynccontextmanager
    async def _get(self, url: URL, field: str) -> AsyncIterator[aiohttp.ClientResponse]:
        """On a connection of its own, so that no check or cookie carries over to another."""
        verdicts: list[bool] = []

        def open_socket(target: tuple[Any, ...]) -> socket.socket:
            # Here, and not on the name, which may resolve differently a moment later.
            family, kind, protocol, _, peer = target
            verdicts.append(self._hosts.allows(url.raw_host or "", peer[0]))
            if not verdicts[-1]:
                raise PermissionError
            return socket.socket(family, kind, protocol)

        connector = aiohttp.TCPConnector(resolver=self._resolver, socket_factory=open_socket)
        try:
            async with (
                aiohttp.ClientSession(
                    connector=connector,
                    timeout=aiohttp.ClientTimeout(),
                    auto_decompress=False,
                    trust_env=False,
                ) as session,
                session.get(url, headers=_HEADERS, allow_redirects=False) as response,
            ):
                yield response
        except aiohttp.ClientConnectorError:
            if verdicts and not any(verdicts):
                raise invalid(
                    field,
                    "leads to an address that is not public: send the file itself, or serve with "
                    "--allowed-media-hosts",
                ) from None
            raise


async def _read(response: aiohttp.ClientResponse, field: str, take: Callable[[int], None]) -> bytes:
    pieces: list[bytes] = []
    encoding = response.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise invalid(field, "came in a Content-Encoding other than gzip")
    # Object stores send what was stored compressed as it is, whatever they were asked.
    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS) if encoding == "gzip" else None
    async for received in response.content.iter_chunked(_PIECE_BYTES):
        if inflater is None:
            take(len(received))
            pieces.append(received)
            continue
        while not inflater.eof and (piece := inflater.decompress(received, _PIECE_BYTES)):
            take(len(piece))
            pieces.append(piece)
            received = inflater.unconsumed_tail
            await asyncio.sleep(0)
    if inflater and not inflater.eof:
        raise zlib.error
    return await asyncio.to_thread(b"".join, pieces)
