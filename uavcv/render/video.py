"""The `draw` pipeline for video output: one frame for each sample, at the sample's time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from uavcv.core.errors import UavcvError, UsageError, warn
from uavcv.core.output import check_distinct_files, get_format_suffix, write_atomically
from uavcv.core.urls import is_stream_url
from uavcv.imagery.files import get_container_path
from uavcv.imagery.video import open_video
from uavcv.imagery.video_writer import TimedFrame, write_video
from uavcv.labels.dataset import Sample
from uavcv.labels.formats.mot import read_sequence_info
from uavcv.labels.sequences import check_frame_order, get_time, parse_frame_name
from uavcv.render.annotators import PanelAnnotator
from uavcv.render.draw import DrawJob
from uavcv.render.text import Canvas
from uavcv.render.track_annotator import TrackAnnotator, TrackHistory

DEFAULT_MAX_SIZE_PX = 3840
"""The largest width that common H.264 decoders accept."""
_DEFAULT_FPS = 10


@dataclass(frozen=True)
class VideoDrawJob:
    job: DrawJob
    fps: float | None = None
    """The frame rate of an image sequence."""
    trail_s: float = 3
    jobs: int = 1

    def run(
        self,
        samples: Iterable[Sample],
        target: Path,
        on_error: Callable[[str], None],
        is_complete: Callable[[], bool],
    ) -> bool:
        """Write the frames that have no error to `target`, and return whether there were any."""
        frames = self._render_frames(samples, target, on_error)
        if (first_frame := next(frames, None)) is None:
            return False
        with write_atomically(target, is_complete) as path:
            write_video(chain([first_frame], frames), path, get_format_suffix(target), self.jobs)
        return True

    def _render_frames(
        self, samples: Iterable[Sample], target: Path, on_error: Callable[[str], None]
    ) -> Iterator[TimedFrame]:
        history, duration_s = TrackHistory(self.trail_s), 1.0
        timed_samples = self._iter_timed_samples(samples, target, on_error)
        for current, following in pairwise(chain(timed_samples, [None])):
            assert current
            sample, path, time_s = current
            if following:
                duration_s = following[2] - time_s
            elif parse_frame_name(sample.image).is_video:
                end_s = open_video(get_container_path(path)).timeline.duration_s
                duration_s = min(duration_s, end_s - time_s)
            try:
                history.add_frame(sample, time_s)
                yield TimedFrame(self._render(sample, path, history), time_s, max(duration_s, 1e-3))
            except UavcvError as error:
                on_error(str(error))

    def _render(self, sample: Sample, path: Path, history: TrackHistory) -> Canvas:
        first, *others = self.job.build_panels(sample)
        with self.job.writer.open_view(path, sample.size, DEFAULT_MAX_SIZE_PX) as (view, white):
            annotator = (
                TrackAnnotator(view, white, first, history)
                if history.counter.counts
                else PanelAnnotator(view, white, first)
            )
            canvas = annotator.render_window(view.bounds)
            rest = [PanelAnnotator(view, white, p).render_window(view.bounds) for p in others]
        return np.hstack([canvas, *rest]) if rest else canvas

    def _iter_timed_samples(
        self, samples: Iterable[Sample], target: Path, on_error: Callable[[str], None]
    ) -> Iterator[tuple[Sample, Path, float]]:
        previous, fps, time_s = None, self.fps, 0.0
        for sample in samples:
            if sample.error:
                on_error(sample.error)
                continue
            if is_stream_url(str(sample.image)):
                raise UavcvError(f"{sample.image}: is a live frame; run detect with --save-frames")
            path, position = self.job.get_image_path(sample), parse_frame_name(sample.image)
            check_distinct_files(target, get_container_path(path))
            step = 1
            if previous:
                previous_position = parse_frame_name(previous.image)
                if previous_position.sequence != position.sequence:
                    raise UsageError(
                        f"{target}: can hold one sequence, but the input has"
                        f" {previous_position.sequence} and {position.sequence}"
                    )
                check_frame_order(previous, sample)
                step = max((position.number or 0) - (previous_position.number or 0), 1)
            if position.is_video:
                time_s = open_video(get_container_path(path)).get_time(position.number or 0)
            elif (recorded_s := get_time(sample)) is not None:
                time_s = recorded_s
            else:
                fps = fps or _find_frame_rate(path.parent)
                time_s += step / fps
            previous = sample
            yield sample, path, time_s


def _find_frame_rate(directory: Path) -> float:
    if fps := read_sequence_info(directory.parent).get("framerate"):
        return fps
    warn(f"{directory}: has no frame rate, so {_DEFAULT_FPS} is used; pass --fps")
    return _DEFAULT_FPS
