"""Estimation of the local planting pattern from plant positions, which are complex numbers."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from uavcv.analysis.clipping import ComplexArray
from uavcv.core.boxes import Array, BoolArray, FloatArray, IndexArray

_PATCH_SIZE, _PLANTS_PER_PATCH, _CANDIDATE_PATCH_COUNT = 100, 64, 6
_NEIGHBOR_COUNT, _BATCH_SIZE = 10, 20_000
# A neighbor is at its expected position if it is within this fraction of the spacing.
_POSITION_TOLERANCE = 0.33
# The fraction of neighbors found in the row, less that found off its axis: 0 in a natural stand.
_MIN_REGULARITY, _OFF_AXIS_ROTATION = 0.3, complex(np.exp(1j * np.pi / 6))
# The length of the mean phase between adjacent rows: 1 in a grid, and 0 if rows are independent.
_MIN_ROW_ALIGNMENT = 0.33


def to_xy(points: ComplexArray) -> FloatArray:
    return np.stack([points.real, points.imag], axis=-1)


@dataclass(frozen=True)
class PlantingPattern:
    """The pattern around each plant. It may differ between blocks, and along curved rows."""

    steps: ComplexArray
    """(N, 3) offsets to the next plant: in its row, then in the adjacent row (NaN unless the rows
    are aligned), then along the third axis of a triangular grid (otherwise NaN)."""
    row_spacings: FloatArray
    """Infinite for a single row."""
    is_regular: BoolArray
    """Whether the plant is in a row, unlike a weed, and its neighborhood follows the pattern."""

    @classmethod
    def from_points(cls, points: ComplexArray, tree: KDTree) -> Self:
        """Fit a pattern to overlapping patches, and give each plant the nearby one that fits best.

        `tree` indexes `points`, of which there are at least three, all distinct.
        """
        seeds = points[_select_seeds(tree)]
        patches = tree.query(to_xy(seeds), min(_PATCH_SIZE, len(points)))[1]
        fits = np.array([_fit_patch(points[patch]) for patch in patches])
        seed_tree, candidate_count = KDTree(to_xy(seeds)), min(_CANDIDATE_PATCH_COUNT, len(seeds))
        # The median alignment of nearby patches is robust against rows that align by chance.
        nearby_patches = seed_tree.query(seed_tree.data, range(1, candidate_count + 1))[1]
        fits[np.median(fits[nearby_patches, 4].real, axis=1) < _MIN_ROW_ALIGNMENT, 1:3] = np.nan
        patch_indices, scores = np.empty(len(points), np.intp), np.empty(len(points))
        has_neighbor = np.empty(len(points), bool)
        neighbor_count = min(_NEIGHBOR_COUNT, len(points))
        neighbors = np.empty((len(points), neighbor_count), np.int32)
        for start in range(0, len(points), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            neighbors[rows] = tree.query(tree.data[rows], neighbor_count)[1]
            offsets = (points[neighbors[rows, 1:]] - points[rows, None]).astype(np.complex64)
            candidates = seed_tree.query(tree.data[rows], range(1, candidate_count + 1))[1]
            row_steps = fits[candidates, 0].astype(np.complex64)[..., None]
            hit_counts = _count_hits(offsets[:, None], row_steps)
            patch_indices[rows] = candidates[np.arange(len(offsets)), hit_counts.argmax(axis=1)]
            has_neighbor[rows] = hit_counts.any(axis=1)
            baseline_counts = _count_hits(offsets[:, None], row_steps * _OFF_AXIS_ROTATION)
            scores[rows] = (hit_counts - baseline_counts)[:, :2].mean(axis=1) / 2
        for _ in range(5):
            scores = scores[neighbors].mean(axis=1)
        is_regular = has_neighbor & (scores > _MIN_REGULARITY)
        return cls(fits[patch_indices, :3], fits[patch_indices, 3].real, is_regular)


def _count_hits(offsets: Array, steps: Array) -> IndexArray:
    """Count the neighbors, 0 to 2, that lie one step ahead or behind."""
    ratios = offsets / steps
    hits = [(np.abs(ratios - sign) < _POSITION_TOLERANCE).any(axis=-1) for sign in (1, -1)]
    return np.sum(hits, axis=0)


def _select_seeds(tree: KDTree) -> IndexArray:
    """Select evenly spread points: every n-th in the order of a k-d tree's leaves."""
    order = KDTree(tree.data, leafsize=_PLANTS_PER_PATCH // 4).indices
    step = min(_PLANTS_PER_PATCH, max(8, tree.n // 100))
    return order[min(step, tree.n) // 2 :: step]


def _fit_patch(points: ComplexArray) -> tuple[complex, complex, complex, float, float]:
    """Return the three steps of `PlantingPattern`, the row spacing and the row alignment."""
    offsets = (points - points[:, None]).astype(np.complex64)
    distances = np.abs(offsets)
    nearest = np.take_along_axis(offsets, distances.argpartition((1, 2))[:, 1:3], axis=1).ravel()
    spacing = np.median(np.abs(nearest))
    step = _find_mode(nearest, offsets[(distances > spacing / 2) & (distances < 1.6 * spacing)])
    offsets /= step  # The real part is now along the row, in spacings.
    is_next_row = offsets.imag > 0.55
    nearest_indices = np.where(is_next_row, distances, np.inf).argmin(axis=1)
    if not len(rows := np.flatnonzero(is_next_row.any(axis=1))):  # There is a single row.
        return step, np.nan, np.nan, np.inf, 0
    row_spacing = float(np.median(offsets.imag[rows, nearest_indices[rows]]))
    adjacent = offsets[(np.abs(offsets.imag / row_spacing - 1) < 0.35) & (np.abs(offsets.real) < 2)]
    if not len(adjacent):
        return step, np.nan, np.nan, abs(step) * row_spacing, 0
    phase = np.exp(2j * np.pi * adjacent.real).mean()
    shift = np.angle(phase) / (2 * np.pi) + 1j * adjacent.imag.mean()
    third_step = (shift - np.sign(shift.real)) * step if abs(shift.real) > 0.3 else np.nan
    return step, shift * step, third_step, abs(step) * shift.imag, abs(phase)


def _find_mode(candidates: Array, offsets: Array) -> complex:
    """Return the densest offset of the symmetric set `offsets`, starting from a candidate."""
    candidates = candidates[:: max(1, len(candidates) // 50)]
    radius = 0.25 * np.median(np.abs(candidates))
    mode = candidates[(np.abs(offsets - candidates[:, None]) < radius).sum(axis=1).argmax()]
    for _ in range(4):
        mode = np.append(offsets[np.abs(offsets - mode) < 1.3 * radius], mode).mean()
    return complex(mode)
