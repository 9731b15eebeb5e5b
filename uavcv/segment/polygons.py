"""The choice among SAM's masks for a prompt, and its conversion to a polygon."""

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray
from uavcv.core.polygons import Geometry, extract_polygons, from_parts
from uavcv.models.decoding import Float32Array
from uavcv.models.masks import polygonize_positive
from uavcv.models.sam import Masks

# Parts and holes smaller than this fraction of the largest part are noise.
_MIN_PART_FRACTION = 0.05
# A mask that fills less than this fraction of its box is a failure.
_MIN_BOX_FRACTION = 0.02
_TOLERANCE_CELLS = 0.08


def build_box_polygon(masks: Masks, bounds: FloatArray, box: Geometry) -> tuple[Geometry, float]:
    """Return the polygon inside `box` and its score, or else `box` with a score of 0.

    `bounds` is the extent of the masks, in the pixels of `box`.
    """
    polygon = _trace_polygon(masks.logits[0], bounds, box)
    if polygon.area <= _MIN_BOX_FRACTION * box.area:
        return box, 0
    return _remove_noise(polygon), float(masks.scores[0])


def build_point_polygon(
    masks: Masks, bounds: FloatArray, point: FloatArray, neighbors: FloatArray, limit: Geometry
) -> tuple[Geometry, float]:
    """Return the best polygon around `point` within `limit`, and its score.

    A point is ambiguous between a part, an object and a group. A mask that contains one of the
    `neighbors`, the points of other objects, is a group, and is chosen last.
    """
    shape = np.array(masks.logits.shape[:0:-1])
    cell = (point - bounds[:2]) / (bounds[2:] - bounds[:2]) * shape
    x, y = np.clip(np.floor([cell - 0.5, cell + 0.5]), 0, shape - 1).astype(int).T
    candidates = []
    for logits, score in zip(masks.logits[1:], masks.scores[1:].tolist(), strict=True):
        offset = min(0, logits[np.ix_(y, x)].min() - 0.1)  # The point must be inside.
        parts = shapely.get_parts(_trace_polygon(logits - offset, bounds, limit))
        polygon = parts[shapely.distance(parts, shapely.Point(point)).argmin()]
        neighbor_count = shapely.contains_xy(polygon, *neighbors.T).sum()
        candidates.append(((-neighbor_count, score), polygon))
    (_, score), polygon = max(candidates, key=lambda candidate: candidate[0])
    return _remove_noise(polygon), score


def _trace_polygon(logits: Float32Array, bounds: FloatArray, limit: Geometry) -> Geometry:
    """Return the positive region inside `limit`. Edge values extend to `bounds`."""
    x, y = (
        start + (np.arange(-1, count + 1) + 0.5) * (stop - start) / count
        for start, stop, count in zip(bounds[:2], bounds[2:], logits.shape[::-1], strict=True)
    )
    region = polygonize_positive(x, y, np.pad(logits, 1, "edge"))
    region = shapely.simplify(region, _TOLERANCE_CELLS * (x[1] - x[0]))
    return extract_polygons(shapely.make_valid(region, method="structure") & limit)


def _remove_noise(polygon: Geometry) -> Geometry:
    parts = shapely.get_parts(polygon)
    min_area = _MIN_PART_FRACTION * shapely.area(parts).max()
    return from_parts(
        [
            shapely.Polygon(
                part.exterior, [r for r in part.interiors if shapely.Polygon(r).area >= min_area]
            )
            for part in parts
            if part.area >= min_area
        ]
    )
