"""The choice of few windows that show each prompt whole, at a scale that suits its size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from uavcv.core.boxes import FloatArray, IndexArray, clip_boxes, get_box_centers, get_box_sizes

# A window's side in image pixels is this multiple of the median object size, within the limits.
_SIDE_PER_OBJECT, _MIN_SIDE_PX, _MAX_SIDE_PX = 12, 448, 1024
# An image up to this many times that side is one window, instead of up to four.
_WHOLE_IMAGE_FACTOR = 1.5
_CONTEXT_FRACTION = 0.04
# The assumed size of an object at a point, unless the next point is nearer than this.
_POINT_OBJECT_PX = 64


class PromptWindow(NamedTuple):
    side_px: int
    center: FloatArray
    rows: IndexArray
    """The indices of the prompts that it contains."""


def estimate_object_sizes(boxes: FloatArray) -> FloatArray:
    """Return each box's longer side or, for an empty box, the distance to the nearest other."""
    sizes = get_box_sizes(boxes).max(axis=1)
    if (is_point := sizes == 0).any():
        from scipy.spatial import KDTree  # Deferred: boxes do not need SciPy.

        points = boxes[is_point, :2]
        distances = KDTree(np.unique(points, axis=0)).query(points, [2])[0][:, 0]
        sizes[is_point] = distances.clip(max=_MAX_SIDE_PX)
    return sizes


def plan_windows(
    boxes: FloatArray, sizes: FloatArray, image_size: tuple[int, int], side_px: int | None = None
) -> Iterator[PromptWindow]:
    """Assign each box to one window. A box too large for `side_px` gets a larger window."""
    is_point, image_side = ~get_box_sizes(boxes).any(axis=1), max(image_size)
    if not side_px:
        median_size = np.median(np.where(is_point, sizes.clip(max=_POINT_OBJECT_PX), sizes))
        side_px = int(np.clip(_SIDE_PER_OBJECT * median_size, _MIN_SIDE_PX, _MAX_SIDE_PX))
        side_px = image_side if image_side <= _WHOLE_IMAGE_FACTOR * side_px else side_px
    levels = np.ceil(np.log2(np.where(is_point, 0, sizes / (0.6 * side_px)).clip(1)))
    sides = np.minimum(side_px * 2**levels, image_side).astype(int)
    margins = np.maximum(_CONTEXT_FRACTION * sides, is_point * sizes.clip(max=0.3 * sides))
    extents = clip_boxes(boxes + np.outer(margins, [-1, -1, 1, 1]), (0, 0, *image_size))
    for side in np.unique(sides).tolist():
        for band in _group_intervals(extents[:, 1::2], np.flatnonzero(sides == side), side):
            for rows in _group_intervals(extents[:, ::2], band, side):
                bounds = np.hstack([extents[rows, :2].min(axis=0), extents[rows, 2:].max(axis=0)])
                yield PromptWindow(side, get_box_centers(bounds[None])[0], rows)


def _group_intervals(intervals: FloatArray, rows: IndexArray, length: int) -> Iterator[IndexArray]:
    """Split `rows` into the fewest groups whose (start, stop) intervals each span `length`.

    >>> intervals = np.array([[0, 4], [2, 11], [5, 9], [12, 14]])
    >>> [rows.tolist() for rows in _group_intervals(intervals, np.arange(4), 10)]
    [[0, 2], [1], [3]]
    """
    rows = rows[np.argsort(intervals[rows, 0], kind="stable")]
    while len(rows):
        is_inside = intervals[rows, 1] <= intervals[rows[0], 0] + length
        yield rows[is_inside]
        rows = rows[~is_inside]
