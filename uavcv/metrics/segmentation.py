"""Pixel-level evaluation of masks, class rasters, polygons or boxes."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError, warn
from uavcv.core.jobs import map_ordered
from uavcv.imagery.windows import Window, split_into_strips
from uavcv.labels.class_map import ClassMap, has_background
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.mask import Legend
from uavcv.labels.pairing import pair_samples
from uavcv.metrics.confusion import compute_confusion_metrics
from uavcv.metrics.detection import get_score_threshold, merge_class_names


def compute_confusion_matrix(ground_truth: Array, predictions: Array, class_count: int) -> Array:
    """Count (ground truth, prediction) pairs of uint8 class IDs that are below `class_count`."""
    arrays = [np.ascontiguousarray(array) for array in (ground_truth, predictions)]
    return cv2.calcHist(arrays, [0, 1], None, [class_count] * 2, [0, class_count] * 2).astype(
        np.int64
    )


@dataclass(frozen=True)
class SegmentationEvaluation:
    classes: list[str]
    image_count: int
    conf: float
    has_background: bool
    confusion: Array
    """Ground truth as rows and predictions as columns, with the background last."""

    @classmethod
    def from_datasets(
        cls,
        predicted: Dataset,
        ground_truth: Dataset,
        conf: float | None = None,
        background: bool | None = None,
        only_processed: bool = False,
        jobs: int = 1,
    ) -> Self:
        """Evaluate. `background` includes unlabeled pixels; None decides from their fraction."""
        pairs = pair_samples(predicted, ground_truth, only_processed)
        classes = merge_class_names(predicted, ground_truth)
        score_threshold = get_score_threshold(predicted) if conf is None else conf
        matrices = np.array(
            list(
                map_ordered(
                    lambda sample_pair: _compute_image_confusion(
                        *sample_pair, classes, score_threshold
                    ),
                    pairs,
                    jobs,
                )
            )
        )
        if not len(pairs) or not matrices[:, 1:].any():
            raise UavcvError(
                f"{ground_truth.name}: labels no pixel of these images, so nothing is scored"
            )
        include_background = (
            has_background(matrices.sum(axis=2)) if background is None else background
        )
        confusion = matrices.sum(axis=0)
        confusion[0] *= include_background
        if not predicted.samples:
            warn(f"{predicted.name}: is empty, so every pixel counts as missed")
        return cls(
            classes,
            len(pairs),
            score_threshold,
            include_background,
            np.roll(confusion, (-1, -1), (0, 1)),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics, averaged over classes with ground truth. None means undefined."""
        metadata = {
            "conf": self.conf,
            "pictures": self.image_count,
            "background": self.has_background,
        }
        return {
            "task": "pixels",
            **metadata,
            **compute_confusion_metrics(self.confusion, self.classes),
        }


def _compute_image_confusion(
    predictions: Sample, ground_truth: Sample, classes: list[str], conf: float
) -> Array:
    if not (size := ground_truth.size or predictions.size):
        raise UavcvError(f"{ground_truth.image}: its size is unknown; pass --images")
    detections = predictions.objects
    predictions = replace(
        predictions, objects=detections[~detections.ignore & ~(detections.scores < conf)]
    )
    if predictions.mask:  # A mask region's score is the reliability of its class.
        scores = predictions.metadata.get("reliability", {})
        legend_entries = {
            value: name
            for value, name in predictions.mask.legend.entries.items()
            if scores.get(name, 1) >= conf
        }
        predictions = replace(
            predictions, mask=replace(predictions.mask, legend=Legend(legend_entries))
        )
    with (
        closing(ClassMap(predictions, classes)) as predicted_map,
        closing(ClassMap(ground_truth, classes)) as target_map,
    ):
        matrices = (
            compute_confusion_matrix(
                target_map.read(window), predicted_map.read(window), len(classes) + 1
            )
            for window in split_into_strips(Window(0, 0, *size), 2**22)
        )
        return np.sum(list(matrices), axis=0)
