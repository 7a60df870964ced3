"""From the sources that a prompt names to the bytes of their files."""

import asyncio
import re
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp.abc import AbstractResolver

from kvrelay.media.arrays import as_safetensors
from kvrelay.media.prompt import Attachment
from kvrelay.media.source import Source
from kvrelay.settings import RouterSettings
from kvrelay_router.field_checks import invalid
from kvrelay_router.media import inline
from kvrelay_router.media.addresses import AllowedHosts
from kvrelay_router.media.fetching import Fetcher
from kvrelay_router.media.folders import AllowedFolders

Take = Callable[[int], None]  # counts bytes, and raises to refuse them

_SCHEME = re.compile(r"\s{0,8}([A-Za-z][A-Za-z0-9+.-]{0,31}):")
_MAX_PATH_CHARACTERS = 4096
_INLINE_CHARACTERS = 2**17
_FILES_AT_ONCE = 4  # of one prompt, so that it cannot take every download's turn


class SourceReader:
    def __init__(self, settings: RouterSettings, resolver: AbstractResolver | None = None) -> None:
        hosts = AllowedHosts(settings.allowed_media_hosts or ())
        self._fetcher = Fetcher(hosts, settings.media_fetch_timeout, resolver)
        self._folders = AllowedFolders(settings.allowed_media_folders or ())
        self._most_bytes = settings.max_media_mb * 2**20

    async def read(self, sources: Sequence[Source], take: Take) -> list[Attachment]:
        """The first failure ends the other downloads."""
        total, turns = 0, asyncio.Semaphore(_FILES_AT_ONCE)

        def count(field: str, size: int) -> None:
            nonlocal total
            total += size
            if total > self._most_bytes:
                limit = f"{self._most_bytes} bytes (--max-media-mb)"
                raise invalid(field, f"takes the prompt's files over the limit of {limit}")
            take(size)

        async def attach(source: Source) -> Attachment:
            async with turns:
                data = await self._bytes_of(source, partial(count, source.field))
            if not data:
                raise invalid(source.field, "is empty")
            return Attachment(source.kind, data, source.field, source.is_processed)

        reads = [asyncio.create_task(attach(source)) for source in sources]
        try:
            return await asyncio.gather(*reads)
        finally:
            for each in reads:
                each.cancel()
            await asyncio.gather(*reads, return_exceptions=True)

    async def _bytes_of(self, source: Source, take: Take) -> bytes:
        content, field = source.content, source.field
        if isinstance(content, bytes):
            data = content
        elif not isinstance(content, str):
            data = await asyncio.to_thread(as_safetensors, content, field)
        elif (scheme := _scheme_of(content)) in ("http", "https"):
            return await self._fetcher.fetch(content.strip(), field, take)
        elif scheme in ("file", "path"):
            path = inline.path_of_file_url(content.strip(), field) if scheme == "file" else content
            data = await asyncio.to_thread(self._folders.read, path, field, self._most_bytes + 1)
        elif scheme in ("data", ""):
            decoder = inline.decode_data_url if scheme else inline.decode_base64
            decode = partial(decoder, content, field)
            is_short = len(content) <= _INLINE_CHARACTERS
            data = decode() if is_short else await asyncio.to_thread(decode)
        else:
            raise invalid(field, "must be an http, https, data or file URL, a path, or base64")
        take(len(data))
        return data


def _scheme_of(content: str) -> str:
    """Empty for base64, which may start with a slash as a path does, but holds no dot."""
    if scheme := _SCHEME.match(content):
        return scheme[1].lower()
    return "path" if len(content) <= _MAX_PATH_CHARACTERS and "." in content else ""
