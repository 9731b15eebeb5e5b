"""Tracking of a stream of samples: sequence boundaries, frame times, pixels and counts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError, warn
from uavcv.core.jobs import ProgressCallback, map_ordered
from uavcv.core.urls import is_stream_url
from uavcv.imagery.camera_motion import Thumbnail, estimate_camera_motion
from uavcv.imagery.files import FrameInterval, get_container_path
from uavcv.labels.dataset import Sample
from uavcv.labels.layout import resolve_image_path
from uavcv.labels.sequences import (
    FramePosition,
    check_frame_order,
    check_image_size,
    get_camera_motion,
    get_time,
    parse_frame_name,
    with_camera_motion,
)
from uavcv.labels.tracks import TrackCounter
from uavcv.tracking.tracker import Tracker

MAX_OBJECT_COUNT = 5000
"""The limit for one frame. All its detections are compared with all tracks."""
_DEFAULT_MAX_AGE_STEPS, _DEFAULT_MAX_AGE_S = 30, 3.0


@dataclass(frozen=True)
class _Frame:
    sample: Sample
    position: FramePosition
    thumbnail: Thumbnail | None = None

    @cached_property
    def time_s(self) -> float | None:
        return get_time(self.sample)


@dataclass
class TrackingJob:
    images: Path | None = None
    max_age: FrameInterval | None = None
    """How long an undetected track lasts. By default, 30 processed frames and at least 3 s."""
    min_hits: int = 1
    """A track's detections are dropped until it has this many."""
    counter: TrackCounter = field(default_factory=TrackCounter)
    _next_id: int = 1

    def run(
        self, samples: Iterable[Sample], on_progress: ProgressCallback | None = None
    ) -> Iterator[Sample]:
        """Yield each frame with `track_id` on its objects, before the next frame is needed."""
        frames = map_ordered(self._read_frame, samples, 1)
        for name, sequence in groupby(frames, lambda frame: frame.position.sequence):
            for frame_count, sample in enumerate(self._track_sequence(sequence), 1):
                yield sample
                if on_progress:
                    on_progress(name, frame_count, 0)

    def _read_frame(self, sample: Sample) -> _Frame:
        position = parse_frame_name(sample.image)
        if sample.error:
            return _Frame(sample, position)
        if not sample.image or np.isnan(sample.objects.boxes).any():
            raise UavcvError("track needs each object's image and box; pass the output of detect")
        if len(sample.objects) > MAX_OBJECT_COUNT:
            raise UavcvError(
                f"{sample.image}: has more than {MAX_OBJECT_COUNT} objects to track; raise --conf"
            )
        if not get_container_path(path := resolve_image_path(sample.image, self.images)).exists():
            if not is_stream_url(
                sample.image
            ):  # For a live stream, detect records the camera motion.
                warn(
                    f"{position.sequence or '.'}: frames not found, so camera motion is estimated"
                    " from the boxes alone; pass their directory with --images"
                )
            return _Frame(sample, position)
        try:
            thumbnail = Thumbnail.from_path(path)
            check_image_size(path, thumbnail.image_size, sample.size)
        except UavcvError as error:
            return _Frame(Sample.from_error(sample.image, error), position)
        metadata = Sample.from_detections(
            sample.image, sample.objects, thumbnail.image_size
        ).metadata
        if thumbnail.time_s is not None:
            metadata["time_s"] = round(thumbnail.time_s, 4)
        return _Frame(replace(sample, metadata=metadata | sample.metadata), position, thumbnail)

    def _track_sequence(self, frames: Iterable[_Frame]) -> Iterator[Sample]:
        tracker, previous, clock = None, None, _Clock(self.max_age)
        for frame in frames:
            sample, objects = frame.sample, frame.sample.objects
            if sample.error:
                yield sample
                continue
            size = sample.size or tuple(objects.boxes[:, 2:].max(axis=0, initial=1000))
            tracker = tracker or Tracker(size, self._next_id)
            motion = None
            if previous:
                clock.advance(previous, frame)
                motion = _find_camera_motion(previous, frame)
            ids, hit_counts = tracker.update(
                objects.boxes, objects.labels, clock.time, clock.max_age, frame.thumbnail, motion
            )
            previous, self._next_id = frame, tracker.next_id
            columns = {"track_id": ids.tolist()}
            if frame.time_s is not None:
                columns["time_s"] = [frame.time_s] * len(ids)
            objects = objects.with_properties(**columns)[hit_counts >= self.min_hits]
            self.counter.add_objects(objects)
            yield with_camera_motion(replace(sample, objects=objects), motion)


@dataclass
class _Clock:
    """The time in a sequence, in units of its mean frame interval."""

    age_limit: FrameInterval | None
    time: float = 0
    max_age: float = _DEFAULT_MAX_AGE_STEPS
    _mean_interval: float = 0

    def advance(self, previous: _Frame, frame: _Frame) -> None:
        check_frame_order(previous.sample, frame.sample)
        is_timed = previous.time_s is not None and frame.time_s is not None
        start, end = (f.time_s if is_timed else f.position.number for f in (previous, frame))
        interval = end - start if start is not None and end is not None else 0
        self._mean_interval = self._mean_interval or max(interval, 0) or 1
        interval = interval if interval > 0 else self._mean_interval
        self.time += (step := interval / self._mean_interval)
        self._mean_interval *= min(step, 2) ** 0.05
        self._update_max_age(1 / self._mean_interval if is_timed else None, frame)

    def _update_max_age(self, steps_per_s: float | None, frame: _Frame) -> None:
        if not self.age_limit:
            self.max_age = max(_DEFAULT_MAX_AGE_STEPS, _DEFAULT_MAX_AGE_S * (steps_per_s or 0))
        elif self.age_limit.in_frames:
            self.max_age = self.age_limit.amount
        elif steps_per_s:
            self.max_age = self.age_limit.amount * steps_per_s
        else:
            raise UavcvError(f"{frame.sample.image}: has no time; pass --max-age in frames, as 30f")


def _find_camera_motion(previous: _Frame, frame: _Frame) -> FloatArray | None:
    if previous.thumbnail and frame.thumbnail:
        boxes = previous.sample.objects.boxes
        return estimate_camera_motion(previous.thumbnail, frame.thumbnail, boxes)
    return get_camera_motion(frame.sample)
