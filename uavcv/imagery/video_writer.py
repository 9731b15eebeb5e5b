"""Encoding of H.264 video with a timestamp for each frame."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2

from uavcv.core.boxes import Array

CONTAINER_BY_SUFFIX = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
_TIME_BASE = Fraction(1, 90_000)
# This preset has no B-frames, so the duration of the last packet ends the video.
_ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23"}
_BT601, _LIMITED_RANGE = 6, 1  # The conversion that OpenCV applies.


class TimedFrame(NamedTuple):
    rgb: Array
    time_s: float
    duration_s: float
    """It applies only to the last frame. Any other lasts until the next."""


def write_video(frames: Iterable[TimedFrame], path: Path, suffix: str, thread_count: int) -> None:
    """Write at least one frame as 4:2:0, which every player decodes. Odd sizes are padded."""
    first = next(frames := iter(frames))
    height, width = (side + side % 2 for side in first.rgb.shape[:2])
    options = {} if suffix == ".mkv" else {"movflags": "faststart"}
    with av.open(f"file:{path}", "w", CONTAINER_BY_SUFFIX[suffix], options=options) as container:
        rate = Fraction(1 / first.duration_s).limit_denominator(1001) or 1
        stream: Any = container.add_stream("libx264", rate, _ENCODER_OPTIONS)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.time_base = width, height, _TIME_BASE
        encoder.colorspace, encoder.color_range = _BT601, _LIMITED_RANGE
        encoder.thread_type, encoder.thread_count = "FRAME", thread_count
        durations: dict[int, int] = {}

        def encode_frame(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations.pop(packet.pts)
                container.mux(packet)

        pts = -1
        for rgb, time_s, duration_s in chain([first], frames):
            if rgb.shape != first.rgb.shape:
                rgb = cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
            elif rgb.shape[:2] != (height, width):
                padding = (0, height - rgb.shape[0], 0, width - rgb.shape[1])
                rgb = cv2.copyMakeBorder(rgb, *padding, cv2.BORDER_REPLICATE)
            planes: Any = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
            frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
            pts = max(pts + 1, round((time_s - first.time_s) / _TIME_BASE))
            frame.pts, frame.time_base = pts, _TIME_BASE
            durations[pts] = round(duration_s / _TIME_BASE)
            encode_frame(frame)
        encode_frame(None)
