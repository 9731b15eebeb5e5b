"""Drawing of track ids, trails and running counts on the frames of a sequence."""

from collections import deque
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from uavcv.core.boxes import FloatArray, get_box_centers
from uavcv.imagery.camera_motion import transform_points
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window
from uavcv.labels.dataset import Sample
from uavcv.labels.sequences import get_camera_motion
from uavcv.labels.tracks import TrackCounter, get_track_ids
from uavcv.render.annotators import Panel, PanelAnnotator
from uavcv.render.colors import get_class_color
from uavcv.render.text import Canvas, paste_patch, render_label


@dataclass
class TrackHistory:
    """The recent centers of all tracks, which move with the camera so as to stay on the ground."""

    duration_s: float
    counter: TrackCounter = field(default_factory=TrackCounter)
    _frame_times_s: deque[tuple[float, int]] = field(default_factory=deque)
    """The time and the object count of each retained frame."""
    _ids: FloatArray = field(default_factory=lambda: np.empty(0))
    _centers: FloatArray = field(default_factory=lambda: np.empty((0, 2)))

    def add_frame(self, sample: Sample, time_s: float) -> None:
        if (motion := get_camera_motion(sample)) is not None:
            self._centers = transform_points(self._centers, motion)
        start = 0
        while self._frame_times_s and self._frame_times_s[0][0] < time_s - self.duration_s:
            start += self._frame_times_s.popleft()[1]
        self._frame_times_s.append((time_s, len(sample.objects)))
        self._ids = np.concatenate([self._ids[start:], get_track_ids(sample.objects)])
        self._centers = np.vstack([self._centers[start:], get_box_centers(sample.objects.boxes)])
        self.counter.add_objects(sample.objects)

    def get_trail(self, track_id: float) -> FloatArray:
        return self._centers[self._ids == track_id]


class TrackAnnotator(PanelAnnotator):
    """Captions are ids alone, which hide little of a small object, unless `captions` is set."""

    def __init__(
        self, view: ScaledView, white_level: float, panel: Panel, history: TrackHistory
    ) -> None:
        super().__init__(view, white_level, replace(panel, captions=False))
        self._history, self._captions = history, panel.captions
        self._text_px = max(self._text_px, 12)

    def render_window(self, window: Window) -> Canvas:
        canvas, objects = super().render_window(window), self.panel.sample.objects
        ids = get_track_ids(objects)
        for row, box in self._find_visible_boxes(self._boxes, window):
            color = self._colors[label := objects.labels[row]]
            trail = self._history.get_trail(ids[row]) * self.view.scale[:2] - window[:2]
            points = trail.clip(-1e6, 1e6).astype(np.int32)
            cv2.polylines(canvas, [points], False, color, self._line_px, cv2.LINE_AA)
            if self._captions is not False and not np.isnan(ids[row]):
                text = f"{label} {ids[row]:.0f}" if self._captions else f"{ids[row]:.0f}"
                caption = render_label(text, color, self._text_px)
                paste_patch(canvas, caption, box[0], max(box[1] - len(caption), 0))
        counts = {} if self._captions is False else self._history.counter.counts
        for index, (label, count) in enumerate(sorted(counts.items())):
            color = self._colors.get(label) or get_class_color(label, self.panel.classes)
            line = render_label(f"{label}: {count}", color, self._text_px)
            paste_patch(canvas, line, 0, index * len(line))
        return canvas
