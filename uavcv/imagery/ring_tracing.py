"""Vectorized tracing of a raster's regions into polygons, using only their corner vertices.

GDAL's polygonize gives the same result, but takes three times as long and holds the GIL.
"""

import numpy as np
import shapely

from uavcv.core.boxes import Array, BoolArray, IndexArray
from uavcv.core.polygons import GeometryArray

# The four pixels around a corner are numbered 0 to 3, row by row. A ring turns there around one of
# them: a pixel of its own region (convex, types 0 to 3) or of another (concave, types 4 to 7).
_VERTEX_TYPE_COUNT = 8
_SHELL_START_TYPE = 3


def trace_polygons(values: Array, left: int = 0, top: int = 0) -> tuple[GeometryArray, IndexArray]:
    """Return the polygon and the value of each 4-connected region of one nonzero value."""
    padded = np.pad(values, 1)
    height, width = padded.shape
    flat = padded.ravel()
    changes_x, changes_y = flat[:-1] != flat[1:], flat[:-width] != flat[width:]
    corners = np.flatnonzero(
        (changes_x[:-width] | changes_x[width:]) & (changes_y[:-1] | changes_y[1:])
    )
    neighbors = flat[corners + np.array([[0], [1], [width], [width + 1]])]
    horizontal, vertical, opposite = (neighbors[np.arange(4) ^ step] for step in (1, 2, 3))
    is_convex = (neighbors != 0) & (neighbors != horizontal) & (neighbors != vertical)
    is_concave = (
        (opposite != 0)
        & (opposite == horizontal)
        & (opposite == vertical)
        & (opposite != neighbors)
    )
    vertices = np.flatnonzero(np.vstack([is_convex, is_concave]).T)
    if not len(vertices):
        return np.empty(0, object), np.empty(0, np.intp)
    corner, vertex_type = np.divmod(vertices, _VERTEX_TYPE_COUNT)
    y, x = np.divmod(corners[corner], width)

    # Along one side of a grid line, the vertices that begin and end an edge alternate.
    is_rightward, is_downward, concave = vertex_type & 1, vertex_type >> 1 & 1, vertex_type >> 2
    is_below, is_right = is_downward ^ concave, is_rightward ^ concave
    by_row = ((is_below * height + y) * width + x) * 2 + is_rightward
    by_column = ((is_right * width + x) * height + y) * 2 + is_downward
    column_order = np.argsort(by_column)
    is_horizontal = is_below != is_rightward
    successors = np.where(is_horizontal, *map(_pair_consecutive, (by_row.argsort(), column_order)))

    # A ring that touches itself at a corner is not valid. It becomes two, one of them a hole.
    ring, _ = _find_cycles(successors, is_horizontal)
    touch_corners, pixel = np.nonzero((is_convex & is_convex[::-1] & (neighbors == opposite))[:2].T)
    pairs = np.searchsorted(
        vertices, touch_corners * _VERTEX_TYPE_COUNT + np.array([pixel, 3 - pixel])
    )
    pairs = pairs[:, ring[pairs[0]] == ring[pairs[1]]]
    successors[pairs] = successors[pairs[::-1]]
    ring, steps = _find_cycles(successors, is_horizontal)

    # Left of a hole lies its own region, as far as the edge of its shell or of an earlier hole.
    ring_starts = np.flatnonzero(steps == 0)
    holes = ring_starts[vertex_type[ring_starts] != _SHELL_START_TYPE]
    edges = np.flatnonzero(changes_x)
    edge_x = edges[np.searchsorted(edges, corners[corner[holes]] + width) - 1] % width
    search_keys = ((width + edge_x) * height + y[holes]) * 2 + 1
    shell = np.arange(len(vertices))
    shell[holes] = ring[
        column_order[np.searchsorted(by_column[column_order], search_keys, "right") - 1]
    ]
    while (shell[holes] != (ancestors := shell[shell[holes]])).any():
        shell[holes] = ancestors

    lengths = np.bincount(ring)
    order = np.empty_like(ring)
    order[lengths.cumsum()[ring] - np.where(steps, steps, lengths[ring])] = np.arange(len(ring))
    points = np.column_stack([x + left, y + top]).take(order, axis=0)
    ring_indices = np.arange(len(ring_starts)).repeat(lengths[ring_starts])
    rings = shapely.linearrings(points, indices=ring_indices)
    order = np.argsort(shell[ring_starts], kind="stable")
    is_shell = shell[ring_starts[order]] == ring_starts[order]
    polygons = shapely.polygons(rings[order], indices=is_shell.cumsum() - 1)
    return polygons, neighbors[_SHELL_START_TYPE, corner[ring_starts[order][is_shell]]].astype(
        np.intp
    )


def _pair_consecutive(order: IndexArray) -> IndexArray:
    """Return each element's partner, where consecutive pairs in `order` are partners."""
    counterparts = np.empty_like(order)
    counterparts[order] = order.reshape(-1, 2)[:, ::-1].ravel()
    return counterparts


def _find_cycles(successors: IndexArray, is_even: BoolArray) -> tuple[IndexArray, IndexArray]:
    """Return the minimum of each element's cycle, and the number of steps that lead to it.

    `is_even` alternates along each cycle, so pointer jumping needs only half of the elements.

    >>> [array.tolist() for array in _find_cycles(np.array([2, 0, 3, 1]), np.array([1, 0, 0, 1]))]
    [[0, 0, 0, 0], [0, 1, 3, 2]]
    """
    even = np.flatnonzero(is_even)
    odd = successors[even]
    jumps, distance = (is_even.cumsum() - 1)[successors[odd]], 2
    best = np.minimum(even << 32, (odd << 32) + 1)  # High bits: element. Low bits: steps.
    while ((candidates := best.take(jumps) + distance) < best).any():
        best, jumps, distance = np.minimum(best, candidates), jumps.take(jumps), 2 * distance
    result = np.empty_like(successors)
    result[even] = best
    result[odd] = np.minimum(odd << 32, result[successors[odd]] + 1)
    return result >> 32, result & 2**32 - 1
