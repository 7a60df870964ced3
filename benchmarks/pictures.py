"""Time to the first token about a picture, beside transformers, and what a picture does to text."""

import argparse
import asyncio
import base64
import io
import signal
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.servers import describe_machine, kvrelay_server, running
from kvrelay.client.http import Endpoint, HttpSession
from kvrelay.config.hub import model_folder
from kvrelay.errors import SetupError

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PHOTO = Path(__file__).parents[1] / "tests" / "support" / "photos" / "coffee.jpg"
_QUESTIONS = "What does this picture show?", "Which colours do you see in it?"
_LARGE = 6000, 4000

FirstToken = Callable[[bytes, str], float]  # seconds, from a file and a question


def jpeg(photo: Path, variant: int, size: tuple[int, int] | None = None) -> bytes:
    """Each variant has other pixels, and the same shape."""
    picture, file = Image.open(photo).convert("RGB").rotate(variant), io.BytesIO()
    picture.resize(size or picture.size).save(file, "JPEG", quality=90)
    return file.getvalue()


def in_transformers(model_name: str, dtype: torch.dtype) -> FirstToken:
    library: Any = transformers
    folder = model_folder(model_name)
    processor = library.AutoProcessor.from_pretrained(folder)
    model = library.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)

    def first_token(file: bytes, question: str) -> float:
        began = time.perf_counter()
        content = [{"type": "image"}, {"type": "text", "text": question}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return time.perf_counter() - began

    return first_token


async def first_token_at(url: str, file: bytes, question: str) -> float:
    began = time.perf_counter()
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "stream": True}
    async with HttpSession(Endpoint(url)) as connection:
        async for _ in connection.stream("/v1/chat/completions", body):
            pass
    return time.perf_counter() - began


async def gaps_beside(url: str, file: bytes) -> tuple[list[float], list[float]]:
    """A text stream's gaps before a picture is sent, and until it is answered."""
    body = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    before, times = 100, list[float]()
    async with HttpSession(Endpoint(url)) as connection, asyncio.TaskGroup() as tasks:
        workers, picture = await _worker_states(connection), None
        async for _ in connection.stream("/v1/completions", body):
            times.append(time.perf_counter())
            if len(times) == before:
                picture = tasks.create_task(first_token_at(url, file, _QUESTIONS[0]))
            if picture and picture.done():
                break
        if await _worker_states(connection) != workers:
            raise SetupError("A worker went down while the picture was processed.")
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return gaps[: before - 1], gaps[before - 1 :]


async def _worker_states(connection: HttpSession) -> list[tuple[str, str]]:
    workers = (await connection.get("/workers"))["workers"]
    return [(worker["id"], worker["state"]) for worker in workers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--photo", type=Path, default=_PHOTO)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the server would outlive it
    peers = {
        f"transformers, {name}": in_transformers(args.model, getattr(torch, name))
        for name in ("bfloat16", "float32")
    }
    seconds: dict[str, list[float]] = {name: [] for name in ("new", "repeated", *peers)}
    with running(kvrelay_server(args.model, [])) as server:
        for variant in range(1 + args.repeats):  # the first is a warm-up
            file = jpeg(args.photo, variant)
            for name, question in zip(("new", "repeated"), _QUESTIONS, strict=True):
                seconds[name].append(asyncio.run(first_token_at(server.url, file, question)))
            for name, first_token in peers.items():
                seconds[name].append(first_token(file, _QUESTIONS[0]))
        quiet, busy = asyncio.run(gaps_beside(server.url, jpeg(args.photo, 0, _LARGE)))

    medians = {name: statistics.median(values[1:]) for name, values in seconds.items()}
    for name, (_, *values) in seconds.items():
        print(f"{name}: {medians[name]:.3f} s ({min(values):.3f}-{max(values):.3f})")
    best = min(medians[name] for name in peers)
    for name, target in (("new", 1), ("repeated", 5)):
        print(f"lead on a {name} picture: {best / medians[name]:.2f}x (target {target}x)")
    for name, gaps in (("alone", quiet), (f"beside a large picture, for {sum(busy):.1f} s", busy)):
        middle, longest = 1000 * statistics.median(gaps), 1000 * max(gaps)
        print(f"a text stream's gaps {name}: median {middle:.0f} ms, longest {longest:.0f} ms")
    print(describe_machine())


if __name__ == "__main__":
    main()
