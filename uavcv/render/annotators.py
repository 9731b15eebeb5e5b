"""Drawing of boxes, polygons, captions and legends on an image."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from uavcv.core.boxes import get_box_centers, get_box_sizes
from uavcv.core.class_names import Color, fold_keys
from uavcv.core.detections import Detections
from uavcv.imagery.normalization import to_float_image
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window
from uavcv.labels.class_map import MAX_CLASSES
from uavcv.labels.dataset import Sample
from uavcv.render.colors import GROUND_TRUTH_COLOR, get_class_color
from uavcv.render.mask_annotator import MaskAnnotator
from uavcv.render.text import Canvas, paste_patch, render_label

# With more objects in an image, captions would hide them.
MAX_CAPTIONS = 40
_MAX_LABEL_LENGTH = 40
# The contours of smaller objects merge with those of their neighbors.
_MIN_CONTOUR_PX = 7
_DOT_BORDER_COLOR = (0, 0, 0)


@dataclass(frozen=True)
class Panel:
    sample: Sample
    classes: Sequence[str] = ()
    colors: Mapping[str, Color] = field(default_factory=dict)
    """The class colors from a legend."""
    ground_truth: Detections | None = None
    captions: bool | None = None
    """If None, draw captions for up to `MAX_CAPTIONS` objects, and otherwise a legend."""
    is_land_cover: bool = False
    """Whether the sample is land cover, which is drawn as filled masks without contours."""
    title: str = ""
    line_width_px: int | None = None
    """If None, it follows the sizes of the image and of its objects."""
    centers: bool | None = None
    """Whether to draw dots instead of contours. If None, only for many tiny objects."""


class PanelAnnotator:
    """Renders a panel by window, so that the output size is not limited by memory."""

    def __init__(self, view: ScaledView, white_level: float, panel: Panel) -> None:
        self.view, self.white_level, self.panel = view, white_level, panel
        detections, long_side = panel.sample.objects, max(view.width, view.height)
        self._boxes = detections.boxes * view.scale
        box_sizes = get_box_sizes(self._boxes[~detections.is_point])
        median_size = float(np.median(box_sizes)) if len(box_sizes) else long_side
        default_line_px = np.clip(min(max(2, long_side / 600), median_size / 15) + 0.5, 1, 12)
        self._line_px = panel.line_width_px or int(default_line_px)
        is_dense = len(detections) > MAX_CAPTIONS and median_size < _MIN_CONTOUR_PX
        self._use_centers = (
            is_dense and not panel.is_land_cover if panel.centers is None else panel.centers
        )
        self._dot_px = 2 + 2 * self._line_px
        if self._use_centers and not panel.line_width_px:
            self._dot_px = int(np.clip(median_size / 5, 1, self._dot_px))
        self._text_px = int(np.clip(long_side / 70, 10, 48))
        stated_colors = fold_keys(panel.colors)
        names = {*panel.classes, *detections.labels}
        self._colors = {
            n: stated_colors.get(n.casefold()) or get_class_color(n, panel.classes) for n in names
        }
        default_captions = len(detections) <= MAX_CAPTIONS and not panel.is_land_cover
        self._show_captions = default_captions if panel.captions is None else panel.captions
        has_outlines = (
            detections.has_polygon & ~detections.is_oriented
        ).any() and not self._use_centers
        has_masks = (panel.is_land_cover or has_outlines) and len(panel.classes) <= MAX_CLASSES
        class_colors = [self._colors[name] for name in panel.classes]
        self._mask_annotator = (
            MaskAnnotator(panel.sample, panel.classes, class_colors, view) if has_masks else None
        )

    def render_window(self, window: Window) -> Canvas:
        pixels = self.view.read(window)
        if pixels.rgb.dtype == np.uint8 and self.white_level == 255 and pixels.valid_mask is None:
            canvas = pixels.rgb.copy()
        else:
            float_image = to_float_image(pixels, self.white_level, self.view.image.nodata)
            canvas = np.ascontiguousarray((float_image * 255 + 0.5).astype(np.uint8))
        panel, detections = self.panel, self.panel.sample.objects
        if self._mask_annotator:
            self._mask_annotator.annotate(canvas, window, 0.55 if panel.is_land_cover else 0.25)
        if panel.ground_truth:
            self._draw_contours(
                canvas, window, panel.ground_truth, lambda label: GROUND_TRUTH_COLOR
            )
        contour_objects = detections[~detections.has_polygon] if panel.is_land_cover else detections
        self._draw_contours(canvas, window, contour_objects, self._colors.__getitem__)
        for row, box in (
            self._find_visible_boxes(self._boxes, window) if self._show_captions else ()
        ):
            label, score = detections.labels[row], detections.scores[row]
            text = label[:_MAX_LABEL_LENGTH] + ("" if math.isnan(score) else f" {score:.2f}")
            caption = render_label(text, self._colors[label], self._text_px)
            top = box[1] - len(caption) - self._dot_px * (box[3] < box[1])  # Above a point's dot.
            paste_patch(canvas, caption, box[0], max(top, -window.y0))
        top = -window.y0
        for line in self._legend:
            paste_patch(canvas, line, -window.x0, top)
            top += len(line)
        return canvas

    def _draw_contours(
        self, canvas: Canvas, window: Window, objects: Detections, get_color: Callable[[str], Color]
    ) -> None:
        points, is_point = objects.points, objects.is_point | self._use_centers
        if self._use_centers:
            points = np.where(np.isnan(points), get_box_centers(objects.boxes), points)
        dots = points * self.view.scale[:2] - window[:2]
        # Ground truth is drawn first, and remains visible as a ring around a prediction's dot.
        is_ring = self._use_centers and objects is self.panel.ground_truth
        radius = self._dot_px + is_ring * (1 + self._line_px)
        for row, box in self._find_visible_boxes(objects.boxes * self.view.scale, window):
            color = get_color(objects.labels[row])
            if not math.isnan(dots[row, 0]):
                center = np.floor(dots[row].clip(-1e6, 1e6)).astype(int).tolist()
                if radius > 1:
                    cv2.circle(canvas, center, radius + 1, _DOT_BORDER_COLOR, cv2.FILLED)
                cv2.circle(canvas, center, radius, color, cv2.FILLED)
            if is_point[row]:
                continue
            if (polygon := objects.polygons[row]) is None:
                cv2.rectangle(canvas, box[:2], box[2:], color, self._line_px)
                continue
            rings = map(shapely.get_coordinates, shapely.get_rings(shapely.get_parts(polygon)))
            lines = [(ring * self.view.scale[:2] - 0.5).round() - window[:2] for ring in rings]
            cv2.polylines(canvas, [p.astype(np.int32) for p in lines], True, color, self._line_px)

    def _find_visible_boxes(
        self, boxes: NDArray[np.float64], window: Window
    ) -> list[tuple[int, list[int]]]:
        """Return the index and window coordinates of each visible box, in reverse order.

        The first objects have the highest scores, and are thus drawn on top.
        """
        margin = _MAX_LABEL_LENGTH * self._text_px * self._show_captions + 2 * self._dot_px + 2
        local_boxes = (boxes - window[:2] * 2).clip(-1e6, 1e6).round().astype(int) - [0, 0, 1, 1]
        is_visible = (local_boxes[:, 2:] > -margin) & (
            local_boxes[:, :2] < [window.width + margin, window.height + margin]
        )
        rows = np.flatnonzero(is_visible.all(axis=1))[::-1]
        return list(zip(rows.tolist(), local_boxes[rows].tolist(), strict=True))

    @cached_property
    def _legend(self) -> list[Canvas]:
        """The legend rows: each class's area fraction for land cover, or its object count."""
        panel, lines = self.panel, list[tuple[str, Color]]()
        if panel.captions is False or (
            self._show_captions and not self._mask_annotator and not panel.title
        ):
            return []
        if self._mask_annotator and panel.is_land_cover:
            entries = [
                (name, f"{n:.1%}")
                for name, n in self._mask_annotator.compute_class_fractions().items()
                if n
            ]
        else:
            entries = [
                (name, str(n)) for name, n in Counter(panel.sample.objects.labels).most_common()
            ]
        lines += [(panel.title, (255, 255, 255))] if panel.title else []
        lines += [
            (f"{name[:_MAX_LABEL_LENGTH]}: {n}", self._colors[name]) for name, n in entries[:20]
        ]
        lines += (
            []
            if panel.ground_truth is None
            else [(f"ground truth: {len(panel.ground_truth)}", GROUND_TRUTH_COLOR)]
        )
        return [render_label(text, color, self._text_px) for text, color in lines]
