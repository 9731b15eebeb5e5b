"""Geometry of axis-aligned boxes, as (N, 4) arrays of x0, y0, x1, y1."""

from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.intp]
BoolArray = NDArray[np.bool_]


def from_cxcywh(rows: FloatArray) -> FloatArray:
    """Convert rows of center x, center y, width and height to boxes."""
    return np.hstack([rows[:, :2] - rows[:, 2:] / 2, rows[:, :2] + rows[:, 2:] / 2])


def get_box_centers(boxes: FloatArray) -> FloatArray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def get_box_sizes(boxes: FloatArray) -> FloatArray:
    return np.maximum(boxes[:, 2:] - boxes[:, :2], 0)


def compute_box_areas(boxes: FloatArray) -> FloatArray:
    return np.multiply(*get_box_sizes(boxes).T)


def clip_boxes(boxes: FloatArray, bounds: ArrayLike) -> FloatArray:
    """Clip boxes to `bounds`, of shape (4,) or (N, 4)."""
    limits = np.asarray(bounds)
    return np.clip(boxes, limits[..., [0, 1, 0, 1]], limits[..., [2, 3, 2, 3]])


def compute_iou(a: FloatArray, b: FloatArray) -> FloatArray:
    """Compute the intersection over union of corresponding rows.

    >>> compute_iou(np.array([[0.0, 0, 2, 2]]), np.array([[1.0, 0, 3, 2]])).round(3).tolist()
    [0.333]
    """
    intersection = compute_box_areas(clip_boxes(a, b))
    return intersection / np.maximum(
        compute_box_areas(a) + compute_box_areas(b) - intersection, 1e-12
    )


def find_intersecting_pairs(
    a: FloatArray, b: FloatArray, groups: tuple[IndexArray, IndexArray]
) -> tuple[IndexArray, IndexArray]:
    """Return the indices into `a` and `b` of all intersecting or touching pairs in the same group.

    Groups are offset along x so that one spatial index serves them all in near-linear time.
    """
    if not len(a) or not len(b):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    group_offset = np.array([1, 0, 1, 0]) * (2 * max(np.abs(a).max(), np.abs(b).max()) + 1)
    left, right = (
        shapely.box(*(boxes + group[:, None] * group_offset).T)
        for boxes, group in zip((a, b), groups, strict=True)
    )
    a_indices, b_indices = shapely.STRtree(right).query(left)
    return a_indices, b_indices


def match_greedily(left: IndexArray, right: IndexArray) -> IndexArray:
    """Match candidate pairs in the given order, using each element of either side at most once.

    Returns the indices of the accepted pairs. Each round accepts every pair that is the first for
    both of its elements, which is equivalent to a sequential scan.

    >>> match_greedily(np.array([0, 1, 1, 2]), np.array([0, 0, 1, 1])).tolist()
    [0, 2]
    """
    matches, remaining = [np.empty(0, np.intp)], np.arange(len(left))
    while len(remaining):
        first_indices = [np.unique(side[remaining], return_index=True)[1] for side in (left, right)]
        matched = remaining[np.intersect1d(first_indices[0], first_indices[1], assume_unique=True)]
        matches.append(matched)
        remaining = remaining[
            ~np.isin(left[remaining], left[matched]) & ~np.isin(right[remaining], right[matched])
        ]
    return np.sort(np.concatenate(matches))
