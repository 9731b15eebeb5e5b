"""Count-based detection metrics at one IoU: precision, recall, F1, count error and confusion."""

from dataclasses import dataclass

import numpy as np

from uavcv.core.boxes import Array, FloatArray, IndexArray
from uavcv.metrics.matching import IGNORED_MATCH, UNMATCHED, DetectionPool, Matcher

THRESHOLDS = np.arange(101) / 100
# Consecutive images have correlated errors, so runs of them are the units of variance estimates.
_MAX_BLOCKS = 20
# An absent prediction or target has the row -1 and the class ID of the background.
_PAIR_DTYPE = np.dtype(
    [(name, np.intp) for name in ("image", "prediction", "target", "predicted_id", "true_id")]
)


@dataclass(frozen=True)
class DetectionCounts:
    """Object counts, with classes along the first axis."""

    true_positives: FloatArray
    predicted: FloatArray
    targets: FloatArray

    @property
    def precision(self) -> FloatArray:
        return self.true_positives / np.maximum(self.predicted, 1)

    @property
    def recall(self) -> FloatArray:
        return self.true_positives / np.maximum(self.targets, 1)

    @property
    def f1(self) -> FloatArray:
        return 2 * self.true_positives / np.maximum(self.predicted + self.targets, 1)

    @property
    def accuracy(self) -> FloatArray:
        """TP / (TP + FP + FN), since detection has no true negatives."""
        return self.true_positives / np.maximum(
            self.predicted + self.targets - self.true_positives, 1
        )


class MatchCounts:
    """The match of each prediction at one IoU, from which any score threshold can be counted."""

    def __init__(
        self, predictions: DetectionPool, targets: DetectionPool, class_count: int, iou: float
    ) -> None:
        matched = Matcher(predictions, targets, iou).match(iou)
        self.predictions = predictions[matched != IGNORED_MATCH]
        self.matched = matched[matched != IGNORED_MATCH]
        self.targets, self.class_count, self.iou = targets, class_count, iou
        self._is_counted = ~targets.detections.ignore

    def count_at_thresholds(self, thresholds: FloatArray) -> DetectionCounts:
        """Return counts of shape (classes, thresholds)."""
        true_positives, predicted = np.zeros((2, self.class_count, len(thresholds)))
        scores = self.predictions.scores
        for class_id in range(self.class_count):
            rows = self.predictions.class_ids == class_id
            predicted[class_id] = kept_counts = np.searchsorted(
                -scores[rows], -thresholds, side="right"
            )
            true_positives[class_id] = np.append(0, np.cumsum(self.matched[rows] >= 0))[kept_counts]
        targets = np.bincount(self.targets.class_ids[self._is_counted], minlength=self.class_count)
        return DetectionCounts(true_positives, predicted, targets[:, None].astype(np.float64))

    def count_per_image(self, conf: float, image_count: int) -> tuple[IndexArray, IndexArray]:
        """Return the predicted and ground truth object counts of each image."""
        predicted = np.bincount(
            self.predictions.image_indices[self.predictions.scores >= conf], minlength=image_count
        )
        return predicted, np.bincount(
            self.targets.image_indices[self._is_counted], minlength=image_count
        )

    def pair_objects(self, conf: float) -> Array:
        """Return a `_PAIR_DTYPE` row for each prediction from `conf` up, then for each miss.

        Objects are matched within classes first, and the remainder across classes.
        """
        rows = np.flatnonzero(self.predictions.scores >= conf)
        matched = self.matched[rows]
        free_rows = np.setdiff1d(np.flatnonzero(self._is_counted), matched)
        matcher = Matcher(
            self.predictions[rows[matched == UNMATCHED]], self.targets[free_rows], self.iou, False
        )
        matched[matched == UNMATCHED] = np.append(free_rows, UNMATCHED)[matcher.match(self.iou)]
        missed = np.setdiff1d(free_rows, matched)
        prediction_rows = np.append(rows, np.full(len(missed), UNMATCHED))
        target_rows = np.append(matched, missed)
        columns = (
            np.append(self.predictions.image_indices[rows], self.targets.image_indices[missed]),
            prediction_rows,
            target_rows,
            np.append(self.predictions.class_ids, self.class_count)[prediction_rows],
            np.append(self.targets.class_ids, self.class_count)[target_rows],
        )
        return np.column_stack(columns).view(_PAIR_DTYPE)[:, 0]

    def compute_confusion_blocks(self, pairs: Array, image_count: int) -> IndexArray:
        """Return the confusion matrix of each run of consecutive images.

        Rows are ground truth and columns are predictions, with the background last.
        """
        block_count = min(image_count, _MAX_BLOCKS)
        blocks = np.zeros((block_count, self.class_count + 1, self.class_count + 1), np.intp)
        block_indices = pairs["image"] * block_count // image_count
        np.add.at(blocks, (block_indices, pairs["true_id"], pairs["predicted_id"]), 1)
        return blocks
