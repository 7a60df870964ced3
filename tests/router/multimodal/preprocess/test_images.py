"""A picture, however it was saved, decodes to the pixels that were meant."""

import struct
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageCms

from kvrelay.errors import InvalidRequest
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.preprocess.images import FORMATS, decode_image
from tests.router.multimodal.preprocess.files import PHOTOS, noise, raw_png, saved

CLEAN = noise()
GREY = CLEAN[..., 0]
LOSSLESS = {"PNG": {}, "WEBP": {"lossless": True, "exact": True}, "TIFF": {}}
# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def decoded(data, **limits):
    return np.asarray(decode_image(data, MediaLimits(**limits)))


def as_rgb(grey):
    return np.stack([grey] * 3, axis=-1)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "options"),
    [*LOSSLESS.items(), ("BMP", {}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_lossless_formats_give_the_same_pixels(name, options):
    assert np.array_equal(decoded(saved(CLEAN, name, **options)), CLEAN)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("name", "options"), [*LOSSLESS.items(), ("TIFF", {"compression": "tiff_lzw"})]
)
def test_every_orientation_is_turned_upright_once(name, options, orientation):
    data = saved(STORED[orientation](CLEAN), name, exif=oriented(orientation), **options)
    image = decode_image(data, MediaLimits())
    assert np.array_equal(image, CLEAN)
    assert image.getexif().get(0x0112, 1) == 1


@pytest.mark.parametrize("orientation", STORED)
def test_a_phone_photo_is_upright(orientation):
    photo = np.asarray(Image.open(PHOTOS / "cat.jpg"))
    data = saved(STORED[orientation](photo), "JPEG", quality=95, exif=oriented(orientation))
    assert np.abs(decoded(data).astype(int) - photo).mean() < 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0junk", oriented(9)])
def test_damaged_exif_is_passed_over(exif):
    assert np.array_equal(decoded(saved(CLEAN, exif=exif)), CLEAN)


@pytest.mark.parametrize(("name", "error"), [("TIFF", 0), ("JPEG", 3)])
def test_cmyk_has_its_colours(name, error):
    inks = np.dstack([255 - CLEAN, np.zeros_like(GREY)])
    image = Image.frombytes("CMYK", (24, 16), inks.tobytes())
    for profile in ({}, {"icc_profile": b"damaged"}):
        data = saved(image, name, **profile, **({"quality": 100} if error else {}))
        assert np.abs(decoded(data).astype(int) - CLEAN).max() <= error


def printer_profile():
    """A press on which cyan comes out as the grey with L* = 50, and other inks as black."""
    ramp = bytes(range(256))
    identity = struct.pack(">9i", *(65536 * (index % 4 == 0) for index in range(9)))
    corners = b"".join(bytes([{0: 255, 8: 128}.get(inks, 0), 128, 128]) for inks in range(16))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    tags = struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + tags + table


def test_cmyk_follows_its_profile_and_rgb_does_not():
    data = saved(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "TIFF", icc_profile=printer_profile())
    assert np.abs(decoded(data).astype(int) - 119).max() <= 2
    screen = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = screen.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    assert np.array_equal(decoded(saved(CLEAN, icc_profile=swapped)), CLEAN)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, GREY) for name in ("PNG", "BMP", "TIFF", "GIF")),
        ("PNG", GREY.astype(np.uint16) * 257),
        ("PNG", GREY.astype(np.uint16) * 256),
        ("TIFF", GREY.astype(np.uint16) * 257),
        ("TIFF", (GREY.astype(np.uint16) * 256 + 7).astype(">u2")),
        ("TIFF", GREY.astype(np.int32) * 257),
        ("TIFF", GREY.astype(np.int32)),
        ("TIFF", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth_is_scaled(name, values):
    assert np.array_equal(decoded(saved(values, name)), as_rgb(GREY))


def test_a_deep_tiff_in_which_zero_is_white():
    data = saved((255 - GREY).astype(np.uint16) * 257, "TIFF")
    black, white = (struct.pack("<HHIH", 262, 3, 1, zero_is) for zero_is in (1, 0))
    assert np.array_equal(decoded(data.replace(black, white)), as_rgb(GREY))


def test_sixteen_bit_colour():
    rows = [row.tobytes() for row in (CLEAN.astype(np.uint16) * 257).astype(">u2")]
    assert np.array_equal(decoded(raw_png(24, 16, 16, 2, rows)), CLEAN)


@pytest.mark.parametrize("name", ["PNG", "BMP", "TIFF", "GIF"])
def test_palettes_and_single_bits(name):
    palette = noise(256, 1, seed=1)[0]
    image = Image.fromarray(GREY)
    image.putpalette(palette.tobytes())
    assert np.array_equal(decoded(saved(image, name)), palette[GREY])
    assert np.array_equal(decoded(saved(GREY > 127, name)), as_rgb((GREY > 127) * 255))


@pytest.mark.parametrize(("name", "options"), LOSSLESS.items())
@pytest.mark.parametrize("colour", [CLEAN, GREY[..., None]], ids=["RGBA", "LA"])
def test_alpha_is_blended_on_white(name, options, colour):
    alpha = noise(seed=2)[..., :1]
    expected = colour * (alpha / 255) + (255 - alpha)
    data = saved(np.dstack([colour, alpha]), name, **options)
    assert np.abs(decoded(data) - expected).max() < 0.51


@pytest.mark.parametrize("name", ["PNG", "GIF"])
def test_a_transparent_palette_entry_is_white(name):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([9, 8, 7, 1, 2, 3])
    assert decoded(saved(image, name, transparency=1)).tolist() == [[[9, 8, 7], [255] * 3]]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "other"),
    [
        (1, 0, b"\x40", b"\0\0", 255),
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x12", b"\0\1", 34),
        (8, 0, b"\1\2", b"\0\1", 2),
        (16, 0, b"\1\2\1\3", b"\1\2", 1),
        (8, 2, b"\1\2\3\4\4\4", b"\0\1\0\2\0\3", 4),
        (16, 2, b"\1\4" * 3 + b"\4\1" * 3, b"\1\4" * 3, 4),
    ],
)
def test_a_png_colour_key_is_white(depth, colour_type, row, key, other):
    pixels = decoded(raw_png(2, 1, depth, colour_type, [row], key))
    assert pixels.tolist() == [[[255] * 3, [other] * 3]]


