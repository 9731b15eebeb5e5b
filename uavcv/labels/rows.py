"""`LabelRow`, one object as a format reader parses it, and the errors of parsing a row."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uavcv.core.boxes import FloatArray
from uavcv.core.detections import Detections, Feature
from uavcv.core.oriented_boxes import from_cxcywhr, to_quadrilaterals
from uavcv.core.polygons import COORDINATE_DECIMALS, Geometry, from_ring


class LabelRow(NamedTuple):
    box: Sequence[float]
    label: str
    score: float = math.nan
    ignore: bool = False
    polygon: Geometry = None
    area: float = math.nan
    record: Feature | None = None
    is_oriented: bool = False
    point: Sequence[float] = (math.nan, math.nan)


class UnsupportedShape(Exception):
    """A row is valid, but has no area: a point, a line or an image-level tag."""

    def __init__(self, shape_type: str, label: str | None = None) -> None:
        self.shape_type, self.label = shape_type, label


class InvalidGeometry(ValueError):
    """A row is understood and describes no region, so `clean` loses nothing by dropping it."""


class TruncatedRow(ValueError):
    """A row has too few values. It is invalid only if its file has complete rows too."""


def to_detections(rows: Sequence[LabelRow]) -> Detections:
    columns: list[Any] = list(zip(*rows, strict=True)) or [()] * len(LabelRow._fields)
    boxes, labels, scores, ignore, polygons, areas, records, is_oriented, points = columns
    return Detections.from_arrays(
        boxes,
        labels,
        scores=scores,
        ignore=ignore,
        polygons=polygons,
        annotated_areas=areas,
        records=records,
        is_oriented=is_oriented,
        points=np.fromiter(chain.from_iterable(points), np.float64).reshape(-1, 2),
    )


def build_polygon_row(polygon: Geometry, label: str, **fields: Any) -> LabelRow:
    if polygon.is_empty:
        raise InvalidGeometry("its polygon is empty")
    return LabelRow(polygon.bounds, label, polygon=polygon, **fields)


def build_oriented_row(corners: ArrayLike, label: str, **fields: Any) -> LabelRow:
    """Build the row of an oriented box from its four corners, in order around it."""
    ring = np.asarray(corners, np.float64).reshape(4, 2)
    if not np.isfinite(ring).all():
        raise InvalidGeometry("its oriented box is not finite")
    return build_polygon_row(to_quadrilaterals(ring), label, is_oriented=True, **fields)


def build_rotated_row(cxcywhr: Sequence[float], label: str, **fields: Any) -> LabelRow:
    """Build the row of an oriented box from its center, size and clockwise angle in radians."""
    return build_oriented_row(to_corners(cxcywhr), label, **fields)


def build_point_row(x: float, y: float, label: str, **fields: Any) -> LabelRow:
    return LabelRow((x, y, x, y), label, point=(x, y), **fields)


def build_polygon(points: ArrayLike) -> Geometry:
    """Build the polygon of a row that is known to be one."""
    ring = np.asarray(points, np.float64).reshape(-1, 2)
    try:
        return from_ring(ring)
    except ValueError as error:
        raise InvalidGeometry(str(error)) from None


def apply_corners(row: LabelRow, corners: ArrayLike) -> LabelRow:
    """Return `row` with the oriented box of `corners` in place of its geometry."""
    oriented = build_oriented_row(corners, row.label)
    return row._replace(box=oriented.box, polygon=oriented.polygon, is_oriented=True, area=math.nan)


def to_corners(cxcywhr: Sequence[float]) -> FloatArray:
    """Convert a center, a size and a clockwise angle in radians to four corners."""
    if min(cxcywhr[2:4]) < 0:
        raise InvalidGeometry("its oriented box has a negative size")
    with np.errstate(invalid="ignore"):
        return from_cxcywhr(np.array([cxcywhr], np.float64))[0].round(COORDINATE_DECIMALS) + 0.0


def pop_rotation(box: Sequence[float], attributes: dict[str, Any]) -> FloatArray | None:
    """Remove CVAT's `rotation` attribute, and return the rotated corners, or None if it is 0."""
    if not attributes.get("rotation"):
        return None
    (x0, y0, x1, y1), angle = box, math.radians(float(attributes.pop("rotation")))
    return to_corners(((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, angle))
