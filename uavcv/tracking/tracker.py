"""Online association of detections with tracks, by maximum a posteriori assignment.

The score of a pair is the log ratio of two hypotheses: the detection continues the track, or it
starts a new one. It sums evidence from position, size, color and class, so boxes need not overlap.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from uavcv.core.assignment import match_optimally
from uavcv.core.boxes import (
    Array,
    BoolArray,
    FloatArray,
    IndexArray,
    get_box_centers,
    get_box_sizes,
)
from uavcv.imagery.camera_motion import Thumbnail
from uavcv.tracking import appearance
from uavcv.tracking.kalman import BoxFilters, NoiseModel

_POSITION, _SIZE = slice(0, 2), slice(2, 4)
_MATCH_LOG_PRIOR = 1.7
# The probability of reappearing falls as a power of the miss count, which has no time scale.
_FIRST_MISS_PENALTY, _MISS_EXPONENT = 0.8, 1.5
_OUTSIDE_PENALTY = 2.0
_ESTABLISHED_HIT_COUNT = 20
_CLASS_CHANGE_PENALTY = 4.0
_MIN_PLAUSIBLE_SCORE = -8.0
_DESCRIPTOR_UPDATE_RATE = 0.2
_BIRTH_HISTORY_SIZE = 100
_POINT_SIZE_FRACTION = 0.015
_MAX_VOTER_COUNT = 64


@dataclass
class _Tracks:
    """Parallel arrays with one row per track."""

    ids: IndexArray
    labels: Array
    descriptors: Array
    hit_counts: IndexArray
    miss_counts: IndexArray
    last_times: FloatArray

    @classmethod
    def from_detections(
        cls, ids: IndexArray, labels: Array, descriptors: Array, time: float
    ) -> Self:
        ones = np.ones_like(ids)
        return cls(ids, labels, descriptors, ones, 0 * ones, np.full(len(ids), float(time)))


class Tracker:
    """The tracks of one sequence. Times are in units of its usual frame interval."""

    def __init__(self, image_size: tuple[float, float], first_id: int = 1) -> None:
        self.next_id = first_id
        self._image_size = np.array(image_size, np.float64)
        self._noise, self._appearance = NoiseModel(), appearance.AppearanceModel()
        self._filters = BoxFilters.from_measurements(np.empty((0, 4)), self._noise)
        self._tracks = _Tracks.from_detections(
            np.empty(0, np.intp), np.empty(0, object), np.empty((0, appearance.DESCRIPTOR_SIZE)), 0
        )
        self._births = np.empty((0, 3))
        self._time: float | None = None

    def update(
        self,
        boxes: FloatArray,
        labels: Array,
        time: float,
        max_age: float,
        thumbnail: Thumbnail | None,
        camera_motion: FloatArray | None,
    ) -> tuple[IndexArray, IndexArray]:
        """Return each detection's track id, and the number of frames in which it was detected.

        Args:
            boxes: The (N, 4) detections of the next frame.
            labels: Their classes.
            time: The frame's time.
            max_age: The time after which an undetected track ends.
            thumbnail: The frame's pixels, if they are available.
            camera_motion: The homography from the previous frame. If None, a translation is
                estimated from the boxes.
        """
        sizes = get_box_sizes(boxes)
        sizes[~sizes.any(axis=1)] = _POINT_SIZE_FRACTION * self._image_size.max()
        measurements = np.hstack([get_box_centers(boxes), np.log(np.maximum(sizes, 2))])
        descriptors = (
            appearance.compute_descriptors(thumbnail, measurements[:, _POSITION], sizes)
            if thumbnail and len(boxes)
            else np.full((len(boxes), appearance.DESCRIPTOR_SIZE), np.nan)
        )
        self._predict(time, measurements, camera_motion)
        is_alive = self._find_alive_tracks(time, max_age)
        rows, columns = self._match(measurements, labels, descriptors, is_alive)
        self._correct(rows, measurements[columns], labels[columns], descriptors[columns], time)

        ids, hit_counts = np.zeros(len(boxes), np.intp), np.ones(len(boxes), np.intp)
        ids[columns], hit_counts[columns] = self._tracks.ids[rows], self._tracks.hit_counts[rows]
        if (is_new := ids == 0).any() or not is_alive.all():
            ids[is_new] = self.next_id + np.arange(is_new.sum())
            self.next_id += int(is_new.sum())
            tracks = _Tracks.from_detections(ids[is_new], labels[is_new], descriptors[is_new], time)
            self._replace_tracks(is_alive, tracks, measurements[is_new])
        self._time = time
        return ids, hit_counts

    def _predict(self, time: float, measurements: FloatArray, motion: FloatArray | None) -> None:
        if self._time is None:
            return
        if motion is not None:
            self._filters.apply_homography(motion)
        self._filters.predict(time - self._time, self._noise)
        if motion is None:
            recent_states = self._filters.state[self._tracks.miss_counts == 0]
            self._filters.state[:, _POSITION] += _vote_for_translation(recent_states, measurements)

    def _find_alive_tracks(self, time: float, max_age: float) -> BoolArray:
        is_recent = (time - self._tracks.last_times <= max_age) | (self._tracks.miss_counts == 0)
        offsets = self._filters.state[:, _POSITION] / self._image_size - 0.5
        return is_recent & (np.abs(offsets) < 2).all(axis=1)

    def _match(
        self, measurements: FloatArray, labels: Array, descriptors: Array, is_alive: BoolArray
    ) -> tuple[IndexArray, IndexArray]:
        """Return the track indices and detection indices of the best assignment."""
        scores = (
            self._filters.compute_log_likelihoods(measurements, self._noise, _POSITION)
            + self._filters.compute_log_likelihoods(measurements, self._noise, _SIZE)
            + self._compute_track_log_priors()[:, None]
            - self._compute_birth_log_densities(measurements)
        )
        rows, columns = np.nonzero((scores > _MIN_PLAUSIBLE_SCORE) & is_alive[:, None])
        distances = appearance.compute_log_distances(
            self._tracks.descriptors[rows], descriptors[columns]
        )
        pair_scores = scores[rows, columns] + self._appearance.compute_log_ratios(distances)
        pair_scores -= _CLASS_CHANGE_PENALTY * (self._tracks.labels[rows] != labels[columns])
        weights = np.zeros_like(scores)
        # An established track takes precedence over one that a duplicate box may have started.
        bonuses = np.log(np.minimum(self._tracks.hit_counts[rows], _ESTABLISHED_HIT_COUNT))
        weights[rows, columns] = (pair_scores > 0) * (pair_scores + bonuses)
        return match_optimally(weights)

    def _compute_track_log_priors(self) -> FloatArray:
        centers, miss_counts = self._filters.state[:, _POSITION], self._tracks.miss_counts
        is_outside = ((centers < 0) | (centers > self._image_size)).any(axis=1)
        penalties = (miss_counts > 0) * (_FIRST_MISS_PENALTY + _OUTSIDE_PENALTY * is_outside)
        return _MATCH_LOG_PRIOR - penalties - _MISS_EXPONENT * np.log1p(miss_counts)

    def _compute_birth_log_densities(self, measurements: FloatArray) -> FloatArray:
        """Mix a uniform density with a kernel estimate of where, and how large, tracks started."""
        bandwidths = np.array([0.08, 0.06, 0.25])
        offsets = (self._to_birth_space(measurements)[:, None] - self._births) / bandwidths
        kernel_sums = np.exp(-0.5 * (offsets**2).sum(axis=2)).sum(axis=1) / (10 * bandwidths.prod())
        relative_densities = 0.3 + 0.7 * (kernel_sums + 5) / (len(self._births) + 5)
        return np.log(relative_densities / self._image_size.prod())

    def _to_birth_space(self, measurements: FloatArray) -> FloatArray:
        return np.column_stack(
            [measurements[:, _POSITION] / self._image_size, measurements[:, _SIZE].mean(axis=1)]
        )

    def _correct(
        self,
        rows: IndexArray,
        measurements: FloatArray,
        labels: Array,
        descriptors: Array,
        time: float,
    ) -> None:
        tracks = self._tracks
        tracks.miss_counts += 1
        if not len(rows):
            return
        self._filters.update(rows, measurements, self._noise)
        self._appearance.update(previous := tracks.descriptors[rows], descriptors)
        tracks.hit_counts[rows] += 1
        rates = np.maximum(_DESCRIPTOR_UPDATE_RATE, 1 / tracks.hit_counts[rows, None])
        blended = previous + rates * (descriptors - previous)
        tracks.descriptors[rows] = np.where(np.isnan(blended), descriptors, blended)
        tracks.labels[rows], tracks.miss_counts[rows], tracks.last_times[rows] = labels, 0, time

    def _replace_tracks(self, is_alive: BoolArray, tracks: _Tracks, states: FloatArray) -> None:
        """Remove the tracks that are not alive, and append `tracks`."""

        def merge_rows(old: Any, new: Any) -> Any:
            pairs = zip(vars(old).values(), vars(new).values(), strict=True)
            return type(old)(*(np.concatenate([a[is_alive], b]) for a, b in pairs))

        self._tracks = merge_rows(self._tracks, tracks)
        self._filters = merge_rows(self._filters, BoxFilters.from_measurements(states, self._noise))
        if self._time is not None:  # The objects of the first frame did not enter there.
            births = np.vstack([self._births, self._to_birth_space(states)])
            self._births = births[-_BIRTH_HISTORY_SIZE:]


def _vote_for_translation(states: FloatArray, measurements: FloatArray) -> FloatArray:
    """Return the offset that aligns at least three, and most, of `states` with `measurements`."""
    states = states[:_MAX_VOTER_COUNT]
    if min(len(states), len(measurements)) < 3:
        return np.zeros(2)
    offsets = (measurements[:, None, _POSITION] - states[:, _POSITION]).reshape(-1, 2)
    radius = np.exp(np.median(states[:, _SIZE])) / 2
    _, indices, counts = np.unique(
        (offsets / (2 * radius)).round() @ [1, 1j], return_index=True, return_counts=True
    )
    candidates = np.vstack([[0, 0], offsets[indices[np.argsort(-counts)[:8]]]])
    for _ in range(3):  # Mean shift.
        is_near = np.abs(offsets - candidates[:, None]).max(axis=2) < 2 * radius
        candidates[1:] = is_near[1:] @ offsets / is_near[1:].sum(axis=1, keepdims=True).clip(1)
    votes = (np.abs(offsets - candidates[:, None]).max(axis=2) < radius).sum(axis=1)
    is_supported = votes.max() >= max(3, min(len(states), len(measurements)) / 2, 2 * votes[0])
    return candidates[votes.argmax() if is_supported else 0]
