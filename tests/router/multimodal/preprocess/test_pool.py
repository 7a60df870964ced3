"""From attachments to a prompt, against transformers' whole processor."""

import asyncio
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save
from transformers import AutoProcessor

from kvrelay.core.media_layout import media_digest
from kvrelay.core.media_tensors import pack, unpack
from kvrelay.errors import InvalidRequest, Overloaded
from kvrelay_router.core.media import MediaFile
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.registry import media_support
from tests.router.multimodal.preprocess.files import PHOTOS, noise, saved
from tests.support.preparing import media_pool, pool_here, prepare_in

WIDE, SQUARE = noise(40, 12), noise(20, 20)
TWO = "User:<image><image> Which is\nlarger?"
ONE = "User:<image>What is it?"


def attached(*images):
    files = [image if isinstance(image, bytes) else saved(image) for image in images]
    return [MediaFile("image", data, f"image_data[{at}]") for at, data in enumerate(files)]


def ready_made(tensors):
    return [MediaFile("image", save(dict(tensors)), "image_data", is_processed=True)]


def assert_same(prompt, expected, processor):
    """Tokens, the places that take rows, and each image's tiles."""
    assert prompt.tokens == expected.input_ids[0].tolist()
    runs = prompt.media.layout.runs
    places = [at for run in runs for at in range(run.start, run.stop)]
    assert places == (expected.input_ids[0] == processor.image_token_id).nonzero()[:, 0].tolist()
    pixels = {name: unpack(data)["pixel_values"] for name, data in prompt.media.tensors.items()}
    tiles = [pixels[run.digest][run.row // processor.image_seq_len] for run in runs]
    assert torch.equal(torch.stack(tiles), expected.pixel_values[0])
    assert all(media_digest(data) == name for name, data in prompt.media.tensors.items())


@pytest.fixture(scope="module")
def whole(small_tiles):
    return AutoProcessor.from_pretrained(small_tiles, backend="pil")


@pytest.fixture(scope="module")
def both(whole):
    images = [Image.fromarray(WIDE), Image.fromarray(SQUARE)]
    return whole(text=TWO, images=images, return_tensors="pt")


@pytest.fixture(scope="module")
def loaded(small_tiles):
    return pool_here(small_tiles)._processes


@pytest.fixture
def jobs(loaded):
    loaded.seen.clear()
    return loaded.seen


@pytest.fixture
def prepare(small_tiles, loaded, whole, jobs):
    @cache
    def pool_with(limits):
        pool = media_pool(small_tiles, limits)
        pool._processes = loaded
        return pool

    async def prepare(prompt, attachments, options=None, limits=None, **more):
        pool = pool_with(MediaLimits(**limits or {}))
        await pool.start()
        tokens = whole.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return await prepare_in(pool, tokens, attachments, options, **more)

    return prepare


def test_only_some_models_take_media(smolvlm, tiny_model):
    assert media_support(smolvlm).placeholders == {"image": "<image>"}
    assert media_support(tiny_model) is None


async def test_smolvlm_gets_what_its_processor_gives_in_a_quarter_of_the_bytes(smolvlm, processor):
    pool = pool_here(smolvlm)
    await pool.start()
    photo = PHOTOS / "cat.jpg"
    prompt = await prepare_in(pool, processor.tokenizer.encode(ONE), attached(photo.read_bytes()))
    expected = processor(text=ONE, images=[Image.open(photo)], return_tensors="pt")
    assert_same(prompt, expected, processor)
    assert sum(map(len, prompt.media.tensors.values())) < expected.pixel_values.nbytes / 3.99


async def test_placeholders_are_expanded_and_expanded_ones_are_kept(prepare, whole, both):
    for prompt in (TWO, both.input_ids[0].tolist()):
        assert_same(await prepare(prompt, attached(WIDE, SQUARE)), both, whole)


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (3, 90), (90, 1)])
async def test_tiny_and_thin_pictures(prepare, whole, shape):
    image = noise(*shape)
    expected = whole(text=ONE, images=[Image.fromarray(image)], return_tensors="pt")
    assert_same(await prepare(ONE, attached(image)), expected, whole)


async def test_ids_expanded_for_other_pictures_are_refused(prepare, both):
    ids = both.input_ids[0].tolist()
    with pytest.raises(InvalidRequest, match=r"image_data\[0\]: the expanded placeholder"):
        await prepare(ids, attached(SQUARE, WIDE))
    with pytest.raises(InvalidRequest, match=r"32 image placeholder.* or 24 in all"):
        await prepare(ids, attached(WIDE, WIDE))


@pytest.mark.parametrize(
    ("prompt", "count", "more", "words"),
    [
        ("none", 1, {}, r"0 image placeholder\(s\) for 1"),
        (ONE, 2, {}, r"1 image placeholder\(s\) for 2"),
        (ONE, 0, {}, r"1 image placeholder\(s\) for 0"),
        (ONE * 2, 1, {}, r"2 image placeholder\(s\) for 1"),
        (TWO, 2, {"limits": {"max_items": 1}}, r"image_data\[1\]: .* limit of 1 images"),
        (ONE, 1, {"limits": {"max_bytes": 99}}, r"image_data\[0\]: .* limit of 99"),
        (ONE, 1, {"max_tokens": 3}, "context length of 3"),
        (ONE, 1, {"options": {"fps": 1}}, "'fps' is not a media option"),
    ],
)
async def test_refusals_that_need_no_decoding(prepare, jobs, prompt, count, more, words):
    with pytest.raises(InvalidRequest, match=words):
        await prepare(prompt, attached(*[WIDE] * count), **more)
    assert not jobs


