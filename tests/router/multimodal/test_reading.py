"""Every URL here is the test's own server, by its address or by a name that a stub gives it."""

import asyncio
import base64
import os
import socket
import ssl
from urllib.parse import quote

import pytest
import trustme
from aiohttp import connector
from aiohttp.abc import AbstractResolver

from kvrelay.config.settings import RouterSettings
from kvrelay.errors import InvalidRequest, Overloaded
from kvrelay_router.core.media import MediaSource
from kvrelay_router.multimodal.fetch import download
from kvrelay_router.multimodal.fetch.addresses import AllowedHosts
from kvrelay_router.multimodal.fetch.reader import SourceReader
from tests.router.harness import until
from tests.router.multimodal.pictures import FILE, b64, file_server

pytestmark = pytest.mark.asyncio(loop_scope="module")


class ToLoopback(AbstractResolver):
    async def resolve(self, host, port=0, family=socket.AF_INET):
        found = {"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET}
        return [found | {"proto": 0, "flags": socket.AI_NUMERICHOST}]

    async def close(self):
        pass


async def read(*contents, taken=None, **flags):
    flags = {"allowed_media_hosts": ["open.test"], "max_media_mb": 2, **flags}
    reader = SourceReader(RouterSettings(**flags), ToLoopback())
    sources = [MediaSource("image", each, "image_data") for each in contents]
    return (await reader.read(sources, ([] if taken is None else taken).append))[0].data


async def refusal(*contents, **flags):
    with pytest.raises(InvalidRequest) as raised:
        await read(*contents, **flags)
    assert raised.value.param == "image_data"
    return raised.value.message


@pytest.mark.parametrize("size", [1000, 1001, 1002, 700_001])
async def test_base64_is_read_however_it_was_written(size):
    data = b"\xff\xd8\xff" + os.urandom(size)  # so it starts with a slash, as a JPEG's does
    wrapped = base64.encodebytes(data).decode()
    for text in [
        b64(data),
        b64(data).rstrip("="),
        base64.urlsafe_b64encode(data).decode(),
        wrapped,
        "data:text/plain;charset=utf-8;base64," + wrapped.replace("\n", "\r\n"),
        "DATA:;BASE64," + quote(b64(data), safe=""),
    ]:
        assert await read(text) == data


async def test_what_is_no_file_is_refused():
    for text, words in [
        ("", "empty"),
        ("abcde", "base64"),
        ("abc!", "base64"),
        ("ünïcödé\ud800", "base64"),
        ("data:image/png;base64", "comma"),
        ("data:image/png,abcd", "without base64"),
        ("http://", "valid URL"),
    ]:
        assert words in await refusal(text)


async def test_a_link_is_followed_to_its_file(files, monkeypatch):
    monkeypatch.setenv("http_proxy", files.url("proxy"))
    files.seen.clear()
    for path in ("file?sign=a%2Fb%7e", "zipped", "redirect?to=/file"):
        assert await read(files.url(path, "open.test")) == FILE
    assert files.seen[0].raw_path == "/file?sign=a%2Fb%7e"  # a proxy is sent the whole URL
    assert "Cookie" not in files.seen[-1].headers
    assert await read(files.url("file", "other.test"), allowed_media_hosts=["127.0.0.0/8"]) == FILE


@pytest.mark.parametrize("host", ["127.0.0.1", "inner.test", "open.test@inner.test"])
async def test_an_address_that_is_not_public_is_never_reached(files, host):
    files.seen.clear()
    assert "not public" in await refusal(files.url("file", host), allowed_media_hosts=None)
    assert "not public" in await refusal(
        files.url(f"redirect?to={files.url('file', host)}", "open.test")
    )
    assert [each.path for each in files.seen] == ["/redirect"]


async def test_a_password_goes_only_to_its_own_host(files):
    url = files.url(f"redirect?to={files.url('file', 'b.test')}", "me:secret@a.test")
    assert await read(url, allowed_media_hosts=["*.test"]) == FILE
    assert ["Authorization" in each.headers for each in files.seen[-2:]] == [True, False]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("missing", "HTTP 404"),
        ("cut", "cut off"),
        ("half-zipped", "cut off"),
        ("redirect", "more than 5 times"),
        ("redirect?to=file:///secret", "valid URL"),
        ("endless", "--max-media-mb"),
        ("zeros", "--max-media-mb"),
    ],
)
async def test_a_bad_download_is_refused_in_bounded_memory_and_repeats_nothing(files, path, words):
    taken = []
    message = await refusal(files.url(path, "me:secret@open.test"), taken=taken)
    assert words in message
    assert not any(each in message for each in ("secret", "private", "open.test"))
    assert sum(taken) <= 2 * 2**20


async def test_a_stalled_download_ends_at_its_limit_or_when_another_fails(files):
    stall = files.url("stall", "open.test")
    assert "--media-fetch-timeout" in await refusal(stall, media_fetch_timeout=0.05)
    assert "404" in await refusal(stall, files.url("missing", "open.test"))
    await until(lambda: not files.stalled)


async def test_a_link_is_not_blamed_for_waiting_behind_others(files, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOADS_AT_ONCE", 1)
    fetcher = download.Fetcher(AllowedHosts(["127.0.0.1"]), 0.3, None)

    def fetch(path):
        return asyncio.create_task(fetcher.fetch(files.url(path), "image_data", [].append))

    first = fetch("stall")
    await asyncio.sleep(0.05)
    second, third = fetch("stall"), fetch("file")
    results = await asyncio.gather(first, second, third, return_exceptions=True)
    assert list(map(type, results)) == [InvalidRequest, InvalidRequest, Overloaded]
    assert await fetch("file") == FILE


async def test_https_needs_a_trusted_certificate_for_the_links_host(monkeypatch):
    authority, serving = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("open.test").configure_cert(serving)
    async with file_server(serving) as files:
        right, wrong = (f"https://{name}.test:{files.port}/file" for name in ("open", "other"))
        assert "certificate" in await refusal(right)
        trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        monkeypatch.setattr(connector, "_SSL_CONTEXT_VERIFIED", trusting)
        assert await read(right) == FILE
        assert "certificate" in await refusal(wrong, allowed_media_hosts=["*.test"])
        assert "not public" in await refusal(right, allowed_media_hosts=None)
        assert len(files.seen) == 1


async def test_local_files_are_read_only_inside_an_allowed_folder(tmp_path):
    inside, outside = tmp_path / "open", tmp_path / "open-not"
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "a b.png").write_bytes(FILE)
    (inside / "client.png").symlink_to(outside / "a b.png")
    (inside / "large.png").write_bytes(bytes(2 * 2**20 + 1))
    os.mkfifo(inside / "pipe.png")
    allowed, file = {"allowed_media_folders": [str(inside)]}, inside / "a b.png"

    for name in (str(file), file.as_uri()):
        assert await read(name, **allowed) == FILE
        assert "--allowed-media-folders" in await refusal(name)
    ways_out = ["client.png", "../open-not/a b.png", "../open-not/missing.png"]
    (message,) = {await refusal(f"{inside}/{name}", **allowed) for name in ways_out}
    assert "may not read" in message
    for name, words in [("pipe", "regular"), ("large", "--max-media-mb"), ("no\0ne", "missing")]:
        assert words in await refusal(f"{inside}/{name}.png", **allowed)
