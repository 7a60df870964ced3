"""The chosen frames of a video file or an animation."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import islice
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import VideoFrame
from av.video.stream import VideoStream
from numpy.typing import NDArray

from kvrelay.errors import InvalidRequest
from kvrelay_router.multimodal.frame_sampling import ChooseFrames, FrameSampling, check_length
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.preprocess.animations import animation_format, decode_animation
from kvrelay_router.multimodal.preprocess.families.family import Video
from kvrelay_router.multimodal.preprocess.images import check_size

_CODECS = (
    "h264,hevc,vp8,vp9,libvpx,libvpx-vp9,av1,libdav1d,mpeg4,mpeg2video,mpeg1video,mjpeg,prores,"
    "ffv1,h263,flv,msmpeg4,msmpeg4v2,png,rawvideo"
)
# FFmpeg's playlists and image sequences would open the files and URLs that they name.
_CLOSED = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv",
    "protocol_whitelist": "none",
    "codec_whitelist": _CODECS,
}
_MISSING_SECONDS = 0.5  # of the stated length, past which a file counts as cut off


def decode_video(
    data: bytes, sampling: FrameSampling, choose: ChooseFrames, limits: MediaLimits
) -> Video:
    if name := animation_format(data):
        return decode_animation(data, name, sampling, choose, limits)
    # FFmpeg pads rows, and decodes a few frames as it opens a file. `check_size` is the exact test.
    decoding = {"max_pixels": str(min(2 * limits.max_pixels + 65536, 2**31 - 1)), "threads": "1"}
    try:
        container = av.open(
            BytesIO(data), "r", options=_CLOSED | decoding, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError, ValueError):
        raise InvalidRequest(
            "this is not a video (MP4, MOV, WebM, MKV, AVI, MPEG, FLV, GIF, WebP, APNG), "
            "or it is cut off"
        ) from None
    with container:
        try:
            stream = _video_stream(container, limits)
            stream.codec_context.options = decoding
            return _decode_frames(container, stream, sampling, choose, limits)
        except MemoryError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            raise InvalidRequest(f"the video is cut off or damaged ({error})") from error


def _video_stream(container: InputContainer, limits: MediaLimits) -> VideoStream:
    cover = av.stream.Disposition.attached_pic
    stream = next((one for one in container.streams.video if not one.disposition & cover), None)
    if stream is None:
        raise InvalidRequest("the file has no video track, or is cut off before it")
    codec = stream.codec_context
    if codec is None or codec.name not in _CODECS.split(","):
        raise InvalidRequest("the video is damaged, or needs another codec, such as H.264 or VP9")
    if not codec.width or not codec.height:
        raise InvalidRequest(
            f"the video is damaged, or its frames are over the limit of {limits.max_pixels} pixels"
        )
    check_size(codec.width, codec.height, limits)
    check_length(stream.frames, limits)
    return stream


def _decode_frames(
    container: InputContainer,
    stream: VideoStream,
    sampling: FrameSampling,
    choose: ChooseFrames,
    limits: MediaLimits,
) -> Video:
    packets = _packets(container, stream, limits)
    times = [packet.pts for packet in packets if not packet.is_discard]
    total, fps = len(times), float(stream.average_rate or stream.guessed_rate or 25)
    if not total:
        raise InvalidRequest("the video is cut off before its first frame")
    width, height = stream.codec_context.width, stream.codec_context.height
    # AVI and MPEG streams have times that are guessed, or that start again.
    is_timed = container.format.name.startswith(("mov", "matroska")) and None not in times
    if is_timed:
        times.sort()
        seconds = float((times[-1] - times[0]) * (stream.time_base or 0))
        if seconds and not math.isclose(fps * seconds, total - 1, rel_tol=0.1):
            fps = (total - 1) / seconds  # screen and browser recordings state no rate, or any
    indices = choose(total, sampling.count(total, fps, width * height, limits))
    if is_timed:
        frames = _at_times(stream, packets, [times[index] for index in indices])
    else:
        frames = _at_indices(_decoded(stream, packets), indices)
    return Video(_stacked(frames, len(indices), width, height), indices, total, fps)


def _packets(container: InputContainer, stream: VideoStream, limits: MediaLimits) -> list[Any]:
    """Reading them all costs little, and finds a file that ends early."""
    packets, end = [], 0.0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.size and packet.stream_index == stream.index:
            if packet.is_corrupt:
                raise InvalidRequest("the video is cut off or damaged")
            packets.append(packet)
            check_length(len(packets), limits)
    stated = (container.duration or 0) / av.time_base
    if len(packets) != stream.frames and end < stated - _MISSING_SECONDS:
        raise InvalidRequest(f"the video is cut off after {end:.1f} of {stated:.1f} seconds")
    return packets


def _decoded(stream: VideoStream, packets: Iterable[Any]) -> Iterator[VideoFrame]:
    for packet in packets:
        yield from stream.codec_context.decode(packet)
    yield from stream.codec_context.decode(None)


def _at_times(stream: VideoStream, packets: list[Any], times: list[int]) -> Iterator[VideoFrame]:
    """Decodes from the key frame before each, so a long video costs no more than a short one."""
    keys = [index for index, packet in enumerate(packets) if packet.is_keyframe or not index]
    key, frames, frame = None, iter(list[VideoFrame]()), None
    for time in times:
        nearest = keys[max(0, bisect_right(keys, time, key=lambda at: packets[at].pts) - 1)]
        if nearest != key:
            if key is not None:
                stream.codec_context.flush_buffers()
            key, frames, frame = nearest, _decoded(stream, islice(packets, nearest, None)), None
        while frame is None or (frame.pts or 0) < time:
            if (frame := next(frames, None)) is None:
                return
        yield frame


def _at_indices(frames: Iterator[VideoFrame], indices: list[int]) -> Iterator[VideoFrame]:
    for index, frame in enumerate(islice(frames, indices[-1] + 1)):
        yield from [frame] * indices.count(index)


def _stacked(
    frames: Iterator[VideoFrame], count: int, width: int, height: int
) -> NDArray[np.uint8]:
    """At the stream's size, since that of its frames may change."""
    stack = np.empty((count, height, width, 3), np.uint8)
    filled = quarter_turns = 0
    for frame in frames:
        quarter_turns = quarter_turns or round(frame.rotation / 90)
        stack[filled] = frame.to_ndarray(width=width, height=height, format="rgb24", threads=1)
        filled += 1
    if filled < count:
        raise InvalidRequest("the video is cut off or damaged: some of its frames do not decode")
    return np.ascontiguousarray(np.rot90(stack, quarter_turns, axes=(1, 2)))
