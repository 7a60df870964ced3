"""An image file as the upright RGB picture that a viewer would show on white."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from kvrelay.errors import InvalidRequest
from kvrelay_router.multimodal.limits import MediaLimits

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow's others include PostScript

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # offsets in the file


def decode_image(data: bytes, limits: MediaLimits) -> Image.Image:
    """The first frame, if there are several."""
    with opened(data, FORMATS, limits) as image:
        image.load()  # which also turns a TIFF upright
        if image.format == "PNG" and "transparency" in image.info:
            _scale_colour_key(image, data[_PNG_DEPTH], data[_PNG_COLOUR_TYPE])
        return shown(image)


@contextmanager
def opened(data: bytes, formats: Sequence[str], limits: MediaLimits) -> Iterator[ImageFile]:
    """Only the header has been read. What goes wrong in the block is blamed on the file."""
    try:
        image = Image.open(BytesIO(data), formats=list(formats))
        check_size(*image.size, limits)
        yield image
    except (InvalidRequest, MemoryError):
        raise
    except UnidentifiedImageError:
        known = ", ".join(formats)
        raise InvalidRequest(f"this is not an image ({known}), or its header is damaged") from None
    except Image.DecompressionBombError:
        raise InvalidRequest(f"it has more than the limit of {limits.max_pixels} pixels") from None
    except Exception as error:  # Pillow's parsers raise a dozen kinds
        raise InvalidRequest(f"the file is cut off or damaged ({error})") from error


def check_size(width: int, height: int, limits: MediaLimits) -> None:
    if width * height > limits.max_pixels:
        raise InvalidRequest(f"{width}x{height} is over the limit of {limits.max_pixels} pixels")
    if max(width, height) > limits.max_aspect_ratio * min(width, height):
        raise InvalidRequest(
            f"{width}x{height} is over the limit on aspect ratio, {limits.max_aspect_ratio} to 1"
        )


def shown(image: Image.Image) -> Image.Image:
    """The current frame. It has no metadata left that a processor might apply again."""
    transpose = None
    with suppress(Exception):  # viewers show a photo whose EXIF is damaged
        transpose = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = _printed(image, profile)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image if transpose is None else image.transpose(transpose)


def _scale_colour_key(image: Image.Image, depth: int, colour_type: int) -> None:
    """Pillow brings these pixels to 8 bits, but leaves the transparent colour as stored."""
    key = image.info["transparency"]
    if colour_type == 0 and depth in (2, 4) and key < 1 << depth:
        image.info["transparency"] = key * 255 // ((1 << depth) - 1)
    elif colour_type == 2 and depth == 16:
        image.info["transparency"] = tuple(channel >> 8 for channel in key)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Deep grey, which Pillow's own conversion would clip to white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        tags = getattr(image, "tag_v2", {})
        (bits, *_) = tags.get(ExifTags.Base.BitsPerSample, (16,))
        grey = (values >> (bits - 8)).astype(np.uint8)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # 0 is white
            grey = ~grey
    else:  # 32 bits state no range: take the smallest usual one that holds the values
        values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
        black, largest = min(0.0, float(values.min())), float(values.max())
        white = next((usual for usual in (1, 255, 65535) if largest <= usual), largest)
        grey = np.rint((values / 2 - black / 2) * (510 / (white - black))).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _printed(image: Image.Image, profile: bytes) -> Image.Image:
    """Inks mean little without their profile. RGB profiles are ignored, as in training."""
    with suppress(ImageCms.PyCMSError):
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, BytesIO(profile), screen, outputMode="RGB") or image
    return image
