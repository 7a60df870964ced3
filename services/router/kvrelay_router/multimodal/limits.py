"""How much the media of one prompt may cost."""

from dataclasses import dataclass

MIB = 1 << 20


@dataclass(frozen=True, slots=True)
class MediaLimits:
    max_items: int = 32  # images and videos in a prompt
    max_bytes: int = 64 * MIB  # of one file, or of a processor's output
    max_pixels: int = 64_000_000  # of an image or a frame
    max_aspect_ratio: int = 200
    max_frames: int = 64  # taken from one video
    max_file_frames: int = 108_000  # in the file: an hour at 30 a second
    max_video_pixels: int = 160_000_000  # in all the frames taken
    max_animation_pixels: int = 640_000_000  # in all its frames, as none can be skipped
    max_prepared_bytes: int = 1024 * MIB  # of a prompt's tensors
    timeout: float = 60.0  # seconds for one file
    memory_bytes: int = 4096 * MIB  # that a process may add for one file
    processes: int = 2  # files prepared at once
    max_queued: int = 256  # prompts that are being prepared, or wait to be
    cache_bytes: int = 512 * MIB
