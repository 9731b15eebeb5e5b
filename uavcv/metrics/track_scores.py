"""HOTA (Luiten et al., 2021), the CLEAR MOT metrics and IDF1, with TrackEval's definitions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import linear_sum_assignment  # It breaks ties as TrackEval does.

from uavcv.core.boxes import FloatArray, IndexArray

HOTA_THRESHOLDS = np.arange(0.05, 0.99, 0.05)
EPSILON = np.finfo(np.float64).eps
_CONTINUITY_BONUS = 1000


class FrameOverlaps(NamedTuple):
    """One frame. The ids of a sequence are indices from 0."""

    target_ids: IndexArray
    predicted_ids: IndexArray
    ious: FloatArray
    """(targets, predictions)."""


@dataclass(frozen=True)
class TrackCounts:
    """Sums over sequences or classes, from which all scores follow."""

    target_count: int = 0
    predicted_count: int = 0
    target_track_count: int = 0
    predicted_track_count: int = 0
    match_count: int = 0
    switch_count: int = 0
    identity_match_count: int = 0
    hota_match_counts: FloatArray = field(default_factory=lambda: 0 * HOTA_THRESHOLDS)
    association_sums: FloatArray = field(default_factory=lambda: 0 * HOTA_THRESHOLDS)

    @classmethod
    def from_sequence(cls, frames: Sequence[FrameOverlaps], iou_threshold: float) -> Self:
        target_lengths, predicted_lengths = (
            np.bincount(np.concatenate([frame[side] for frame in frames])) for side in (0, 1)
        )
        frames = [frame for frame in frames if frame.ious.size]
        length_sums = target_lengths[:, None] + predicted_lengths
        return cls(
            int(target_lengths.sum()),
            int(predicted_lengths.sum()),
            len(target_lengths),
            len(predicted_lengths),
            *_count_clear_matches(frames, len(target_lengths), iou_threshold),
            _count_identity_matches(frames, length_sums.shape, iou_threshold),
            *_count_hota_matches(frames, length_sums),
        )

    def __add__(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(a + b for a, b in pairs))

    def to_dict(self) -> dict[str, float]:
        total = self.target_count + self.predicted_count
        detection = self.hota_match_counts / np.maximum(1, total - self.hota_match_counts)
        association = self.association_sums / np.maximum(1, self.hota_match_counts)
        false_positives = self.predicted_count - self.match_count
        return {
            "hota": float(np.sqrt(detection * association).mean()),
            "deta": float(detection.mean()),
            "assa": float(association.mean()),
            "idf1": 2 * self.identity_match_count / max(1, total),
            "mota": (self.match_count - false_positives - self.switch_count)
            / max(1, self.target_count),
            "precision": self.match_count / max(1, self.predicted_count),
            "recall": self.match_count / max(1, self.target_count),
            "id_switches": self.switch_count,
            "truth": self.target_count,
            "predicted": self.predicted_count,
            "truth_tracks": self.target_track_count,
            "predicted_tracks": self.predicted_track_count,
        }


def match_by_score(scores: FloatArray) -> tuple[IndexArray, IndexArray]:
    """Return the rows and columns of the best assignment, without pairs that score 0."""
    rows, columns = linear_sum_assignment(-scores)
    is_match = scores[rows, columns] > EPSILON
    return rows[is_match], columns[is_match]


def _count_clear_matches(
    frames: Sequence[FrameOverlaps], track_count: int, iou_threshold: float
) -> tuple[int, int]:
    """Return the numbers of matches and of id switches. The previous frame's matches persist."""
    last_ids, previous_ids = np.full((2, track_count), -1)
    match_count = switch_count = 0
    for target_ids, predicted_ids, ious in frames:
        scores = _CONTINUITY_BONUS * (previous_ids[target_ids, None] == predicted_ids) + ious
        rows, columns = match_by_score(scores * (ious >= iou_threshold - EPSILON))
        targets, predictions = target_ids[rows], predicted_ids[columns]
        match_count += len(rows)
        switch_count += int(((last_ids[targets] >= 0) & (last_ids[targets] != predictions)).sum())
        previous_ids[:] = -1
        last_ids[targets] = previous_ids[targets] = predictions
    return match_count, switch_count


def _count_identity_matches(
    frames: Sequence[FrameOverlaps], shape: tuple[int, ...], iou_threshold: float
) -> int:
    overlap_counts = np.zeros(shape)
    for target_ids, predicted_ids, ious in frames:
        overlap_counts[target_ids[:, None], predicted_ids] += ious >= iou_threshold
    return int(overlap_counts[match_by_score(overlap_counts)].sum())


def _count_hota_matches(
    frames: Sequence[FrameOverlaps], length_sums: IndexArray
) -> tuple[FloatArray, FloatArray]:
    """Return, for each threshold, the number of matches and the sum of their association IoUs."""
    soft_counts = np.zeros(length_sums.shape)
    for target_ids, predicted_ids, ious in frames:
        unions = ious.sum(axis=0) + ious.sum(axis=1, keepdims=True) - ious
        soft_counts[target_ids[:, None], predicted_ids] += ious / np.maximum(unions, EPSILON)
    alignments = soft_counts / (length_sums - soft_counts)
    pair_parts, iou_parts = [np.empty(0, np.intp)], [np.empty(0)]
    for target_ids, predicted_ids, ious in frames:
        rows, columns = match_by_score(alignments[target_ids[:, None], predicted_ids] * ious)
        pair_parts.append(target_ids[rows] * length_sums.shape[1] + predicted_ids[columns])
        iou_parts.append(ious[rows, columns])
    pairs, pair_ious = np.concatenate(pair_parts), np.concatenate(iou_parts)
    match_counts, association_sums = np.zeros((2, len(HOTA_THRESHOLDS)))
    for index, threshold in enumerate(HOTA_THRESHOLDS):
        indices, counts = np.unique(pairs[pair_ious >= threshold - EPSILON], return_counts=True)
        match_counts[index] = counts.sum()
        association_sums[index] = (counts**2 / (length_sums.flat[indices] - counts)).sum()
    return match_counts, association_sums
