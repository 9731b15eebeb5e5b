"""Reception of an RTSP or UDP video stream, of which only the newest frame is kept."""

import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
from av.video.reformatter import VideoReformatter

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError, warn
from uavcv.core.urls import redact_url
from uavcv.imagery.files import FrameInterval
from uavcv.imagery.video import decode_frames

_OPTIONS = {
    # Otherwise a session description could make FFmpeg open local files.
    "protocol_whitelist": "rtsp,rtsps,rtp,srtp,udp,tcp,tls",
    "format_whitelist": "rtsp,rtp,mpegts,h264,hevc,mjpeg",
    "rtsp_flags": "prefer_tcp",
    "allowed_media_types": "video",
    "analyzeduration": "500000",
    "overrun_nonfatal": "1",
}
_CONNECT_TIMEOUT_S, _READ_TIMEOUT_S, _RECONNECT_DELAY_S = 10, 5, 0.5
_POLL_INTERVAL_S = 0.1
# A larger jump of the timestamps than of the clock means that the sender restarted.
_MAX_CLOCK_DRIFT_S = 1.0


class LiveFrame(NamedTuple):
    pixels: Any
    """An `av.VideoFrame`."""
    number: int
    """The count of frames decoded before it, including the skipped ones."""
    time_s: float
    """Since the first frame."""
    received_at: float
    """In seconds since the epoch."""


class LiveStream:
    """A thread decodes every frame and reconnects, so a slow consumer never delays the stream."""

    def __init__(self, url: str) -> None:
        self.name = redact_url(url)
        scheme, separator, rest = url.partition(":")
        self._url = scheme.lower() + separator + rest
        self._latest: LiveFrame | None = None
        self._error: str | None = None
        self._has_update, self._is_closed = threading.Event(), False
        self._reformatter = VideoReformatter()

    def close(self) -> None:
        """End `iter_frames`. A signal handler may call it."""
        self._is_closed = True

    def iter_frames(
        self, interval: FrameInterval | None = None, duration_s: float | None = None
    ) -> Iterator[LiveFrame]:
        """Yield the newest frame, at most once per `interval`, until closed or `duration_s`.

        Raises:
            UavcvError: The first connection gave no frame.
        """
        threading.Thread(target=self._receive, daemon=True).start()
        deadline, next_position, previous = float("inf"), 0.0, None
        try:
            while not self._is_closed and time.monotonic() < deadline:
                if self._has_update.wait(_POLL_INTERVAL_S):
                    self._has_update.clear()
                if not (frame := self._latest):
                    if self._error:
                        raise UavcvError(f"{self.name}: cannot be received: {self._error}")
                    continue
                if duration_s and not previous:
                    deadline = time.monotonic() + duration_s
                position = frame.number if interval and interval.in_frames else frame.time_s
                if frame is not previous and position >= next_position:
                    previous, next_position = frame, position + (interval.amount if interval else 0)
                    next_position -= 1e-3  # Timestamps are rounded.
                    yield frame
        finally:
            self.close()

    def to_rgb(self, frame: LiveFrame) -> Array:
        return self._reformatter.reformat(frame.pixels, format="rgb24", threads=1).to_ndarray()

    def _receive(self) -> None:
        while not self._is_closed:
            last_frame, reason = self._latest, "it ended"
            try:
                self._read_connection()
            except av.ExitError:
                reason = "it timed out"
            except Exception as error:  # Its text has the URL. Only FFmpeg's `strerror` is safe.
                reason = getattr(error, "strerror", None) or "it has no decodable video"
            if not self._latest:
                self._error = reason
                return
            if self._latest is not last_frame and not self._is_closed:
                warn(f"{self.name}: lost at {self._latest.time_s:.1f} s ({reason}); reconnecting")
            time.sleep(_RECONNECT_DELAY_S)

    def _read_connection(self) -> None:
        timeouts = (_CONNECT_TIMEOUT_S, _READ_TIMEOUT_S)
        with av.open(self._url, options=_OPTIONS, timeout=timeouts) as container:
            timestamp_s = None
            for pixels in decode_frames(container):
                if self._is_closed:
                    return
                step_s = pixels.time - timestamp_s if None not in (timestamp_s, pixels.time) else 0
                self._publish(pixels, step_s)
                timestamp_s = pixels.time

    def _publish(self, pixels: Any, step_s: float) -> None:
        """Replace the newest frame. `step_s` is the difference of their timestamps, or 0."""
        number, time_s, now = 0, 0.0, time.time()
        if latest := self._latest:
            elapsed_s = max(now - latest.received_at, 1e-3)
            is_continuous = step_s > 0 and abs(step_s - elapsed_s) < _MAX_CLOCK_DRIFT_S
            number = latest.number + 1
            time_s = latest.time_s + (step_s if is_continuous else elapsed_s)
        self._latest = LiveFrame(pixels, number, time_s, now)
        self._has_update.set()
