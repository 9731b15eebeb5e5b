"""Objects as the three shapes that annotation editors draw: rectangles, polygons and points."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely

from uavcv.core import polygons
from uavcv.core.boxes import get_box_centers, get_box_sizes
from uavcv.core.detections import Detections
from uavcv.core.oriented_boxes import from_cxcywhr, get_corners, to_cxcywhr
from uavcv.labels.export import DatasetExport

_MAX_CORNER_SHIFT_PX = 1
"""An oriented box that is further than this from a rectangle is written as a polygon."""


def iter_editor_shapes(
    export: DatasetExport, objects: Detections
) -> Iterator[tuple[str, list[Any]]]:
    """Yield each object's shape type and values.

    A `rectangle` has its center x and y, width, height, and clockwise degrees from 0 to 360.
    A `polygon` and a `point` have a list of [x, y].
    """
    boxes, is_rectangle = objects.boxes, ~objects.has_polygon & ~objects.is_point
    rectangles = np.column_stack([get_box_centers(boxes), get_box_sizes(boxes), boxes[:, 0] * 0])
    if (rows := objects.is_oriented).any():
        corners = get_corners(objects.polygons[rows])
        rectangles[rows] = to_cxcywhr(corners)
        offsets = from_cxcywhr(rectangles[rows])[:, :, None] - corners[:, None]
        shifts = np.linalg.norm(offsets, axis=3).min(axis=2).max(axis=1)
        is_rectangle[rows] = shifts <= _MAX_CORNER_SHIFT_PX
    rectangles[:, 4] = (np.degrees(rectangles[:, 4]) % 360).round(6) % 360
    for values, has_rectangle, polygon in zip(
        rectangles.tolist(), is_rectangle.tolist(), objects.polygons, strict=True
    ):
        if has_rectangle:
            yield "rectangle", values
        elif polygon is None:
            yield "point", [values[:2]]
        else:
            part_count = shapely.get_num_geometries(polygon)
            export.losses["holes"] += bool(polygons.has_holes(polygon) or part_count > 1)
            yield "polygon", polygons.to_ring(polygon).tolist()
