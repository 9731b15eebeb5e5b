"""Containment and clipping of shapes, each paired with a zone.

Boxes in convex quadrilaterals, such as grid cells, are computed with NumPy on complex points, which
is twenty times as fast as Shapely's intersection.
"""

from typing import NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray

from uavcv.core.boxes import BoolArray, FloatArray, IndexArray
from uavcv.core.polygons import GeometryArray, repair_polygons
from uavcv.core.shape_array import ShapeArray

ComplexArray = NDArray[np.complex128]


class Edges(NamedTuple):
    """The directed edges of polygons, with the interior on the left."""

    starts: ComplexArray
    ends: ComplexArray
    polygon_indices: IndexArray

    @classmethod
    def from_shapes(cls, shapes: GeometryArray, indices: IndexArray) -> Self:
        shapes = np.where(shapely.area(shapes) > 0, shapes, np.array(None))
        parts, shape_indices = shapely.get_parts(shapely.orient_polygons(shapes), return_index=True)
        rings, part_indices = shapely.get_rings(parts, return_index=True)
        coordinates, ring_indices = shapely.get_coordinates(rings, return_index=True)
        points, rows = to_complex(coordinates), np.flatnonzero(np.diff(ring_indices) == 0)
        polygon_indices = indices[shape_indices[part_indices[ring_indices[rows]]]]
        return cls(points[rows], points[rows + 1], polygon_indices)

    @classmethod
    def from_rings(cls, points: ComplexArray, ring_indices: IndexArray) -> Self:
        """Connect open, counterclockwise rings."""
        return cls(points, points[_find_successors(ring_indices)], ring_indices)

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class ZoneClipper:
    """Methods take the index of a zone for each of their points or shapes."""

    def __init__(self, zone_shapes: GeometryArray) -> None:
        self._shapes = zone_shapes
        self._corners, self._is_convex = _orient_corners(ShapeArray.from_shapes(zone_shapes))
        self._directions = (np.roll(self._corners, -1, axis=1) - self._corners).conj()
        shapely.prepare(zone_shapes[~self._is_convex])

    def contains_points(self, points: FloatArray, zones: IndexArray) -> BoolArray:
        offsets = to_complex(points)[:, None] - self._corners[zones]
        is_inside = ((offsets * self._directions[zones]).imag > 0).all(axis=1)
        rows = ~self._is_convex[zones]
        is_inside[rows] = shapely.contains_xy(self._shapes[zones[rows]], *points[rows].T)
        return is_inside

    def clip(self, shapes: ShapeArray, zones: IndexArray, indices: IndexArray) -> Edges:
        """Return the part of each shape in its zone. The ascending `indices` label the edges."""
        corners, is_convex = _orient_corners(shapes)
        is_simple = is_convex & self._is_convex[zones]
        sides = list(zip(self._corners.T[:, zones], self._directions.T[:, zones], strict=True))
        columns, is_inside = corners.T.copy(), is_simple.copy()
        for origins, directions in sides:
            is_inside &= (((columns - origins) * directions).imag >= 0).all(axis=0)
        rows = np.flatnonzero(is_convex & ~is_simple)
        is_inside[rows] = shapely.contains_properly(
            self._shapes[zones[rows]], shapes[rows].to_shapes()
        )
        inner = Edges(
            corners[is_inside].ravel(),
            np.roll(corners[is_inside], -1, axis=1).ravel(),
            indices[is_inside].repeat(4),
        )
        rows = np.flatnonzero(is_simple & ~is_inside)
        points, rows = corners[rows].ravel(), rows.repeat(4)
        for origins, directions in sides:
            distances = ((points - origins[rows]) * directions[rows]).imag
            points, rows = _clip_to_half_planes(points, rows, distances)
        is_other = ~is_simple & ~is_inside
        others = clip_shapes(shapes[is_other].to_shapes(), self._shapes[zones[is_other]])
        return Edges.concatenate(
            [
                inner,
                Edges.from_rings(points, indices[rows]),
                Edges.from_shapes(others, indices[is_other]),
            ]
        )


def clip_shapes(shapes: GeometryArray, masks: GeometryArray) -> GeometryArray:
    """Clip each shape to its mask. Testing containment first avoids most intersections."""
    shapely.prepare(masks)
    rows = ~shapely.contains_properly(masks, shapes)
    result = shapes.copy()
    result[rows] = shapely.intersection(repair_polygons(shapes[rows]), masks[rows])
    return result


def to_complex(points: FloatArray) -> ComplexArray:
    return np.ascontiguousarray(points).view(np.complex128)[..., 0]


def _orient_corners(shapes: ShapeArray) -> tuple[ComplexArray, BoolArray]:
    """Return (N, 4) counterclockwise corners, and whether each shape is a convex quadrilateral."""
    corners = to_complex(shapes.corners)
    sides = np.roll(corners, -1, axis=1) - corners
    orientations = np.sign((sides.conj() * np.roll(sides, -1, axis=1)).imag) @ np.full(4, 0.25)
    return np.where(orientations[:, None] < 0, corners[:, ::-1], corners), abs(orientations) == 1


def _find_successors(ring_indices: IndexArray) -> IndexArray:
    """Return the index of each point's successor in its ring."""
    successors = np.arange(1, len(ring_indices) + 1)
    starts = np.flatnonzero(np.diff(ring_indices, prepend=-1))
    successors[np.roll(starts, -1) - 1] = starts
    return successors


def _clip_to_half_planes(
    points: ComplexArray, ring_indices: IndexArray, distances: FloatArray
) -> tuple[ComplexArray, IndexArray]:
    """Keep the part of each ring where `distances` is not negative (Sutherland-Hodgman)."""
    successors, is_inside = _find_successors(ring_indices), distances >= 0
    is_crossing = is_inside != is_inside[successors]
    a, b = np.flatnonzero(is_crossing), successors[is_crossing]
    counts = is_inside.astype(np.intp) + is_crossing
    clipped = points.repeat(counts)
    fractions = distances[a] / (distances[a] - distances[b])
    clipped[counts.cumsum()[a] - 1] = points[a] + fractions * (points[b] - points[a])
    return clipped, ring_indices.repeat(counts)
