"""An animated GIF, WebP or PNG as a video."""

import numpy as np

from kvrelay.errors import InvalidRequest
from kvrelay_router.multimodal.frame_sampling import ChooseFrames, FrameSampling, check_length
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.preprocess.families.family import Video
from kvrelay_router.multimodal.preprocess.images import check_size, opened, shown

_FORMATS = {b"GIF8": "GIF", b"\x89PNG": "PNG", b"WEBP": "WEBP"}
_UNTIMED_FRAME_MS = 100  # as in browsers


def animation_format(data: bytes) -> str | None:
    return _FORMATS.get(data[8:12] if data.startswith(b"RIFF") else data[:4])


def decode_animation(
    data: bytes, name: str, sampling: FrameSampling, choose: ChooseFrames, limits: MediaLimits
) -> Video:
    """In two passes, since only decoding tells how long each frame lasts."""
    with opened(data, [name], limits) as image:
        total = getattr(image, "n_frames", 1)
        check_length(total, limits)
        milliseconds = 0.0
        for index in range(total):
            image.seek(index)
            check_size(*image.size, limits)  # a GIF's frame can enlarge its canvas
            if total * (pixels := image.width * image.height) > limits.max_animation_pixels:
                raise InvalidRequest(
                    f"{total} frames of {pixels} pixels are over the limit of "
                    f"{limits.max_animation_pixels} pixels for an animation"
                )
            image.load()
            milliseconds += image.info.get("duration") or _UNTIMED_FRAME_MS
    fps = 1000 * total / milliseconds
    indices = choose(total, sampling.count(total, fps, pixels, limits))
    with opened(data, [name], limits) as image:
        frames = []
        for index in indices:
            image.seek(index)
            frames.append(np.asarray(shown(image)))
        return Video(np.stack(frames), indices, total, fps)
