"""Two pictures, and a server of files on loopback."""

import asyncio
import base64
import gzip
import io
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np
from aiohttp import web
from PIL import Image


def picture(seed, width=80, height=50):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=0)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


FIRST, SECOND = picture(1), picture(2, 40, 90)
FILE = png(FIRST)
FIRST_URL, SECOND_URL = (f"data:image/png;base64,{b64(png(each))}" for each in (FIRST, SECOND))


@dataclass
class FileServer:
    port: int = 0
    seen: list = field(default_factory=list)
    stalled: int = 0

    def url(self, path, host="127.0.0.1"):
        return f"http://{host}:{self.port}/{path}"

    async def handle(self, request):
        self.seen.append(request)
        zipped = {"Content-Encoding": "gzip"}
        match request.path[1:]:
            case "file":
                return web.Response(body=FILE, content_type="text/html")
            case "zipped":
                return web.Response(body=gzip.compress(FILE), headers=zipped)
            case "half-zipped":
                return web.Response(body=gzip.compress(FILE)[:500], headers=zipped)
            case "zeros":
                return web.Response(body=gzip.compress(bytes(2**25), 1), headers=zipped)
            case "redirect":
                location = request.query.get("to", "/redirect")
                return web.Response(status=302, headers={"Location": location, "Set-Cookie": "a=b"})
            case "endless" | "stall" | "cut" as name:
                return await self._stream(request, name)
        return web.Response(status=404, text="private words")

    async def _stream(self, request, name):
        response = web.StreamResponse(headers={"Content-Length": str(2**40)})
        await response.prepare(request)
        await response.write(FILE)
        while name == "endless":
            await response.write(bytes(2**16))
        if name == "stall":
            self.stalled += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.stalled -= 1
        request.transport.close()
        return response


@asynccontextmanager
async def file_server(tls=None):
    files = FileServer()
    runner = web.ServerRunner(web.Server(files.handle, handler_cancellation=True))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        files.port = runner.addresses[0][1]
        yield files
    finally:
        await runner.cleanup()
