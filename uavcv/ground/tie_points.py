"""Tie points between overlapping photos, from feature matching."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from uavcv.core.boxes import BoolArray, FloatArray
from uavcv.core.jobs import map_ordered
from uavcv.ground.photo_features import Features, Photo, extract_features

_LOWE_RATIO, _MIN_TIE_POINTS = 0.8, 12
# Each photo is matched with the nearest one in each sector, which connects adjacent strips.
_SECTOR_COUNT, _CANDIDATE_COUNT = 6, 60
# Maximum disagreement between two photos' metadata about a point, in addition to yaw error.
_POSITION_TOLERANCE_M = 30
_NEIGHBOR_COUNT = 7


@dataclass(frozen=True)
class TiePoints:
    """Corresponding points, each projected to the ground with its own photo's metadata."""

    photo_indices: tuple[int, int]
    points: FloatArray
    """Shape (2, N, 2): photo, point, and meters east and north."""
    similarity: FloatArray
    """2 x 3 transform from the first photo's ground coordinates to the second's."""

    def has_tie_point(self, positions: FloatArray, sizes: FloatArray) -> BoolArray:
        """Return whether each object contains a tie point, which determines its parallax."""
        return KDTree(self.points[0]).query(positions)[0] < sizes / 2

    def transfer_points(self, positions: FloatArray) -> FloatArray:
        """Map positions from the first photo to the second, with nearby tie points' parallax."""
        source, target = self.points
        nearest = KDTree(source).query(positions, _NEIGHBOR_COUNT)[1]
        return _apply_affine(positions, self.similarity) + np.median(
            (target - _apply_affine(source, self.similarity))[nearest], axis=1
        )


def _apply_affine(points: FloatArray, matrix: FloatArray) -> FloatArray:
    return points @ matrix[:, :2].T + matrix[:, 2]


def find_tie_points(photos: Sequence[Photo], jobs: int) -> Iterator[TiePoints]:
    """Match overlapping photos. Time and memory are linear in the number of photos."""
    circles = [photo.footprint_circle for photo in photos]
    pairs = _select_pairs(
        np.array([center for center, _ in circles]), np.array([r for _, r in circles])
    )
    use_counts = Counter(index for pair in pairs for index in pair)

    def iter_pair_features() -> Iterator[tuple[tuple[int, int], Features, Features]]:
        feature_cache, pending_pairs, indices = {}, pairs[::-1], sorted(use_counts)
        for index, features in zip(
            indices, map_ordered(extract_features, (photos[n] for n in indices), jobs), strict=True
        ):
            feature_cache[index] = features
            while pending_pairs and pending_pairs[-1][1] == index:
                yield (pair := pending_pairs.pop()), feature_cache[pair[0]], feature_cache[pair[1]]
                use_counts.subtract(pair)
                feature_cache = {
                    n: cached
                    for n, cached in feature_cache.items()
                    if use_counts[n] or n not in pair
                }

    def match_pair(job: tuple[tuple[int, int], Features, Features]) -> TiePoints | None:
        (a, b), source, target = job
        radius_sum = circles[a][1] + circles[b][1]
        return match_features(
            (a, b),
            source,
            target,
            max(photos[a].gsd_m, photos[b].gsd_m),
            radius_sum + _POSITION_TOLERANCE_M,
        )

    return filter(None, map_ordered(match_pair, iter_pair_features(), jobs))


def _select_pairs(centers: FloatArray, radii: FloatArray) -> list[tuple[int, int]]:
    """Return index pairs of overlapping photos, sorted by the second index."""
    if len(centers) < 2:
        return []
    pairs = set()
    nearest = KDTree(centers).query(centers, min(_CANDIDATE_COUNT, len(centers)))[1]
    for a, others in enumerate(nearest):
        others = np.append(others[others != a], max(a - 1, 0))
        offsets = centers[others] - centers[a]
        overlaps = np.hypot(*offsets.T) < 0.8 * (radii[a] + radii[others])
        sectors = np.arctan2(*offsets.T) // (2 * math.pi / _SECTOR_COUNT)
        sectors[-1] = _SECTOR_COUNT  # Always try the previous photo.
        nearest_per_sector = np.unique(sectors[overlaps], return_index=True)[1]
        pairs |= {
            (min(a, b), max(a, b)) for b in others[overlaps][nearest_per_sector].tolist() if b != a
        }
    return sorted(pairs, key=lambda pair: pair[::-1])


def match_features(
    photo_indices: tuple[int, int],
    source: Features,
    target: Features,
    gsd_m: float,
    max_distance_m: float,
) -> TiePoints | None:
    if min(len(source[0]), len(target[0])) < _MIN_TIE_POINTS:
        return None
    a, b = (descriptors.astype(np.float32) for _, descriptors in (source, target))
    a, b = (rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1) for rows in (a, b))
    scores, rows = a @ b.T, np.arange(len(a))
    best = scores[rows, match_indices := scores.argmax(axis=1)]
    scores[rows, match_indices] = -1
    is_distinct = 1 - best < _LOWE_RATIO**2 * (1 - scores.max(axis=1))
    is_distinct &= np.bincount(match_indices[is_distinct], minlength=len(b))[match_indices] == 1
    points = np.stack([source[0][is_distinct], target[0][match_indices[is_distinct]]])
    points = points[:, np.hypot(*(points[0] - points[1]).T) < max_distance_m]
    points = points[:, np.unique(points[0], axis=0, return_index=True)[1]]  # Drop duplicates.
    if points.shape[1] < _MIN_TIE_POINTS:
        return None
    origin = points[0, 0]  # OpenCV fits in float32.
    similarity, inliers = cv2.estimateAffinePartial2D(
        *np.ascontiguousarray(points - origin), ransacReprojThreshold=15 * gsd_m
    )
    if (
        similarity is None
        or inliers.sum() < _MIN_TIE_POINTS
        or not 0.7 < math.hypot(*similarity[0, :2]) < 1.4
    ):
        return None
    similarity[:, 2] += origin - similarity[:, :2] @ origin
    # Residuals of treetops and roofs agree with their neighbors; those of false matches do not.
    residuals = points[1] - _apply_affine(points[0], similarity)
    neighbor_residuals = residuals[KDTree(points[0]).query(points[0], _NEIGHBOR_COUNT)[1][:, 1:]]
    consistent_counts = (
        np.linalg.norm(neighbor_residuals - residuals[:, None], axis=2) < 12 * gsd_m
    ).sum(axis=1)
    points = points[:, (consistent_counts >= 2) & (np.hypot(*residuals.T) < 250 * gsd_m)]
    return (
        TiePoints(photo_indices, points, similarity) if points.shape[1] >= _MIN_TIE_POINTS else None
    )
