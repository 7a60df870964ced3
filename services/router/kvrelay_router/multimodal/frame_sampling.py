"""How many frames to take from a video."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.errors import InvalidRequest
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.splicing import Options

ChooseFrames = Callable[[int, int], list[int]]  # as `Preprocessor.choose_frames`

VIDEO_OPTIONS = ("fps", "num_frames", "max_frames")
_FPS, _MIN_FRAMES, _MAX_FRAMES = 2.0, 4, 32  # by default
_MAX_FPS = 1000


def check_length(frames: int, limits: MediaLimits) -> None:
    if frames > limits.max_file_frames:
        raise InvalidRequest(f"the video is over the limit of {limits.max_file_frames} frames")


@dataclass(frozen=True, slots=True)
class FrameSampling:
    fps: float
    num_frames: int | None  # overrides `fps`
    max_frames: int

    @classmethod
    def read(
        cls, options: Options, limits: MediaLimits, default_frames: int = 0
    ) -> "FrameSampling":
        """With `default_frames`, a video of any length gives so many, unless the options object."""
        fps = options.get("fps", _MAX_FPS if default_frames else _FPS)
        if type(fps) not in (int, float) or not 0 < fps <= _MAX_FPS:
            raise InvalidRequest(f"fps must be a number above 0, and at most {_MAX_FPS}", "fps")
        for name in ("num_frames", "max_frames"):
            count = options.get(name, 1)
            if type(count) is not int or not 1 <= count <= limits.max_frames:
                raise InvalidRequest(
                    f"{name} must be a whole number from 1 to the limit of {limits.max_frames}",
                    name,
                )
        max_frames = options.get(
            "max_frames", min(default_frames or _MAX_FRAMES, limits.max_frames)
        )
        return cls(fps, options.get("num_frames"), max_frames)

    def count(self, total: int, fps: float, frame_pixels: int, limits: MediaLimits) -> int:
        """Large frames lower the count, unless the caller has set it."""
        fitting = limits.max_video_pixels // frame_pixels
        by_rate = max(_MIN_FRAMES, math.floor(total / fps * self.fps))
        count = min(total, self.num_frames or min(by_rate, self.max_frames, max(1, fitting)))
        if count > fitting:
            raise InvalidRequest(
                f"{count} frames of {frame_pixels} pixels are over the limit of "
                f"{limits.max_video_pixels} pixels for a video"
            )
        return count
