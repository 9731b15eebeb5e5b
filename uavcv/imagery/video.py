"""Video frames as images. The frame with zero-based index 30 is named `flight.mp4#30`."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError, wrap_read_errors
from uavcv.imagery.camera import Camera
from uavcv.imagery.embedded_telemetry import read_embedded_log
from uavcv.imagery.exif import ImageTags
from uavcv.imagery.flight_log import FlightLog
from uavcv.imagery.image import RGB, BandInfo, Image, Pixels
from uavcv.imagery.sidecars import find_flight_log
from uavcv.imagery.video_timeline import Timeline
from uavcv.imagery.windows import Window

# Otherwise a playlist with a video suffix could make FFmpeg open other files or the network.
_WHITELIST_OPTIONS = {"format_whitelist": "mov,avi,matroska", "protocol_whitelist": "file"}
_ORIENTATIONS = {90: 8, 180: 3, 270: 6}
# Beyond this distance, seeking is faster than decoding all intermediate frames.
_SEEK_THRESHOLD_S = 0.7
# Threads request frames slightly out of order, and a backward seek decodes from a keyframe.
_RECENT_FRAME_COUNT = 8


def decode_frames(container: Any) -> Iterator[Any]:
    """Yield the frames of the first video stream, omitting those of damaged packets."""
    for packet in container.demux(video=0):
        with suppress(av.InvalidDataError):
            yield from () if packet.is_corrupt else packet.decode()


class VideoReader:
    """A thread-safe decoder, which is fastest when frames are read in order."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        with wrap_read_errors(path, "a video"):
            self._file = av.open(f"file:{path}", options=_WHITELIST_OPTIONS)
            if not self._file.streams.video:
                raise ValueError("it has no video stream")
            self._stream: Any = self._file.streams.video[0]
            self._stream.codec_context.thread_type = "AUTO"
            self._frames = decode_frames(self._file)
            if (first := next(self._frames, None)) is None:
                raise ValueError("it has no frames")
            with av.open(f"file:{path}", options=_WHITELIST_OPTIONS) as container:
                self.timeline = Timeline.from_container(container)
        self._start_time, self.size = first.time, (first.width, first.height)
        self.orientation = _ORIENTATIONS.get(first.rotation % 360, 1)
        self.is_high_bit_depth = first.format.components[0].bits > 8
        self._recent_frames = deque([(0, first)], _RECENT_FRAME_COUNT)
        self._reformatter = VideoReformatter()  # A frame's own would be rebuilt for each frame.

    @cached_property
    def flight_log(self) -> FlightLog | None:
        if (path := find_flight_log(self.path)) and path.stat().st_size:
            return FlightLog.from_file(path, self.size)
        with (
            wrap_read_errors(self.path, "a video's telemetry"),
            av.open(f"file:{self.path}", options=_WHITELIST_OPTIONS) as container,
        ):
            return read_embedded_log(container, self.size)

    def get_time(self, index: int) -> float:
        """Return the seconds from the first frame to frame `index`."""
        if index < len(self.timeline):
            return float(self.timeline.times_s[index])
        if self.timeline.is_truncated:
            raise UavcvError(
                f"{self.path}: is truncated after {self.timeline.duration_s:.1f} s; copy it again"
            )
        raise UavcvError(
            f"{self.path}#{index}: the video has only {len(self.timeline)} frames, numbered from 0"
        )

    def read_frame(self, index: int, size: tuple[int, int] | None = None) -> Array:
        """Return a frame as stored: RGB at full precision, or 8-bit RGB resized to `size`."""
        with self._lock, wrap_read_errors(self.path, "a video"):
            frame = dict(self._recent_frames).get(index) or self._decode_frame(index)
            width, height = size or self.size
            pixel_format = "rgb48le" if self.is_high_bit_depth and not size else "rgb24"
            return self._reformatter.reformat(
                frame, width, height, pixel_format, interpolation=size and "AREA", threads=1
            ).to_ndarray()

    def _decode_frame(self, index: int) -> Any:
        if self._is_seek_needed(index):
            self._seek(index)
        while self._recent_frames[-1][0] < index and self._decode_next_frame():
            pass
        decoded_index, frame = self._recent_frames[-1]
        if decoded_index != index:
            raise ValueError(f"it is damaged or truncated at frame {index}")
        return frame

    def _is_seek_needed(self, index: int) -> bool:
        """Return whether frame `index` is behind the decoder, or past a keyframe well ahead."""
        time_s, current_s = self.get_time(index), self.get_time(self._recent_frames[-1][0])
        if time_s - current_s <= _SEEK_THRESHOLD_S:
            return time_s < current_s
        entries, time_base = self._stream.index_entries, self._stream.time_base
        keyframe = entries.search_timestamp(round((self._start_time + time_s) / time_base))
        return (
            keyframe < 0 or entries[keyframe].timestamp * time_base > self._start_time + current_s
        )

    def _decode_next_frame(self) -> bool:
        if (frame := next(self._frames, None)) is not None:
            index = self.timeline.find_frame(frame.time - self._start_time)
            self._recent_frames.append((index, frame))
        return frame is not None

    def _seek(self, index: int) -> None:
        """Seek to a frame at or before `index`. Keyframes are indexed by DTS, not by PTS."""
        time_s = self.get_time(index)
        for lead_s in (0, 0.5, 4, time_s + 1):
            tick = round((self._start_time + time_s - lead_s) / self._stream.time_base)
            self._file.seek(tick, stream=self._stream)
            self._frames = decode_frames(self._file)
            if self._decode_next_frame() and self._recent_frames[-1][0] <= index:
                return


def open_video(path: Path) -> VideoReader:
    with wrap_read_errors(path, "a video"):
        return _open_cached(path.absolute(), path, path.stat().st_mtime_ns)


@lru_cache(2)
def _open_cached(absolute_path: Path, path: Path, mtime_ns: int) -> VideoReader:
    return VideoReader(path)


class VideoFrame(Image):
    format, band_names = "video", RGB

    def __init__(self, path: Path, file: Path, index: int) -> None:
        self._video, self._index = (video := open_video(file)), index
        self.time_s = video.get_time(index)
        super().__init__(path, video.size, video.orientation)
        self.dtype = np.dtype(np.uint16 if video.is_high_bit_depth else np.uint8)
        self.bits = 16 if video.is_high_bit_depth else None
        self._pixels: Pixels | None = None

    @property
    def camera(self) -> Camera | None:
        return (
            flight_log.get_camera(self.time_s) if (flight_log := self._video.flight_log) else None
        )

    @property
    def bands(self) -> BandInfo:
        return BandInfo(RGB)

    @property
    def tags(self) -> ImageTags:
        return ImageTags.from_camera(self.camera, self.stored_size) if self.camera else ImageTags()

    def preload(self) -> None:
        self._pixels = self._pixels or Pixels(self._video.read_frame(self._index))

    def read_resized(self, size: tuple[int, int]) -> Array:
        """Return 8-bit RGB at the displayed `size`, without converting the full-size frame."""
        stored_size = size if (self.width, self.height) == self.stored_size else size[::-1]
        turn_count = {8: 1, 3: 2, 6: 3}.get(self.orientation, 0)
        return np.rot90(self._video.read_frame(self._index, stored_size), turn_count)

    def check_complete(self) -> None:
        return

    def close(self) -> None:
        self._pixels = None

    def _read_stored(self, window: Window, all_bands: bool) -> Pixels:
        self.preload()
        assert self._pixels
        return self._pixels.crop(window, Window(0, 0, *self.stored_size))
