"""The exact fraction of each pixel that each polygon covers, for many polygons at once.

Edges are split at the pixel grid, and each piece adds its signed height to the pixels on its right,
as in font rasterizers. Between two boundary pixels the fraction is constant, so it is stored as
runs, and memory grows with a polygon's perimeter instead of its area.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from uavcv.analysis.clipping import Edges
from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.core.polygons import GeometryArray
from uavcv.imagery.windows import Window

_MIN_FRACTION = 1e-9


class Runs(NamedTuple):
    """Horizontal runs of pixels, each of which one polygon covers by the same fraction."""

    shape_indices: IndexArray
    x: IndexArray
    y: IndexArray
    lengths: IndexArray
    fractions: FloatArray

    def select(self, rows: IndexArray) -> Runs:
        return Runs(
            self.shape_indices[rows],
            self.x[rows],
            self.y[rows],
            self.lengths[rows],
            self.fractions[rows],
        )

    def iter_blocks(self, block_size: tuple[int, int]) -> Iterator[tuple[Window, Runs, IndexArray]]:
        """Yield each block's runs in raster order, their bounds, and their flat start indices."""
        width, height = block_size
        runs = self._split_at_columns(width)
        (columns, x), (block_rows, y) = np.divmod(runs.x, width), np.divmod(runs.y, height)
        blocks = block_rows * (columns.max(initial=0) + 1) + columns
        for rows in group_indices(blocks, np.argsort((blocks * height + y) * width + x)):
            block = runs.select(rows)
            edges = block.x.min(), block.y[0], (block.x + block.lengths).max(), block.y[-1] + 1
            window = Window(*map(int, edges))
            yield window, block, (block.y - window.y0) * window.width + block.x - window.x0

    def _split_at_columns(self, width: int) -> Runs:
        """Split the runs that cross a multiple of `width`."""
        first_columns = self.x // width
        counts = (self.x + self.lengths - 1) // width - first_columns + 1
        if counts.max(initial=1) == 1:
            return self
        rows, steps = enumerate_repeats(counts)
        runs, columns = self.select(rows), first_columns[rows] + steps
        x = np.maximum(runs.x, columns * width)
        return runs._replace(
            x=x, lengths=np.minimum(runs.x + runs.lengths, (columns + 1) * width) - x
        )


def group_indices(keys: IndexArray, order: IndexArray | None = None) -> list[IndexArray]:
    """Return the indices of each distinct key. `order`, if given, must sort `keys`.

    >>> [group.tolist() for group in group_indices(np.array([7, 2, 7]))]
    [[1], [0, 2]]
    """
    order = keys.argsort(kind="stable") if order is None else order
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)[: len(order)]


def enumerate_repeats(counts: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Repeat each index by its count, and number the repeats.

    >>> [part.tolist() for part in enumerate_repeats(np.array([2, 0, 1]))]
    [[0, 0, 2], [0, 1, 0]]
    """
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - np.repeat(counts.cumsum() - counts, counts)


def compute_runs(shapes: GeometryArray, bounds: Window) -> Runs:
    """Rasterize valid polygons, in pixel coordinates, within `bounds`."""
    edges = Edges.from_shapes(shapes, np.arange(len(shapes)))
    x0, y0, x1, y1 = edges.starts.real, edges.starts.imag, edges.ends.real, edges.ends.imag
    rows, y, (xa, xb), (ya, yb) = _split_edges(x0, y0, x1, y1, bounds.y1)
    is_used = (y >= 0) & (y < bounds.y1) & (ya != yb)
    rows, y, xa, xb, ya, yb = (column[is_used] for column in (rows, y, xa, xb, ya, yb))
    pieces, x, (ya, yb), (xa, xb) = _split_edges(ya, xa, yb, xb, bounds.x1)
    shape_indices = edges.polygon_indices[rows[pieces]]
    # A piece covers the part of its own pixel on its right, and all of the following pixels.
    heights, stride = ya - yb, bounds.x1 + 3
    keys = (shape_indices * bounds.y1 + y[pieces]) * stride + x + 1
    own_parts = heights * (1 - ((xa + xb) / 2 - x).clip(0, 1))
    order = keys.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    keys = keys[order[starts]]
    heights, own_parts = (np.add.reduceat(v[order], starts) for v in (heights, own_parts))
    following = heights.cumsum()  # It returns to zero at the end of each row of a polygon.
    fractions = np.column_stack([following - heights + own_parts, following]).ravel()
    lengths = np.column_stack([np.ones_like(keys), np.diff(keys, append=keys[-1:]) - 1]).ravel()
    rows = np.flatnonzero((fractions > _MIN_FRACTION) & (lengths > 0))
    row_keys, x = np.divmod(keys[rows // 2] + rows % 2, stride)
    shape_indices, y = np.divmod(row_keys, bounds.y1)
    runs = Runs(shape_indices, x - 1, y, lengths[rows], fractions[rows])
    return runs.select(np.flatnonzero((runs.x >= 0) & (runs.x < bounds.x1)))


def _split_edges(
    u0: FloatArray, v0: FloatArray, u1: FloatArray, v1: FloatArray, limit: int
) -> tuple[IndexArray, IndexArray, FloatArray, FloatArray]:
    """Split edges at the integers of v. All v below 0 is cell -1, and above `limit` cell `limit`.

    Returns each piece's edge and cell, and the (2, N) u and v of its start and end.
    """
    first, last = (np.floor(f(v0, v1).clip(-1, limit)).astype(int) for f in (np.fmin, np.fmax))
    rows, steps = enumerate_repeats(last - first + 1)
    cells = first[rows] + steps
    lower, upper = np.where(cells < 0, -np.inf, cells), np.where(cells < limit, cells + 1, np.inf)
    original = np.stack([v0[rows], v1[rows]])
    v = original.clip(lower, upper)
    slopes = np.divide(u1 - u0, v1 - v0, np.zeros(len(u0)), where=v1 != v0)
    return rows, cells, np.stack([u0[rows], u1[rows]]) + (v - original) * slopes[rows], v
