"""Files made in memory."""

import struct
import zlib
from fractions import Fraction
from io import BytesIO
from pathlib import Path

import av
import numpy as np
from PIL import Image

PHOTOS = Path(__file__).parents[3] / "support" / "photos"


def noise(width=24, height=16, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def saved(image, name="PNG", **options):
    file = BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, name, **options
    )
    return file.getvalue()


def raw_png(width, height, depth, colour_type, rows, key=b""):
    """For the depths that Pillow does not write, and for headers that lie."""

    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)),
            chunk(b"tRNS", key) if key else b"",
            chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))),
            chunk(b"IEND", b""),
        ]
    )


def numbered_frame(number, width=64, height=48):
    """Grey noise with a bar that moves, so that no two frames are alike."""
    frame = noise(width, height) // 4
    frame[number % height : number % height + 4, : 8 + number % (width - 8)] = 255
    return frame


def film(name="mp4", codec="libx264", frames=60, size=(64, 48), rotation=0, sound=0, **options):
    """At 10 frames a second, with a key frame each 12, and `sound` seconds of silence."""
    file = BytesIO()
    with av.open(file, "w", format=name, container_options=options) as container:
        stream = container.add_stream(codec, rate=10)
        stream.width, stream.height = size
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.gop_size = 12
        stream.codec_context.thread_count = 1
        if codec == "libx265":
            stream.options = {"x265-params": "log-level=none"}
        if rotation:
            stream.set_display_rotation(rotation)
        if sound:
            track = container.add_stream("aac", rate=8000, layout="mono")
            quiet = np.zeros((1, 8000 * sound), np.float32)
            silence = av.AudioFrame.from_ndarray(quiet, "fltp", "mono")
            silence.sample_rate, silence.pts, silence.time_base = 8000, 0, Fraction(1, 8000)
            container.mux(track.encode(silence) + track.encode())
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered_frame(number, *size))))
        container.mux(stream.encode())
    return file.getvalue()
