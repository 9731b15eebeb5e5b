"""Scanline estimate of the area covered by many polygons, where an exact union is too slow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from uavcv.analysis.clipping import Edges
from uavcv.core.boxes import FloatArray, IndexArray

_SCANLINES_PER_OBJECT, _MAX_SCANLINES = 64, 2_000_000
_MIN_SPACING_M = 1e-4
_MAX_SORTED_CROSSINGS = 2**18


class _Crossings(NamedTuple):
    """The points where edges cross scanlines."""

    keys: NDArray[np.int64]
    """The scanline's number times the group count, plus the group."""
    x: FloatArray
    steps: NDArray[np.int8]
    """1 where a scanline enters a polygon eastward, and -1 where it leaves."""


def choose_scanline_count(polygon_count: int) -> float:
    """Return the number of scanlines per polygon, which falls to bound the total."""
    return float(np.clip(_MAX_SCANLINES / max(polygon_count, 1), 2, _SCANLINES_PER_OBJECT))


def compute_covered_area(
    edge_batches: Sequence[Edges], groups: IndexArray, group_count: int, scanline_count: float
) -> FloatArray:
    """Return the area of the union of each group's polygons, with shape (group_count,).

    The summed area is reduced by the overlap fraction measured along evenly spaced scanlines.
    The result is exact without overlap, and within about 1% otherwise.

    Args:
        edge_batches: At least one. Batches keep the temporary arrays small.
        groups: The group of each polygon.
        scanline_count: The number of scanlines across a polygon of its group's mean height.
    """
    tops, bottoms = np.full(len(groups), -np.inf), np.full(len(groups), np.inf)
    summed_areas = np.zeros(group_count)
    for starts, ends, polygon_indices in edge_batches:
        np.maximum.at(tops, polygon_indices, starts.imag)
        np.minimum.at(bottoms, polygon_indices, starts.imag)
        trapezoid_areas = (starts.real + ends.real) * (ends.imag - starts.imag) / 2
        np.add.at(summed_areas, groups[polygon_indices], trapezoid_areas)
    heights = (tops - bottoms).clip(0)
    polygon_counts = np.bincount(groups[heights > 0], minlength=group_count)
    spacings = np.bincount(groups, heights, group_count) / polygon_counts.clip(1) / scanline_count
    spacings = np.where(polygon_counts > 1, spacings.clip(_MIN_SPACING_M), np.inf)
    batches = (_find_crossings(edges, groups, spacings) for edges in edge_batches)
    crossings = _Crossings(*map(np.concatenate, zip(*batches, strict=True)))
    union_length, summed_length = _measure_scanlines(crossings, group_count)
    fractions = np.divide(
        union_length, summed_length, np.ones(group_count), where=summed_length > 0
    )
    return fractions * summed_areas.clip(0)


def _find_crossings(edges: Edges, groups: IndexArray, spacings: FloatArray) -> _Crossings:
    """`groups` has an element for each polygon, and `spacings` one for each group."""
    x0, x1, groups = edges.starts.real, edges.ends.real, groups[edges.polygon_indices]
    y0, y1 = edges.starts.imag / spacings[groups], edges.ends.imag / spacings[groups]
    first_line = np.ceil(np.minimum(y0, y1))
    crossing_counts = (np.ceil(np.maximum(y0, y1)) - first_line).astype(np.intp)
    edge = np.repeat(np.arange(len(x0)), crossing_counts)
    line = (first_line - crossing_counts.cumsum() + crossing_counts)[edge] + np.arange(len(edge))
    x = x0[edge] + (line - y0[edge]) / (y1 - y0)[edge] * (x1 - x0)[edge]
    steps = np.where(y1 < y0, 1, -1).astype(np.int8)
    return _Crossings((line * len(spacings)).astype(np.int64) + groups[edge], x, steps[edge])


def _measure_scanlines(crossings: _Crossings, group_count: int) -> FloatArray:
    """Return (2, group_count) lengths: in the union of the polygons, and summed over them."""
    totals = np.zeros((2, group_count))
    part_count = len(crossings.x) // _MAX_SORTED_CROSSINGS + 1
    part_indices = (crossings.keys // group_count % part_count).astype(np.uint16)
    for index in range(part_count):  # Sorting takes ten times the memory of its input.
        rows = np.flatnonzero(part_indices == index)
        rows = rows[_sort_pairs(crossings.keys[rows], crossings.x[rows])]
        depths = crossings.steps[rows].cumsum()[:-1]  # Each scanline ends outside all polygons.
        lengths, groups = np.diff(crossings.x[rows]), crossings.keys[rows[:-1]] % group_count
        totals += [np.bincount(groups, lengths * w, group_count) for w in (depths > 0, depths)]
    return totals


def _sort_pairs(primary: NDArray[np.int64], secondary: FloatArray) -> IndexArray:
    """As `np.lexsort([secondary, primary])`, with NumPy's vectorized sorts: 4 times as fast."""
    order, count = np.argsort(secondary), len(secondary)
    ranks = primary[order] - primary.min(initial=0)
    if ranks.max(initial=0) >= 2**62 // max(count, 1):  # The combined key would overflow.
        ranks = np.unique(ranks, return_inverse=True)[1]
    return order[np.sort(ranks * count + np.arange(count)) % max(count, 1)]
