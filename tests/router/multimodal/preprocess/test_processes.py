"""Real decoding processes, which crash, hang and run out of memory."""

import asyncio
import itertools
import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import pytest_asyncio
from PIL import Image

from kvrelay.errors import InvalidRequest, SetupError, Unavailable
from kvrelay_router.core.media import MediaFile
from kvrelay_router.multimodal.limits import MIB, MediaLimits
from kvrelay_router.multimodal.pool import MediaPool
from kvrelay_router.multimodal.registry import media_support
from tests.router.multimodal.preprocess.files import noise, raw_png, saved
from tests.support.preparing import media_pool, prepare_here, prepare_in

pytestmark = pytest.mark.asyncio(loop_scope="module")

IMAGE_TOKEN = 49190
SMALL = saved(noise())
SALTS = (str(number).encode() for number in itertools.count())  # so that nothing is cached


@pytest.fixture(scope="module")
def large():
    return saved(Image.new("L", (4000, 4000)), compress_level=1)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pool(small_tiles):
    pool = media_pool(small_tiles, MediaLimits(memory_bytes=500 * MIB))
    await pool.start()
    yield pool
    last = forker(pool)
    await until(lambda: not last.children())
    await pool.close()
    assert not last.is_running()


def forker(pool):
    return psutil.Process(pool._processes._forker.process.pid)


def prepare(pool, data):
    attachments = [MediaFile("image", data, "image_data")]
    return asyncio.create_task(prepare_in(pool, [1, IMAGE_TOKEN], attachments, salt=next(SALTS)))


async def until(condition):
    async with asyncio.timeout(30):
        while not (result := condition()):  # noqa: ASYNC110 (other processes set no events)
            await asyncio.sleep(0.002)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def frozen_job(pool, data):
    """A request, and its process, which has been stopped in the middle of the file."""
    parent = forker(pool)
    await until(lambda: not parent.children())
    request = prepare(pool, data)
    (child,) = await until(parent.children)
    await until(lambda: child.memory_info().vms > parent.memory_info().vms + 8 * MIB)
    child.suspend()
    return request, child


@pytest.mark.slow
async def test_a_process_gives_the_same_bytes_as_this_one(pool, small_tiles):
    prompt = [1, IMAGE_TOKEN], [MediaFile("image", SMALL, "image_data")]
    assert await prepare_in(pool, *prompt) == prepare_here(small_tiles, *prompt)


async def test_a_crash_fails_only_its_request(pool, large):
    request, child = await frozen_job(pool, large)
    assert child.num_threads() == 1
    assert child.nice() > os.nice(0)
    beside, behind = prepare(pool, large), prepare(pool, SMALL)
    await until(lambda: len(forker(pool).children()) == 2)
    child.kill()
    with pytest.raises(Unavailable, match=r"image_data: .* died"):
        await request
    assert (await beside).media.tensors
    assert (await behind).media.tensors


async def test_a_hung_process_is_killed_at_the_time_limit(pool, large, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pool._processes, "_limits", replace(pool.limits, timeout=2))
        request, child = await frozen_job(pool, large)
        assert (await prepare(pool, SMALL)).media.tensors
        with pytest.raises(InvalidRequest, match=r"image_data: .* limit of 2 seconds"):
            await request
    await until(lambda: not child.is_running())


async def test_a_cancelled_request_frees_its_process(pool, large):
    descriptors = psutil.Process().num_fds()
    for _ in range(pool.limits.processes + 1):
        request, child = await frozen_job(pool, large)
        request.cancel()
        await until(lambda child=child: not child.is_running())
    assert (await prepare(pool, SMALL)).media.tensors
    await until(lambda: psutil.Process().num_fds() <= descriptors)


async def test_memory_is_limited(pool):
    data = raw_png(8000, 8000, 1, 0, [bytes(1000)] * 8000, key=b"\0\0")
    with pytest.raises(InvalidRequest, match=f"limit of {500 * MIB} bytes of memory"):
        await prepare(pool, data)
    assert (await prepare(pool, SMALL)).media.tensors


@pytest.mark.slow
async def test_a_dead_forker_is_replaced(pool, large):
    request, child = await frozen_job(pool, large)
    forker(pool).kill()
    with pytest.raises(Unavailable):
        await request
    await until(lambda: has_ended(child))
    assert (await prepare(pool, SMALL)).media.tensors


@pytest.mark.slow
async def test_a_frozen_forker_is_replaced(pool, monkeypatch):
    forker(pool).suspend()
    with monkeypatch.context() as patch:
        patch.setattr(pool._processes, "_limits", replace(pool.limits, timeout=0.1))
        with pytest.raises(Unavailable):
            await prepare(pool, SMALL)
    assert (await prepare(pool, SMALL)).media.tensors


@pytest.mark.slow
async def test_a_folder_without_a_processor_is_refused_at_the_start(smolvlm, tiny_model):
    pool = MediaPool(tiny_model, media_support(smolvlm), MediaLimits(), False, smolvlm)
    with pytest.raises(SetupError, match="image processor could not be loaded"):
        await pool.start()
    await pool.close()


ROUTER = """
import asyncio, sys
from pathlib import Path
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.pool import MediaPool
from kvrelay_router.multimodal.registry import media_support

async def main(folder):
    pool = MediaPool(folder, media_support(folder), MediaLimits(), False, None)
    await pool.start()
    print({"torch", "PIL", "av", "transformers"} & set(sys.modules), flush=True)
    sys.stdin.read()

asyncio.run(main(Path(sys.argv[1])))
"""


@pytest.mark.slow
async def test_the_router_loads_no_decoder_and_takes_the_forker_with_it(small_tiles):
    router = await asyncio.create_subprocess_exec(
        sys.executable, "-c", ROUTER, small_tiles, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        assert await router.stdout.readline() == b"set()\n"
        (child,) = psutil.Process(router.pid).children()
    finally:
        router.kill()
        await router.wait()
    await until(lambda: has_ended(child))
