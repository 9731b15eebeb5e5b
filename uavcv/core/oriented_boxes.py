"""Geometry of oriented boxes, as (N, 4, 2) arrays of corners in order around each box.

Angles are in radians, clockwise as displayed, from the x axis to the first edge.
"""

from collections.abc import Sequence

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.core.polygons import GeometryArray, clip_polygons

_UNIT_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def from_cxcywhr(rows: FloatArray) -> FloatArray:
    """Convert rows of center x, center y, width, height and angle to corners.

    >>> from_cxcywhr(np.array([[10, 10, 4, 2, np.pi / 2]])).round(6).tolist()
    [[[11.0, 8.0], [11.0, 12.0], [9.0, 12.0], [9.0, 8.0]]]
    """
    return rotate_points(_UNIT_CORNERS * rows[:, None, 2:4], rows[:, 4]) + rows[:, None, :2]


def rotate_points(points: FloatArray, angles: FloatArray) -> FloatArray:
    """Rotate (N, K, 2) points about the origin, by an angle for each of the N rows."""
    (x, y), cosine, sine = points.T, np.cos(angles), np.sin(angles)
    return np.stack([x * cosine - y * sine, x * sine + y * cosine]).T


def to_cxcywhr(corners: FloatArray) -> FloatArray:
    """The inverse of `from_cxcywhr`. Other quadrilaterals keep their center and area."""
    axes = _compute_axes(corners)
    widths = np.hypot(*axes[:, 0].T)
    heights = np.abs(np.linalg.det(axes)) / np.maximum(widths, 1e-12)
    angles = np.arctan2(axes[:, 0, 1], axes[:, 0, 0])
    return np.column_stack([corners.mean(axis=1), widths, heights, angles])


def to_long_edge(rows: FloatArray) -> FloatArray:
    """Make each `cxcywhr` row's width its long side, at -45 to 135 degrees, as Ultralytics does."""
    angles = rows[:, 4] + np.pi / 2 * (rows[:, 2] < rows[:, 3])
    sizes = np.sort(rows[:, 2:4], axis=1)[:, ::-1]
    return np.column_stack([rows[:, :2], sizes, (angles + np.pi / 4) % np.pi - np.pi / 4])


def from_boxes(boxes: FloatArray) -> FloatArray:
    return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def get_corner_bounds(corners: FloatArray) -> FloatArray:
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def to_quadrilaterals(corners: FloatArray) -> GeometryArray:
    return shapely.polygons(corners[..., [0, 1, 2, 3, 0], :])


def get_corners(quadrilaterals: GeometryArray) -> FloatArray:
    return shapely.get_coordinates(quadrilaterals).reshape(-1, 5, 2)[:, :4]


def fit_corners(geometries: GeometryArray) -> FloatArray:
    """Return the minimum-area rectangle around each geometry, or its bounds if it has no area."""
    rectangles = shapely.oriented_envelope(geometries)
    corners = from_boxes(shapely.bounds(geometries).reshape(-1, 4))
    is_rotated = shapely.area(rectangles) < shapely.area(shapely.polygons(corners)) * (1 - 1e-9)
    is_rotated &= shapely.get_num_coordinates(rectangles) == 5
    corners[is_rotated] = get_corners(shapely.orient_polygons(rectangles[is_rotated]))
    return corners


def clip_corners(corners: FloatArray, bounds: Sequence[float]) -> FloatArray:
    """Shrink each box along its own axes to its part inside `bounds`; NaN if there is none.

    A corner may remain outside `bounds`, since moving it alone would change the box's angle.

    >>> corners = np.array([[[-6.0, 2], [4, 2], [4, 3], [-6, 3]]])
    >>> clip_corners(corners, (1, 1, 9, 9)).round(6)[0, 0].tolist()
    [1.0, 2.0]
    """
    visible = clip_polygons(to_quadrilaterals(corners), bounds)
    points, rows = shapely.get_coordinates(visible, return_index=True)
    axes, centers = _compute_axes(corners), corners.mean(axis=1, keepdims=True)
    local_points = ((points[:, None] - centers[rows]) @ np.linalg.pinv(axes)[rows])[:, 0]
    low, high = np.full((2, len(corners), 2), np.nan)
    np.fmin.at(low, rows, local_points)
    np.fmax.at(high, rows, local_points)
    clipped = np.where(_UNIT_CORNERS < 0, low[:, None], high[:, None]) @ axes + centers
    return np.where(((high - low).prod(axis=1) > 1 - 1e-4)[:, None, None], corners, clipped)


def compute_probiou(corners: FloatArray, a: IndexArray, b: IndexArray) -> FloatArray:
    """Compute ProbIoU (Llerena et al. 2021) between the boxes at the indices `a` and `b`.

    It is 1 minus the Hellinger distance of two Gaussians with the boxes' means and covariances.
    """
    axes, centers = _compute_axes(corners), corners.mean(axis=1)
    covariances = (axes.swapaxes(1, 2) @ axes / 12).reshape(-1, 4)[:, [0, 1, 3]]
    areas = np.abs(np.linalg.det(axes))
    xx, xy, yy = (covariances[a] + covariances[b]).T / 2
    x, y = (centers[a] - centers[b]).T
    determinant = np.maximum(xx * yy - xy**2, 1e-12)
    mahalanobis = (yy * x**2 - 2 * xy * x * y + xx * y**2) / determinant
    coefficient = np.exp(-mahalanobis / 8) * np.sqrt(areas[a] * areas[b] / determinant) / 12
    return 1 - np.sqrt(np.maximum(1 - coefficient, 0))


def _compute_axes(corners: FloatArray) -> FloatArray:
    """Return (N, 2, 2) vectors: the mean of each pair of opposite edges."""
    return _UNIT_CORNERS.T @ corners
