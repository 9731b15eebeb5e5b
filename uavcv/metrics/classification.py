"""Evaluation of a classifier that assigns one label to each image or object."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from uavcv.core.boxes import (
    FloatArray,
    IndexArray,
    compute_box_areas,
    compute_iou,
    find_intersecting_pairs,
    match_greedily,
)
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.pairing import pair_samples
from uavcv.metrics.confusion import compute_confusion_metrics
from uavcv.metrics.detection import merge_class_names

_CALIBRATION_BINS = 10


class ImageRegion(NamedTuple):
    image: str
    box: FloatArray


@dataclass(frozen=True)
class ClassificationEvaluation:
    """Arrays with one row per ground truth item. A predicted ID of -1 means no prediction."""

    classes: list[str]
    target_ids: IndexArray
    predicted_ids: IndexArray
    scores: FloatArray
    regions: list[ImageRegion] = field(default_factory=list)

    @classmethod
    def from_datasets(
        cls,
        predicted: Dataset,
        ground_truth: Dataset,
        min_iou: float = 0.5,
        only_processed: bool = False,
        only_matched: bool = False,
    ) -> Self:
        """Count an item without a prediction as an error. `only_matched` omits such objects."""
        pairs = pair_samples(predicted, ground_truth, only_processed)
        classes = merge_class_names(predicted, ground_truth)
        rows = []
        for sample, target in pairs:
            detections = sample.objects
            targets = target.objects[~target.objects.ignore]
            ids = np.append(detections.get_class_ids(classes), -1)
            scores = np.append(detections.scores, np.nan)
            matches = _match_targets(detections, targets, target, min_iou)
            for class_id, box, match in zip(
                targets.get_class_ids(classes), targets.boxes, matches, strict=True
            ):
                if match >= 0 or target.has_image_level_label or not only_matched:
                    rows.append(
                        (class_id, ids[match], scores[match], ImageRegion(str(target.image), box))
                    )
        if not rows:
            raise UavcvError(
                f"{predicted.name}: matches no object of {ground_truth.name}, so nothing is scored"
            )
        target_ids, predicted_ids, top_scores, regions = zip(*rows, strict=True)
        return cls(
            classes,
            np.array(target_ids),
            np.array(predicted_ids),
            np.array(top_scores),
            list(regions),
        )

    @property
    def error_indices(self) -> IndexArray:
        """The misclassified rows, by descending score."""
        indices = np.flatnonzero(self.target_ids != self.predicted_ids)
        return indices[np.argsort(-self.scores[indices], kind="stable")]

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics as JSON-serializable data."""
        matrix = np.zeros((len(self.classes) + 1,) * 2, np.int64)
        np.add.at(matrix, (self.target_ids, self.predicted_ids), 1)
        report = compute_confusion_metrics(matrix, self.classes)
        del report["miou"], report["mean_accuracy"]
        if not matrix[:, -1].any():
            report["confusion"] = {"labels": self.classes, "matrix": matrix[:-1, :-1].tolist()}
        return {"task": "labels", **report, "calibration_error": self._calibration_error}

    @property
    def _calibration_error(self) -> float | None:
        """The expected calibration error over equal-width score bins."""
        if not (has_score := ~np.isnan(self.scores)).any():
            return None
        scores = self.scores[has_score].clip(0, 1)
        is_correct = (self.target_ids == self.predicted_ids)[has_score]
        gaps = np.bincount(
            (scores * _CALIBRATION_BINS).clip(0, _CALIBRATION_BINS - 1).astype(int),
            scores - is_correct,
        )
        return round(float(np.abs(gaps).sum() / len(scores)), 6)


def _match_targets(
    predictions: Detections, targets: Detections, target: Sample, min_iou: float
) -> IndexArray:
    """Return each target's prediction row, or -1. An image label gets the largest prediction."""
    matches = np.full(len(targets), -1)
    if target.has_image_level_label and len(predictions):
        matches[:] = np.lexsort(
            (-predictions.scores, -np.nan_to_num(compute_box_areas(predictions.boxes)))
        )[0]
    elif len(predictions):
        a, b = find_intersecting_pairs(
            targets.boxes,
            predictions.boxes,
            (np.zeros(len(targets), int), np.zeros(len(predictions), int)),
        )
        ious = compute_iou(targets.boxes[a], predictions.boxes[b])
        best = np.argsort(-ious, kind="stable")[: np.count_nonzero(ious >= min_iou)]
        selected = best[match_greedily(a[best], b[best])]
        matches[a[selected]] = b[selected]
    return matches
