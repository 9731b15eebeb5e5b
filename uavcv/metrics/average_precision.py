"""Average precision and recall as COCO defines them (Lin et al. 2014)."""

from dataclasses import dataclass

import numpy as np

from uavcv.core.boxes import BoolArray, FloatArray
from uavcv.metrics.matching import (
    IGNORED_MATCH,
    UNMATCHED,
    DetectionPool,
    Matcher,
    rank_within_groups,
)

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
SIZES_PX = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
COCO_MAX_DETECTIONS = 100


@dataclass(frozen=True)
class PrecisionRecallCurves:
    """The curves for one object size range. A class without ground truth has NaN."""

    precision: FloatArray
    """(classes, IoU thresholds, recall thresholds)."""
    recall: FloatArray
    """(classes, IoU thresholds): the maximum recall."""


def interpolate_precision(is_match: BoolArray, target_count: int) -> tuple[FloatArray, float]:
    """Return the precision at `RECALL_THRESHOLDS` and the final recall.

    `is_match` has one flag per prediction, by descending score.

    >>> precision, recall = interpolate_precision(np.array([True, False, True]), target_count=2)
    >>> precision[[0, 50, 51]].round(2).tolist(), recall
    ([1.0, 1.0, 0.67], 1.0)
    """
    true_positives = np.cumsum(is_match)
    envelope = np.maximum.accumulate((true_positives / np.arange(1, len(is_match) + 1))[::-1])[::-1]
    return np.append(envelope, 0)[
        np.searchsorted(true_positives / target_count, RECALL_THRESHOLDS)
    ], int(is_match.sum()) / target_count


def select_top_detections(predictions: DetectionPool, max_detections: int) -> BoolArray:
    """Return a mask of the first `max_detections` predictions of each class in each image."""
    return (
        rank_within_groups(
            predictions.image_indices * (predictions.class_ids.max(initial=0) + 1)
            + predictions.class_ids
        )
        < max_detections
    )


def compute_curves_by_size(
    predictions: DetectionPool, targets: DetectionPool, class_count: int
) -> dict[str, PrecisionRecallCurves]:
    matcher = Matcher(predictions, targets, IOU_THRESHOLDS[0])
    prediction_areas, target_areas = predictions.areas, targets.detections.areas_px
    members = [np.flatnonzero(predictions.class_ids == class_id) for class_id in range(class_count)]
    result = {}
    for name, (min_area, max_area) in SIZES_PX.items():
        ignore_mask = (
            (target_areas < min_area) | (target_areas > max_area) | targets.detections.ignore
        )
        is_out_of_range = (prediction_areas < min_area) | (prediction_areas > max_area)
        target_counts = np.bincount(targets.class_ids[~ignore_mask], minlength=class_count)
        precision = np.full((class_count, len(IOU_THRESHOLDS), len(RECALL_THRESHOLDS)), np.nan)
        recall = np.full((class_count, len(IOU_THRESHOLDS)), np.nan)
        for iou_index, iou in enumerate(IOU_THRESHOLDS):
            matched = matcher.match(iou, ignore_mask)
            is_counted = (matched != IGNORED_MATCH) & ~((matched == UNMATCHED) & is_out_of_range)
            for class_id in np.flatnonzero(target_counts):
                is_match = matched[members[class_id][is_counted[members[class_id]]]] >= 0
                precision[class_id, iou_index], recall[class_id, iou_index] = interpolate_precision(
                    is_match, target_counts[class_id]
                )
        result[name] = PrecisionRecallCurves(precision, recall)
    return result
