"""The presentation time of each frame of a video, read without decoding."""

import math
from array import array
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import av
import numpy as np

from uavcv.core.boxes import FloatArray

# A container's declared duration may exceed the end of its last packet by this much.
_DURATION_TOLERANCE_S = 0.5


@dataclass(frozen=True)
class Timeline:
    times_s: FloatArray
    """The time of each frame after the first, in presentation order."""
    is_truncated: bool = False
    """Whether the container declares more frames than the file has."""

    @classmethod
    def from_container(cls, container: Any) -> Self:
        """Use the index of a complete, constant-rate video, and otherwise demux all packets."""
        stream = container.streams.video[0]
        entries = stream.index_entries
        if 1 < len(entries) == stream.frames and (
            entries[-1].pos + entries[-1].size <= container.size
        ):
            ticks = np.fromiter((entry.timestamp for entry in entries if not entry.is_discard), int)
            intervals = np.diff(ticks)
            if len(intervals) and np.ptp(intervals) <= intervals.min() // 10:
                return cls((ticks - ticks[0]) * float(stream.time_base))
        return cls._from_packets(container, stream)

    @classmethod
    def _from_packets(cls, container: Any, stream: Any) -> Self:
        times_s, end_s, packet_count = array("d"), 0.0, 0
        is_avi = container.format.name == "avi"  # It stores only decoding timestamps.
        with suppress(av.InvalidDataError):  # The checks below detect the truncation.
            for packet in container.demux():
                tick = packet.dts if is_avi or packet.pts is None else packet.pts
                if tick is None or packet.is_corrupt:
                    continue
                end_s = max(end_s, float((tick + (packet.duration or 0)) * packet.time_base))
                if packet.stream is stream:
                    packet_count += 1
                    if not packet.is_discard:
                        times_s.append(tick * packet.time_base)
        declared_end_s = (
            stream.frames * stream.time_base if is_avi else (container.duration or 0) / av.time_base
        )
        is_truncated = end_s < declared_end_s - _DURATION_TOLERANCE_S or (
            packet_count < len(stream.index_entries)
        )
        return cls(np.unique(times_s) - min(times_s), is_truncated)

    def __len__(self) -> int:
        return len(self.times_s)

    @cached_property
    def mean_interval_s(self) -> float:
        return float(self.times_s[-1] / (len(self) - 1)) if len(self) > 1 else 1.0

    @property
    def duration_s(self) -> float:
        return float(self.times_s[-1]) + self.mean_interval_s

    def find_frame(self, time_s: float) -> int:
        """Return the index of the frame nearest to `time_s`."""
        index = min(int(self.times_s.searchsorted(time_s)), len(self) - 1)
        return index - bool(index and time_s < self.times_s[index - 1 : index + 1].mean())

    def sample_frame_indices(self, interval: float, in_frames: bool) -> list[int]:
        """Return a frame index for each `interval`, which is in seconds unless `in_frames`.

        A truncated video ends with its first missing index, so that reading it fails once.

        >>> Timeline(np.array([0, 0.1, 0.2, 0.9, 2.0, 2.1])).sample_frame_indices(1, False)
        [0, 3, 4]
        """
        indices = np.arange(len(self))
        positions, spacing = (indices, 1) if in_frames else (self.times_s, self.mean_interval_s)
        interval = max(interval, np.diff(positions).min(initial=spacing) / 2)
        targets = np.arange(math.ceil((positions[-1] + spacing / 2) / interval)) * interval
        nearest = np.unique(np.interp(targets, positions, indices).round(6).round().astype(int))
        return nearest.tolist() + [len(self)] * self.is_truncated
