"""AP and AR exactly as the VisDrone detection toolkit computes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray, compute_box_areas, get_box_sizes
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.labels.formats.visdrone import OTHERS
from uavcv.metrics.average_precision import IOU_THRESHOLDS
from uavcv.metrics.matching import IGNORED_MATCH, DetectionPool, Matcher, rank_within_groups

MAX_DETECTIONS = (1, 10, 100, 500)


def _round_boxes(boxes: FloatArray) -> FloatArray:
    """Round the position and the size separately, half up and to at least 1.

    >>> _round_boxes(np.array([[0, 2.5, 10, 2.75]])).tolist()
    [[1.0, 3.0, 11.0, 4.0]]
    """
    origins, sizes = np.floor([boxes[:, :2] + 0.5, get_box_sizes(boxes) + 0.5]).clip(1)
    return np.hstack([origins, origins + sizes])


def filter_ignored(predictions: Detections, targets: Detections) -> tuple[Detections, Detections]:
    """Drop objects at least half inside ignored regions, then keep the first 500 predictions."""
    is_region = targets.labels == IGNORE_REGION_LABEL
    # The toolkit fills a region with a 1-based, inclusive range: one more row and column.
    regions = _round_boxes(targets.boxes[is_region]) - [1, 1, 0, 0]
    ignored = shapely.union_all(shapely.box(*regions.T))

    def drop_ignored(detections: Detections) -> Detections:
        if ignored.is_empty:
            return detections
        boxes = _round_boxes(detections.boxes)
        return detections[
            shapely.area(shapely.intersection(shapely.box(*boxes.T), ignored))
            < compute_box_areas(boxes) / 2
        ]

    predictions = drop_ignored(predictions[~predictions.ignore])[: MAX_DETECTIONS[-1]]
    targets = drop_ignored(targets[~is_region])
    return predictions, targets[targets.get_class_ids([OTHERS]) < 0]


@dataclass(frozen=True)
class VisDroneScores:
    precision: FloatArray
    """(classes, IoU thresholds): the area under the precision envelope."""
    recall: FloatArray
    """(classes, IoU thresholds, `MAX_DETECTIONS`)."""
    image_counts: FloatArray
    """The number of images that contain each class, which is its weight in a mean."""

    @classmethod
    def from_pools(
        cls, predictions: DetectionPool, targets: DetectionPool, class_count: int
    ) -> Self:
        """Compute the scores. `predictions` must be in file order."""
        order = np.argsort(-predictions.scores, kind="stable")
        predictions, ranks = (
            predictions[order],
            rank_within_groups(predictions.image_indices)[order],
        )
        # The toolkit includes ignored objects in the denominator of recall.
        target_counts = np.maximum(np.bincount(targets.class_ids, minlength=class_count), 1)
        precision = np.zeros((class_count, len(IOU_THRESHOLDS)))
        recall = np.zeros((class_count, len(IOU_THRESHOLDS), len(MAX_DETECTIONS)))
        for column, max_detections in enumerate(MAX_DETECTIONS):
            capped = predictions[ranks < max_detections]
            matcher = Matcher(capped, targets, IOU_THRESHOLDS[0])
            for iou_index, matched in enumerate(map(matcher.match, IOU_THRESHOLDS.round(2))):
                for class_id in range(class_count):
                    is_match = (
                        matched[(capped.class_ids == class_id) & (matched != IGNORED_MATCH)] >= 0
                    )
                    envelope = np.maximum.accumulate(
                        (is_match.cumsum() / np.arange(1, len(is_match) + 1))[::-1]
                    )[::-1]
                    precision[class_id, iou_index] = (
                        envelope[is_match].sum() / target_counts[class_id]
                    )
                    recall[class_id, iou_index, column] = is_match.sum() / target_counts[class_id]
        present_ids = (
            np.unique(targets.image_indices * class_count + targets.class_ids) % class_count
        )
        return cls(
            precision, recall, np.bincount(present_ids, minlength=class_count).astype(np.float64)
        )

    def compute_averages(self, rows: Sequence[int] | slice) -> dict[str, float | None]:
        def compute_weighted_mean(values: FloatArray) -> float | None:
            weights = self.image_counts[rows]
            return (
                round(float(values[rows] @ weights / weights.sum()), 6) if weights.any() else None
            )

        recalls = {
            f"mar{max_detections}": compute_weighted_mean(self.recall[..., index].mean(axis=1))
            for index, max_detections in enumerate(MAX_DETECTIONS)
        }
        return {
            "map50": compute_weighted_mean(self.precision[:, 0]),
            "map75": compute_weighted_mean(self.precision[:, 5]),
            "map": compute_weighted_mean(self.precision.mean(axis=1)),
            "mar": recalls["mar500"],
            **recalls,
        }
