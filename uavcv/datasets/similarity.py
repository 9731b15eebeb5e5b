"""Content-based detection of images that show the same scene.

It finds overlapping photos, frames of one video, and rotated, mirrored or recolored copies. Hash
collisions of keypoints propose pairs in near-linear time. A pair is accepted if a similarity
transform has enough inliers and the aligned pixels correlate.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from uavcv.core.boxes import Array, BoolArray, IndexArray
from uavcv.core.jobs import map_ordered
from uavcv.imagery.image import Image
from uavcv.imagery.keypoints import DESCRIPTOR_NORM, Keypoints
from uavcv.imagery.normalization import estimate_white_level, to_float_image
from uavcv.imagery.view import ScaledView

# Images are compared at half their size, within these limits on the longer side.
_MIN_SIDE_PX, _MAX_SIDE_PX = 128, 256
_MAX_HAMMING_DISTANCE, _MAX_ANGLE_ERROR, _MIN_VOTES, _MAX_CANDIDATES = 46, 0.3, 3, 10
_MIN_SIMILARITY, _MAX_ERROR_PX, _MIN_INLIERS, _SUFFICIENT_INLIERS = 0.7, 4, 8, 15
_MIN_OVERLAP, _MIN_TEXTURE, _MIN_CORRELATION = 0.04, 0.5, 0.6


@dataclass(frozen=True)
class ImageFeatures:
    keypoints: Keypoints
    hashes: Array
    thumbnail: Array
    """Gray pixels, at half the scale of `keypoints`."""

    @classmethod
    def from_image(cls, image: Image) -> Self:
        side = max(image.stored_size)
        scale = min(max(0.5, _MIN_SIDE_PX / side), _MAX_SIDE_PX / side, 1)
        view = ScaledView(image, (scale, scale))
        pixels = view.read(view.bounds)
        if pixels.rgb.dtype == np.uint8:
            return cls.from_gray(cv2.cvtColor(pixels.rgb, cv2.COLOR_RGB2GRAY))
        gray = cv2.cvtColor(to_float_image(pixels, estimate_white_level(image)), cv2.COLOR_RGB2GRAY)
        return cls.from_gray(cv2.normalize(gray, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U))

    @classmethod
    def from_gray(cls, gray: Array) -> Self:
        size = [(side + 1) // 2 for side in gray.shape[::-1]]
        thumbnail = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
        return cls(keypoints := Keypoints.from_gray(gray), keypoints.compute_hashes(), thumbnail)

    @property
    def is_uniform(self) -> bool:
        return bool(self.thumbnail.max() == self.thumbnail.min())


def find_candidate_pairs(
    features: Sequence[ImageFeatures], planes: IndexArray, jobs: int = 1
) -> Iterator[tuple[int, int, bool]]:
    """Yield (index, index, is_mirrored) for images on different planes, most votes first."""
    points, angles, is_flipped = (
        np.concatenate([getattr(entry.keypoints, name) for entry in features])
        for name in ("points", "angles", "is_flipped")
    )
    hashes = np.concatenate([entry.hashes for entry in features])
    image_indices = np.repeat(range(len(features)), [len(e.keypoints.points) for e in features])
    a, b = _find_collisions(hashes, planes[image_indices], jobs)
    is_mirrored = is_flipped[a] != is_flipped[b]
    pairs = (image_indices[a] * len(features) + image_indices[b]) * 2 + is_mirrored
    # Wrap at 2 radians, away from the right angles by which copies and flight strips differ.
    rotations = (angles[a] - np.where(is_mirrored, -angles[b], angles[b]) + 2) % (2 * np.pi) - 2
    order = np.argsort(pairs * 8.0 + rotations)
    sources = np.where(is_mirrored, points[b].conj(), points[b])
    pairs, *matches = (values[order] for values in (pairs, points[a], sources, rotations))
    voters = [pairs[gap:][_check_geometry(gap, pairs, *matches)] for gap in (1, 2, 3)]
    pairs, votes = np.unique_counts(np.concatenate(voters))
    candidate_counts: Counter[int] = Counter()
    for pair in pairs[np.argsort(-votes, kind="stable")[: (votes >= _MIN_VOTES).sum()]].tolist():
        first, second = divmod(pair // 2, len(features))
        if min(candidate_counts[first], candidate_counts[second]) < _MAX_CANDIDATES:
            candidate_counts.update((first, second))
            yield first, second, bool(pair % 2)


def _find_collisions(hashes: Array, planes: IndexArray, jobs: int) -> tuple[Array, Array]:
    """Return the ascending index pairs of similar `hashes` that are on different `planes`."""
    # The key length grows with the count, so that the rate of random collisions stays constant.
    count, mask = len(hashes), 2 ** min(32, max(12, len(hashes).bit_length() + 1)) - 1

    def search_word(word: Array) -> Array:
        # Sorting makes equal keys adjacent, in index order.
        packed = np.sort((word & mask).astype(np.uint64) << 32 | np.arange(count, dtype=np.uint64))
        keys, order, collisions = packed >> 32, packed.astype(np.uint32), []
        for gap in (1, 2):
            positions = np.flatnonzero(keys[gap:] == keys[:-gap])
            a, b = order[positions], order[positions + gap]
            differences = (hashes.take(a, axis=0) ^ hashes.take(b, axis=0)).view(np.uint64)
            is_near = sum(np.bitwise_count(differences).T, np.uint16(0)) <= _MAX_HAMMING_DISTANCE
            a, b = a[is_near], b[is_near]
            collisions.append((a.astype(np.int64) * count + b)[planes[a] != planes[b]])
        return np.concatenate(collisions)

    collisions = np.concatenate(list(map_ordered(search_word, hashes.view(np.uint32).T, jobs)))
    # `unique_counts` sorts, which is much faster here than the hash table of `unique`.
    return np.divmod(np.unique_counts(collisions).values, max(count, 1))


def _check_geometry(
    gap: int, pairs: IndexArray, targets: Array, sources: Array, rotations: Array
) -> BoolArray:
    """Return whether matches that are `gap` apart fit one similarity transform of one pair."""
    target, source = (points[gap:] - points[:-gap] for points in (targets, sources))
    error = np.angle(target * source.conj()) - rotations[gap:]
    lengths = abs(target), abs(source)
    return (
        (pairs[gap:] == pairs[:-gap])
        & (np.cos(error) > math.cos(_MAX_ANGLE_ERROR))
        & (rotations[gap:] - rotations[:-gap] < _MAX_ANGLE_ERROR)
        & (np.minimum(*lengths) > np.maximum(np.maximum(*lengths) / 2, _MAX_ERROR_PX))
    )


def is_same_scene(a: ImageFeatures, b: ImageFeatures, mirrored: bool) -> bool:
    queries, descriptors = (entry.keypoints.descriptors.astype(np.float32) for entry in (a, b))
    if mirrored:
        descriptors[:, 1::2] *= -1
    similarities = queries / DESCRIPTOR_NORM**2 @ descriptors.T
    columns = similarities.argmax(axis=1)
    best = similarities[np.arange(len(columns)), columns]
    is_match = (best >= _MIN_SIMILARITY) & (best == similarities.max(axis=0)[columns])
    if is_match.sum() < _MIN_INLIERS:
        return False
    target, source = a.keypoints.points[is_match], b.keypoints.points[columns[is_match]]
    matrix, inliers = cv2.estimateAffinePartial2D(
        (source.conj() if mirrored else source)[:, None].view("f4"),
        target[:, None].view("f4"),
        ransacReprojThreshold=_MAX_ERROR_PX,
        maxIters=200,
        refineIters=2,
    )
    if matrix is None or not 0.4 < np.hypot(*matrix[0, :2]) < 2.5:
        return False
    # A point that is detected at several scales counts once.
    count = len(set((target[inliers.ravel() > 0] / _MAX_ERROR_PX).round().tolist()))
    matrix *= [1, -1 if mirrored else 1, 0.5]  # It now maps one thumbnail to the other.
    matrix[:, 2] += (matrix[:, :2].sum(axis=1) - 1) / 4
    if (
        count < _MIN_INLIERS
        or (correlation := _compute_correlation(a.thumbnail, b.thumbnail, matrix)) is None
    ):
        return False
    # Parallax of tall trees lowers the correlation, so many inliers suffice, unless the transform
    # is the identity, as it is for a caption or a logo.
    has_moved = bool((abs(matrix - np.eye(2, 3)) > [0.02, 0.02, 1]).any())
    return correlation >= _MIN_CORRELATION or (count >= _SUFFICIENT_INLIERS and has_moved)


def _compute_correlation(a: Array, b: Array, matrix: Array) -> float | None:
    """Correlate the band-pass filtered overlap. Return None if it is small or lacks texture."""
    size = a.shape[::-1]
    # Exclude the black corners of a rotated copy.
    overlap_mask = cv2.erode(cv2.min(cv2.warpAffine(b, matrix, size), a), np.ones((5, 5), "u1")) > 2
    if (count := np.count_nonzero(overlap_mask)) < _MIN_OVERLAP * a.size:
        return None
    warped = cv2.warpAffine(b.astype(np.float32), matrix, size, borderMode=cv2.BORDER_REFLECT)
    target, source = (
        (cv2.GaussianBlur(array, (0, 0), 0.8) - cv2.GaussianBlur(array, (0, 0), 3))[overlap_mask]
        for array in (a.astype(np.float32), warped)
    )
    if min(np.count_nonzero(abs(array) > 0.5) for array in (target, source)) < _MIN_TEXTURE * count:
        return None  # One shape on a uniform background would match any similar shape.
    return float(target @ source / np.sqrt((target @ target) * (source @ source)))
