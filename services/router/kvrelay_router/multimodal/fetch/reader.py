"""From the sources that a prompt names to the bytes of their files."""

import asyncio
import re
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp.abc import AbstractResolver

from kvrelay.config.settings import RouterSettings
from kvrelay.core.media_arrays import as_safetensors
from kvrelay_router.core.field_checks import check_size, invalid
from kvrelay_router.core.media import MediaFile, MediaSource
from kvrelay_router.multimodal.fetch import inline
from kvrelay_router.multimodal.fetch.addresses import AllowedHosts
from kvrelay_router.multimodal.fetch.download import Fetcher
from kvrelay_router.multimodal.fetch.folders import AllowedFolders
from kvrelay_router.runtime.offload import offload
from kvrelay_router.runtime.request_memory import reading_seconds

Take = Callable[[int], None]  # counts bytes, and raises to refuse them

MAX_LINK_CHARACTERS = 2**16

_SCHEME = re.compile(r"\s{0,8}([A-Za-z][A-Za-z0-9+.-]{0,31}):")
_MAX_PATH_CHARACTERS = 4096
_BASE64_SECONDS_PER_CHARACTER = 1e-8
_FILES_AT_ONCE = 4  # of one prompt, so that it cannot take every download slot


class SourceReader:
    def __init__(self, settings: RouterSettings, resolver: AbstractResolver | None = None) -> None:
        hosts = AllowedHosts(settings.allowed_media_hosts or ())
        self._fetcher = Fetcher(hosts, settings.media_fetch_timeout, resolver)
        self._folders = AllowedFolders(settings.allowed_media_folders or ())
        self._max_bytes = settings.max_media_mb * 2**20

    async def read(self, sources: Sequence[MediaSource], take: Take) -> list[MediaFile]:
        """The first failure ends the other downloads."""
        total, slots = 0, asyncio.Semaphore(_FILES_AT_ONCE)

        def count(field: str, size: int) -> None:
            nonlocal total
            total += size
            if total > self._max_bytes:
                limit = f"{self._max_bytes} bytes (--max-media-mb)"
                raise invalid(field, f"takes the prompt's files over the limit of {limit}")
            take(size)

        async def attach(source: MediaSource) -> MediaFile:
            async with slots:
                data = await self._bytes_of(source, partial(count, source.field))
            if not data:
                raise invalid(source.field, "is empty")
            return MediaFile(source.kind, data, source.field, source.is_processed)

        reads = [asyncio.create_task(attach(source)) for source in sources]
        try:
            return await asyncio.gather(*reads)
        finally:
            for each in reads:
                each.cancel()
            await asyncio.gather(*reads, return_exceptions=True)

    async def _bytes_of(self, source: MediaSource, take: Take) -> bytes:
        content, field = source.content, source.field
        if isinstance(content, bytes):
            data = content
        elif not isinstance(content, str):
            data = await offload(partial(as_safetensors, content, field), reading_seconds())
        elif (scheme := _scheme_of(content)) in ("http", "https"):
            return await self._fetcher.fetch(_checked_url(content, field), field, take)
        elif scheme in ("file", "path"):
            path = (
                inline.path_of_file_url(_checked_url(content, field), field)
                if scheme == "file"
                else content
            )
            data = await asyncio.to_thread(self._folders.read, path, field, self._max_bytes + 1)
        elif scheme in ("data", ""):
            decoder = inline.decode_data_url if scheme else inline.decode_base64
            decode = partial(decoder, content, field)
            data = await offload(decode, len(content) * _BASE64_SECONDS_PER_CHARACTER)
        else:
            raise invalid(field, "must be an http, https, data or file URL, a path, or base64")
        take(len(data))
        return data


def _checked_url(content: str, field: str) -> str:
    """It is parsed on the event loop."""
    check_size(field, content, MAX_LINK_CHARACTERS, "characters in a link")
    return content.strip()


def _scheme_of(content: str) -> str:
    """Empty for base64, which may start with a slash as a path does, but holds no dot."""
    if scheme := _SCHEME.match(content):
        return scheme[1].lower()
    return "path" if len(content) <= _MAX_PATH_CHARACTERS and "." in content else ""