@pytest.mark.parametrize(("name", "options"), [*LOSSLESS.items(), ("GIF", {}), ("MPO", {})])
def test_the_first_of_several_frames_is_taken(name, options):
    first, second = Image.new("RGB", (8, 8), (90,) * 3), Image.new("RGB", (8, 8), "red")
    data = saved(first, name, save_all=True, append_images=[second], **options)
    assert Image.open(BytesIO(data)).n_frames == 2
    assert np.array_equal(decoded(data), first)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.95])
def test_a_cut_off_file_is_refused(name, kept):
    data = saved(noise(96, 64), name)
    with pytest.raises(InvalidRequest, match="damaged"):
        decoded(data[: int(len(data) * kept)])


@pytest.mark.parametrize(
    "data",
    [b"", b"<svg/>", b"%PDF-1.4", *(saved(CLEAN, name) for name in ("EPS", "PPM", "TGA", "ICO"))],
    ids=len,
)
def test_other_files_are_refused(data):
    with pytest.raises(InvalidRequest, match="not an image"):
        decoded(data)


@pytest.mark.parametrize(
    ("width", "height", "words"),
    [
        (8001, 8000, "limit of 64000000 pixels"),
        (2**30, 2**30, "limit of 64000000 pixels"),
        (1, 201, "aspect ratio, 200"),
        (201, 1, "aspect ratio, 200"),
    ],
)
def test_size_is_judged_from_the_header(width, height, words):
    with pytest.raises(InvalidRequest, match=words):
        decoded(raw_png(width, height, 8, 2, []))


def test_a_picture_at_the_limits_is_taken():
    assert decoded(saved(noise(200, 1)), max_pixels=200).shape == (1, 200, 3)
