"""Registration of two surveys by the positions of their objects, in meters."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import shapely
from scipy import ndimage
from scipy.spatial import KDTree

from uavcv.core.boxes import FloatArray, IndexArray, match_greedily
from uavcv.core.polygons import Geometry

_MAX_SAMPLE_SIZE, _MAX_VOTES, _PEAK_COUNT, _MAX_BIN_COUNT = 3000, 500_000, 200, 1000
# Normally distributed offsets exceed this multiple of their median once in 5,000.
_NOISE_FACTOR = 3.5
_MIN_MATCHES_FOR_AFFINE, _MATCH_CANDIDATE_COUNT, _BATCH_SIZE = 50, 4, 100_000


@dataclass(frozen=True)
class Positions:
    points: FloatArray
    """(N, 2) meters east and north."""
    radii: FloatArray
    """The distance within which another date's object may be the same one."""
    coverage: Geometry
    """The ground that the survey observed."""


def apply_matrix(points: FloatArray, matrix: FloatArray) -> FloatArray:
    """Apply a 3 x 2 affine matrix, whose last row is the translation."""
    return points @ matrix[:2] + matrix[2]


def _match_points(
    points: FloatArray, radii: FloatArray, tree: KDTree, tree_radii: FloatArray
) -> tuple[IndexArray, IndexArray]:
    """Match `points` to those of `tree` one to one, nearest first, within their mean radius."""
    candidates = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
    ranks = range(1, min(_MATCH_CANDIDATE_COUNT, tree.n) + 1)
    for start in range(0, len(points) if tree.n else 0, _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        distances, nearest = tree.query(points[batch], ranks)
        is_near = distances <= (radii[batch, None] + tree_radii[nearest]) / 2
        candidates.append((is_near.nonzero()[0] + start, nearest[is_near], distances[is_near]))
    left, right, distances = map(np.concatenate, zip(*candidates, strict=True))
    order = distances.argsort(kind="stable")
    accepted = order[match_greedily(left[order], right[order])]
    return left[accepted], right[accepted]


def match_positions(
    source: Positions, target: Positions, tree: KDTree, matrix: FloatArray
) -> tuple[IndexArray, IndexArray]:
    """Match the aligned surveys, with radii that allow for the noise of their positions."""
    points = apply_matrix(source.points, matrix)
    left, right = _match_points(points, source.radii, tree, target.radii)
    noise_m = np.median(np.hypot(*(points[left] - target.points[right]).T)) if len(left) else 0
    source_radii, target_radii = (
        np.clip(_NOISE_FACTOR * noise_m, radii, 2 * radii) for radii in (source.radii, target.radii)
    )
    return _match_points(points, source_radii, tree, target_radii)


def estimate_alignment(
    source: Positions, target: Positions, tree: KDTree, max_shift_m: float
) -> FloatArray | None:
    """Return the affine matrix from `source` to `target`, or None if no shift is significant.

    The shift is estimated at the center of the common ground. The area then grows, and with enough
    matches, a rotation and a scale are fitted too. `tree` indexes `target.points`.
    """
    distances = tree.query(source.points, distance_upper_bound=max_shift_m)[0]
    if len(rows := np.flatnonzero(np.isfinite(distances))) < 3:
        return None
    center = np.median(source.points[rows], axis=0)
    rows = rows[np.hypot(*(source.points[rows] - center).T).argsort()]
    vote_counts = tree.query_ball_point(
        source.points[rows[:_MAX_SAMPLE_SIZE]], max_shift_m, return_length=True
    )
    sample = rows[: max(3, np.searchsorted(vote_counts.cumsum(), _MAX_VOTES))]
    if (shift := _estimate_shift(source, sample, target, tree, max_shift_m)) is None:
        return None
    matrix, count = np.vstack([np.eye(2), shift]), len(sample)
    while count < 16 * len(rows):  # The last rounds refine the fit to all points.
        points, radii = source.points[rows[:count]], source.radii[rows[:count]]
        step = max(1, len(points) // _BATCH_SIZE)
        points, radii = points[::step], radii[::step]
        left, right = _match_points(apply_matrix(points, matrix), radii, tree, target.radii)
        residuals = target.points[right] - apply_matrix(points[left], matrix)
        lengths = np.hypot(*residuals.T)
        is_inlier = lengths <= 2.5 * np.median(lengths)
        matrix += _fit_correction(points[left][is_inlier], residuals[is_inlier], radii.mean())
        count *= 4
    return matrix


def _fit_correction(points: FloatArray, residuals: FloatArray, radius: float) -> FloatArray:
    """Fit an affine matrix to `residuals`. A ridge penalty keeps a single row well-conditioned."""
    center, mean = points.mean(axis=0), residuals.mean(axis=0)
    linear, offsets = np.zeros((2, 2)), points - center
    if len(points) >= _MIN_MATCHES_FOR_AFFINE:
        ridge = len(points) * radius**2 * np.eye(2)
        linear = np.linalg.solve(offsets.T @ offsets + ridge, offsets.T @ (residuals - mean))
    return np.vstack([linear, mean - center @ linear])


def _estimate_shift(
    source: Positions, sample: IndexArray, target: Positions, tree: KDTree, max_shift_m: float
) -> FloatArray | None:
    """Let each pair of nearby objects vote for its offset, and test the peaks.

    In a plantation, every multiple of the spacing is a peak. The true one has the smallest
    residuals, and the fewest unmatched objects on common ground.
    """
    points, radius = source.points[sample], float(np.median(source.radii[sample]))
    pairs = KDTree(points).sparse_distance_matrix(tree, max_shift_m, output_type="ndarray")
    offsets = target.points[pairs["j"]] - points[pairs["i"]]
    bin_m = max(radius / 4, 2 * max_shift_m / _MAX_BIN_COUNT)
    edges = np.arange(-max_shift_m - bin_m, max_shift_m + 2 * bin_m, bin_m)
    votes = ndimage.gaussian_filter(np.histogram2d(offsets[:, 0], offsets[:, 1], edges)[0], 1)
    peaks = np.argwhere((votes == ndimage.maximum_filter(votes, 3)) & (votes > 0.4 * votes.max()))
    peaks = peaks[np.argsort(-votes[*peaks.T], kind="stable")[:_PEAK_COUNT]]
    shifts, vote_tree = edges[peaks] + bin_m / 2, KDTree(offsets)
    for _, index in product(range(3), range(len(shifts))):  # Mean shift.
        if nearby := vote_tree.query_ball_point(shifts[index], max(radius / 2, 2 * bin_m)):
            shifts[index] = offsets[nearby].mean(axis=0)

    def compute_cost(shift: FloatArray) -> float:
        is_covered = shapely.contains_xy(target.coverage, *(points + shift).T)
        distances, nearest = tree.query(points[is_covered] + shift)
        sizes = source.radii[sample[is_covered]], target.radii[nearest]
        size_errors = np.abs(sizes[0] - sizes[1]) / (sizes[0] + sizes[1])
        costs = np.minimum(distances / radius + size_errors, 1)
        # The added terms keep a shift with little common ground, or a tie, from winning.
        return float((costs.sum() + 2) / (len(costs) + 2) + 0.002 * np.hypot(*shift) / radius)

    shift = min(shifts, key=compute_cost)
    match_count = np.count_nonzero(tree.query(points + shift)[0] < radius / 2)
    baseline_count = len(offsets) * (radius / 2 / max_shift_m) ** 2
    is_significant = match_count >= max(3, 1.3 * baseline_count + 4 * baseline_count**0.5)
    return shift if is_significant else None
