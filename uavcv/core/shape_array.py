"""An array of geometries that stores quadrilaterals, such as located boxes, as plain numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely

from uavcv.core.boxes import BoolArray, FloatArray, IndexArray
from uavcv.core.polygons import GeometryArray


@dataclass(frozen=True)
class ShapeArray:
    """Takes an eighth of the memory of Shapely's quadrilaterals, and computes with NumPy.

    >>> shapes = ShapeArray.from_shapes(np.array([shapely.box(0, 0, 4, 2), shapely.Point(7, 8)]))
    >>> shapes.centroids.tolist(), shapes.is_quadrilateral.tolist()
    ([[2.0, 1.0], [7.0, 8.0]], [True, False])
    """

    corners: FloatArray
    """(N, 4, 2); NaN for the other geometries."""
    others: GeometryArray
    """None for quadrilaterals."""

    @classmethod
    def from_corners(cls, corners: FloatArray) -> Self:
        return cls(np.ascontiguousarray(corners), np.full(len(corners), None))

    @classmethod
    def from_shapes(cls, shapes: GeometryArray) -> Self:
        is_polygon = shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON
        rows = is_polygon & (shapely.get_num_coordinates(shapes) == 5)
        corners = np.full((len(shapes), 4, 2), np.nan)
        corners[rows] = shapely.get_coordinates(shapes[rows]).reshape(-1, 5, 2)[:, :4]
        return cls(corners, np.where(rows, np.array(None), shapes))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([np.empty((0, 4, 2)), *(part.corners for part in parts)]),
            np.concatenate([np.empty(0, object), *(part.others for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, rows: BoolArray | IndexArray | slice) -> Self:
        return type(self)(self.corners[rows], self.others[rows])

    def to_shapes(self) -> GeometryArray:
        shapes, rows = self.others.copy(), self.is_quadrilateral
        shapes[rows] = shapely.polygons(self.corners[rows][:, [0, 1, 2, 3, 0]])
        return shapes

    def transform(self, function: Callable[[FloatArray], FloatArray]) -> Self:
        """Map all points with `function`, which takes an array of shape (..., 2)."""
        others, rows = self.others.copy(), ~self.is_quadrilateral
        others[rows] = shapely.transform(others[rows], function)
        return type(self)(function(self.corners), others)

    @property
    def is_quadrilateral(self) -> BoolArray:
        return ~np.isnan(self.corners[:, 0, 0])

    @property
    def bounds(self) -> FloatArray:
        corners, rows = self.corners.transpose(1, 0, 2).copy(), ~self.is_quadrilateral
        bounds = np.hstack([corners.min(axis=0), corners.max(axis=0)])
        bounds[rows] = shapely.bounds(self.others[rows])
        return bounds

    @property
    def centroids(self) -> FloatArray:
        origin, *points = self.corners.view(np.complex128)[..., 0].T
        b, c, d = points - origin
        first, second = (b.conj() * c).imag, (c.conj() * d).imag  # Two triangles' doubled areas.
        with np.errstate(invalid="ignore", divide="ignore"):
            centers = origin + ((b + c) * first + (c + d) * second) / (3 * (first + second))
        # Shapely computes the rest, which includes degenerate and self-intersecting rings.
        rows = ~(first * second > 0)
        centroids = centers[:, None].view(np.float64)
        centroids[rows] = shapely.get_coordinates(shapely.centroid(self[rows].to_shapes()))
        return centroids
