"""A running estimate, for each class, of whether the detector or the land cover is more accurate.

The land cover's precision and recall were measured on held-out images. They give the true area of
a class, and the overlap that a perfect detector would have with it. The detector's actual overlap
then gives its precision and recall, on the images at hand and without labels.

The estimate is noisy, so an input prevails only by a wide margin. Between the two margins both
inputs contribute, which costs little if either is in fact the better one.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from uavcv.core.boxes import BoolArray, FloatArray

# Fewer objects than this are too few to compare the inputs, and fewer detections to rescore them.
MIN_OBJECT_COUNT = 20
# The land cover prevails if its F1 is higher by this much.
_LANDCOVER_MARGIN = 0.05
# The detector prevails if its error, 1 - F1, is under this fraction of the land cover's.
_DETECTOR_ERROR_RATIO = 0.6
# Each class's difference in F1 moves toward the mean, which is less noisy, by up to this much.
_F1_TOLERANCE = 0.1
# Small regions are noise, unless they make up this fraction of the area of their class.
_SMALL_AREA_FRACTION = 0.25
_EPSILON = 1e-9


class ClassTotals(NamedTuple):
    """Sums over one class's detections and regions. Areas are in pixels."""

    detection_count: float
    detected_area: float
    overlap_area: float
    scored_area: float
    """The detected area, weighted by its score. The next two are weighted likewise."""
    squared_scored_area: float
    scored_overlap_area: float
    region_count: float
    region_area: float
    small_region_area: float
    correct_region_area: float
    """The region area, weighted by its reliability."""
    true_area: float
    """The correct region area, divided by the land cover's recall."""
    image_area: float


class Ranking(NamedTuple):
    """Arrays over the classes. The masks are False for a class that has not been compared."""

    is_compared: BoolArray
    prefers_detector: BoolArray
    prefers_landcover: BoolArray
    has_small_objects: BoolArray
    min_scores: FloatArray
    """The score from which an unconfirmed detection raises F1; NaN if unknown."""


class InputRanker:
    """Accumulates the totals of the classes that both inputs have."""

    def __init__(self) -> None:
        self._totals: dict[str, FloatArray] = {}

    def add(self, totals_by_class: Mapping[str, ClassTotals]) -> None:
        for name, totals in totals_by_class.items():
            self._totals[name] = self._totals.get(name, 0) + np.array(totals, float)

    def rank(self, classes: list[str]) -> Ranking:
        """Return the ranking for `classes`, from the images so far."""
        totals = np.array(list(self._totals.values())).reshape(-1, len(ClassTotals._fields))
        sums = ClassTotals(*totals.sum(axis=0))
        masks, min_scores = np.zeros((4, len(classes)), bool), np.full(len(classes), np.nan)
        if sums.detection_count + sums.region_count >= MIN_OBJECT_COUNT:
            ranking = _compare_inputs(totals)
            for row, name in enumerate(self._totals):
                is_class = [candidate == name for candidate in classes]
                masks[:, is_class] = np.array(ranking[:4])[:, [row]]
                if sums.detection_count >= MIN_OBJECT_COUNT:
                    min_scores[is_class] = ranking.min_scores[row]
        return Ranking(masks[0], masks[1], masks[2], masks[3], min_scores)


def _compute_ratio(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    return numerator / np.maximum(denominator, _EPSILON)


def _compute_max_f1(mean_scores: FloatArray) -> FloatArray:
    """Bound a detector's F1 by its scores, since errors that both inputs share look correct.

    >>> _compute_max_f1(np.array([0.3, 0.5, 0.9])).round(2).tolist()
    [0.59, 0.82, 1.0]
    """
    return 1 - (1 - mean_scores.clip(max=1)) ** 2.5


def _shrink_to_mean(values: FloatArray) -> FloatArray:
    """Move each of `values` toward their mean, by at most `_F1_TOLERANCE`."""
    return values - (values - values.mean()).clip(-_F1_TOLERANCE, _F1_TOLERANCE)


def _compare_inputs(totals: FloatArray) -> Ranking:
    """Return the ranking for rows of `ClassTotals`."""
    _, detected, overlap, scored, squared_scored, scored_overlap = totals.T[:6]
    _, regions, small, correct, true_area, image_area = totals.T[6:]
    # The land cover confirms a true detection at its recall, and a false one at its false
    # positive rate. The observed rate lies between them, according to the detector's precision.
    landcover_recall = _compute_ratio(correct, true_area)
    false_positive_rate = np.minimum(
        _compute_ratio(regions - correct, image_area - true_area), landcover_recall / 2
    )
    informedness = landcover_recall - false_positive_rate
    # An estimate over 1 is kept, since it offsets the underestimates in the mean.
    precision = _compute_ratio(
        _compute_ratio(overlap, detected) - false_positive_rate, informedness
    ).clip(0, 1.5)
    # The land cover's accuracy on one class varies widely between scenes. So pool the classes,
    # and let their mean scores set them apart.
    weights = np.sqrt(detected) * informedness
    weights = _compute_ratio(weights, weights.sum())
    area_ratio, mean_score = _compute_ratio(detected, true_area), _compute_ratio(scored, detected)
    offsets = mean_score - mean_score @ weights
    recall = ((precision * area_ratio).clip(max=1) @ weights + offsets).clip(0, 4 * area_ratio)
    precision, recall = (precision @ weights + offsets).clip(0, 1), recall.clip(max=1)
    detector_f1 = np.minimum(
        _compute_ratio(2 * precision * recall, precision + recall), _compute_max_f1(mean_score)
    )
    landcover_f1 = _compute_ratio(2 * correct, regions + true_area)
    gain = _shrink_to_mean(detector_f1 - landcover_f1)
    margin = _shrink_to_mean(_DETECTOR_ERROR_RATIO * (1 - landcover_f1) - (1 - detector_f1))
    prefers_detector = (margin > 0) | (_compute_ratio(correct, regions) < detector_f1 / 3)
    prefers_detector &= detected > 0
    # Pixels raise F1 if their precision is over half of F1. By Bayes' rule, an unconfirmed
    # detection reaches that if detections of its score have `min_precision`.
    f1 = np.maximum(detector_f1, landcover_f1)
    odds_numerator = f1 * (1 - false_positive_rate)
    min_precision = _compute_ratio(
        odds_numerator, odds_numerator + (2 - f1) * (1 - landcover_recall)
    )
    # Regressing the confirmed fraction on the score shows how much a score says about precision.
    slope = _compute_ratio(
        (scored_overlap - mean_score * overlap).sum(),
        (squared_scored - mean_score * scored) @ informedness + 1,
    )
    min_scores = mean_score + _compute_ratio(min_precision - precision, slope)
    return Ranking(
        np.ones(len(totals), bool),
        prefers_detector,
        ~prefers_detector & (gain < -_LANDCOVER_MARGIN),
        small > _SMALL_AREA_FRACTION * regions,
        np.where(prefers_detector | (gain > 0), min_scores, np.inf),
    )
