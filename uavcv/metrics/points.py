"""The rule that matches predictions to ground truth when either are points, such as tree stems."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray, IndexArray, find_intersecting_pairs
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError
from uavcv.labels.dataset import Sample
from uavcv.labels.projection import attach_georef

Distance = tuple[float, str]
"""A length and its unit, `px` or `m`."""
DEFAULT_DISTANCE: Distance = (10, "px")


@dataclass(frozen=True)
class PointRule:
    """A point matches a shape that contains it, or a point within `distance`."""

    distance: Distance
    radii_px: FloatArray
    """`distance` in the pixels of each image."""
    use_centers: bool
    """If True, every shape is reduced to its center."""

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], max_distance: Distance | None) -> Self:
        length, unit = distance = max_distance or DEFAULT_DISTANCE
        pixel_sizes = [_get_gsd_m(sample) if unit == "m" else 1 for sample in samples]
        return cls(distance, length / np.array(pixel_sizes), bool(max_distance))

    def to_dict(self) -> dict[str, str]:
        length, unit = self.distance
        match = "distance" if self.use_centers else "containment"
        return {"match": match, "max_distance": f"{length:g}{unit}"}

    def find_pairs(
        self,
        predictions: Detections,
        targets: Detections,
        image_indices: IndexArray,
        groups: tuple[IndexArray, IndexArray],
    ) -> tuple[IndexArray, IndexArray, FloatArray]:
        """Return the prediction index, target index and distance of each pair that may match.

        `image_indices` is that of each prediction. Only objects of the same group are paired.
        """
        radii = self.radii_px[image_indices]
        search_boxes = predictions.boxes + radii[:, None] * [-1, -1, 1, 1]
        a, b = find_intersecting_pairs(search_boxes, targets.boxes, groups)
        predicted_centers, target_centers = _get_centers(predictions)[a], _get_centers(targets)[b]
        distances = np.hypot(*(predicted_centers - target_centers).T)
        is_match = distances <= radii[a]
        uses_prediction = ~predictions.is_point[a] & (not self.use_centers)
        uses_target = ~targets.is_point[b] & (
            targets.ignore[b] | (~uses_prediction & (not self.use_centers))
        )
        for rows, objects, indices, centers in (
            (uses_prediction, predictions, a, target_centers),
            (uses_target, targets, b, predicted_centers),
        ):
            shapes = objects.geometries[indices[rows]]
            is_match[rows] = shapely.intersects_xy(shapes, *centers[rows].T)
        return a[is_match], b[is_match], distances[is_match]


def _get_centers(objects: Detections) -> FloatArray:
    centroids = shapely.bounds(shapely.centroid(objects.geometries)).reshape(-1, 4)[:, :2]
    return np.where(np.isnan(objects.points), centroids, objects.points)


def _get_gsd_m(sample: Sample) -> float:
    if not (georef := attach_georef(sample).georef):
        raise UavcvError(f"{sample.image}: has no georeference; give --max-distance in px")
    return float(np.mean(georef.gsd_m))
