"""Alpha blending of class colors over an image."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from uavcv.core.class_names import Color
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import NearestSampler, Window, split_into_strips
from uavcv.labels.class_map import ClassMap
from uavcv.labels.dataset import Sample
from uavcv.labels.mask import compute_histogram
from uavcv.render.text import Canvas


class MaskAnnotator:
    """Blends a sample's mask or polygons over an image."""

    def __init__(
        self, sample: Sample, classes: Sequence[str], colors: Sequence[Color], view: ScaledView
    ) -> None:
        polygon_sample = replace(sample, objects=sample.objects[sample.objects.has_polygon])
        self._class_map = ClassMap(polygon_sample, classes)
        self._view = view
        self._classes = classes
        self._colors = np.zeros((256, 3), np.uint8)
        self._colors[1 : len(colors) + 1] = np.reshape(colors, (-1, 3))

    def annotate(self, canvas: Canvas, window: Window, opacity: float) -> None:
        scale = 1 / self._view.scale[:2]
        bounds = self._view.image.bounds
        for strip in split_into_strips(window, int(2**22 / scale.prod())):
            nearest = NearestSampler.from_window(strip, scale[0], scale[1], bounds)
            region = canvas[strip.get_slices(window)]
            class_ids = nearest.sample(self._class_map.read(nearest.window), nearest.window)
            blended = cv2.addWeighted(
                region, 1 - opacity, self._colors.take(class_ids, 0), opacity, 0
            )
            cv2.copyTo(
                blended, ((class_ids > 0) & (class_ids <= len(self._classes))).view("u1"), region
            )

    def compute_class_fractions(self) -> dict[str, float]:
        """Return each class's fraction of the image area, including nodata."""
        counts = sum(
            compute_histogram(self._class_map.read(w))
            for w in split_into_strips(self._view.image.bounds, 2**22)
        )
        return dict(
            zip(self._classes, (np.divide(counts, np.sum(counts)))[1:].tolist(), strict=False)
        )