async def test_a_kind_that_the_model_lacks_is_refused(prepare):
    with pytest.raises(InvalidRequest, match="video_data: this model takes no video"):
        await prepare("hi", [MediaFile("video", b"", "video_data")])


@pytest.mark.parametrize("more", [{"max_tokens": 50}, {"limits": {"max_prepared_bytes": 12_000}}])
async def test_work_stops_once_a_prompt_is_too_large(prepare, jobs, more):
    images = attached(*(noise(20, 20, seed) for seed in range(20)))
    with pytest.raises(InvalidRequest, match=r"context length of 50|limit of 12000 bytes"):
        await prepare("<image>" * 20, images, **more)
    assert len(jobs) <= 6


async def test_the_context_length_is_exact(prepare, both):
    ids = both.input_ids[0].tolist()
    for prompt in (TWO, ids):
        await prepare(prompt, attached(WIDE, SQUARE), max_tokens=len(ids))
        with pytest.raises(InvalidRequest, match=f"at least {len(ids)} tokens"):
            await prepare(prompt, attached(WIDE, SQUARE), max_tokens=len(ids) - 1)


async def test_a_bad_file_is_named(prepare):
    with pytest.raises(InvalidRequest, match=r"^image_data\[1\]: this is not an image") as caught:
        await prepare(TWO, attached(WIDE, b"<html>"))
    assert caught.value.param == "image_data[1]"


async def test_a_digest_follows_the_picture_and_not_the_file(prepare):
    async def digest(image):
        (name,) = (await prepare(ONE, attached(image))).media.tensors
        return name

    exif = Image.Exif()
    exif[0x0112] = 6
    files = [saved(WIDE, "BMP"), saved(WIDE, "TIFF"), saved(np.rot90(WIDE), exif=exif)]
    assert {await digest(file) for file in files} == {await digest(WIDE)}
    others = [WIDE, WIDE.reshape(12 * 2, 20, 3), WIDE.reshape(10, 48, 3)]
    for seed in (1, 2):
        image = Image.fromarray(WIDE[..., 0])
        image.putpalette(noise(256, 1, seed).tobytes())
        others.append(image)
    assert len({await digest(image) for image in others}) == len(others)


def test_packed_bytes_cover_shape_and_not_order():
    a, b = torch.arange(6.0), torch.arange(4)
    assert pack({"a": a, "b": b}) == pack({"b": b, "a": a})
    assert pack({"a": a.view(2, 3)}) != pack({"a": a.view(3, 2)})
    with pytest.raises(InvalidRequest, match="damaged"):
        unpack(pack({"a": a})[:-1])


async def test_a_file_is_decoded_once_for_each_tenant(prepare, jobs):
    first = await prepare(ONE, attached(WIDE), salt=b"a")
    assert (
        await prepare("Again:<image>", attached(WIDE), salt=b"a")
    ).media.tensors == first.media.tensors
    assert len(jobs) == 1
    await prepare(ONE, attached(WIDE), salt=b"b")
    assert len(jobs) == 2


async def test_the_file_used_longest_ago_is_forgotten(prepare, jobs):
    decoded = []
    for seed in (0, 1, 0, 2, 0, 1):  # there is room for two
        await prepare(ONE, attached(noise(20, 20, seed)), limits={"cache_bytes": 22_000})
        decoded.append(len(jobs))
    assert decoded == [1, 2, 2, 3, 3, 4]


async def test_the_queue_is_bounded(prepare):
    calls = [prepare(ONE, attached(WIDE), limits={"max_queued": 2}) for _ in range(3)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert [isinstance(result, Overloaded) for result in results] == [False, False, True]
    await prepare(ONE, attached(WIDE), limits={"max_queued": 2})


async def test_a_processors_output_stands_for_its_pictures(prepare, whole, both):
    images = [[Image.fromarray(WIDE), Image.fromarray(SQUARE)]]
    output = whole.image_processor(images, return_row_col_info=True, return_tensors="pt")
    only_images = {name: torch.as_tensor(value) for name, value in output.items()}
    for tensors in (both, only_images):
        for prompt in (TWO, both.input_ids[0].tolist()):
            assert_same(await prepare(prompt, ready_made(tensors)), both, whole)
    with pytest.raises(InvalidRequest, match=r"1 image placeholder\(s\) for 2"):
        await prepare(ONE, ready_made(both))


TILE = torch.zeros(1, 1, 3, 16, 16)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"pixels": TILE}, "has no pixel_values"),
        ({"pixel_values": TILE[0]}, r"must have \[1, n, 3, 16, 16\]"),
        ({"pixel_values": TILE[:, :0]}, "has shape"),
        ({"pixel_values": TILE.long()}, "must hold floats"),
        ({"pixel_values": TILE / 0}, "not finite"),
        ({"pixel_values": TILE.double() + 1e300}, "not finite"),
        ({"pixel_values": TILE.to(torch.float8_e5m2)}, "not supported"),
        ({"pixel_values": TILE.repeat(1, 3, 1, 1, 1)}, "needs input_ids"),
        ({"pixel_values": TILE, "pixel_attention_mask": torch.zeros(1)}, "padding"),
        (
            {"pixel_values": TILE, "rows": torch.tensor([[2**40]]), "cols": torch.tensor([[9]])},
            "do not describe",
        ),
    ],
)
async def test_ready_made_tensors_are_checked(prepare, tensors, words):
    with pytest.raises(InvalidRequest, match=f"^image_data: .*{words}"):
        await prepare(ONE, ready_made(tensors))


async def test_a_processors_output_must_be_safetensors(prepare):
    with pytest.raises(InvalidRequest, match="must be safetensors"):
        await prepare(ONE, [MediaFile("image", b"\x80\x04N.", "image_data", is_processed=True)])
