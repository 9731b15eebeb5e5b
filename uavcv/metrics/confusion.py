"""Metrics derived from a confusion matrix."""

from typing import Any

import numpy as np

from uavcv.core.boxes import Array
from uavcv.metrics.detection import compute_mean


def compute_confusion_metrics(matrix: Array, classes: list[str]) -> dict[str, Any]:
    """Compute overall and per-class metrics, macro-averaged over classes with ground truth.

    Rows of `matrix` are ground truth and columns are predictions, with the background last.
    """
    true_positives = matrix.diagonal()[:-1]
    target_counts = matrix.sum(axis=1)[:-1]
    predicted_counts = matrix.sum(axis=0)[:-1]
    total = max(1, matrix.sum())
    ratios = {
        "precision": true_positives / np.maximum(predicted_counts, 1),
        "recall": true_positives / np.maximum(target_counts, 1),
        "f1": 2 * true_positives / np.maximum(target_counts + predicted_counts, 1),
        "iou": true_positives / np.maximum(target_counts + predicted_counts - true_positives, 1),
        "accuracy": 1 - (target_counts + predicted_counts - 2 * true_positives) / total,
    }

    def summarize_classes(rows: Any) -> dict[str, Any]:
        means = {
            key: compute_mean(np.where(target_counts > 0, values, np.nan)[rows])
            for key, values in ratios.items()
        }
        return means | {
            "truth": int(target_counts[rows].sum()),
            "predicted": int(predicted_counts[rows].sum()),
        }

    means = summarize_classes(slice(None))
    means |= {"miou": means.pop("iou"), "mean_accuracy": means["accuracy"]}
    return means | {
        "accuracy": round(float(matrix.trace() / total), 6) if matrix.any() else None,
        "classes": {name: summarize_classes([class_id]) for class_id, name in enumerate(classes)},
        "confusion": {"labels": [*classes, "background"], "matrix": matrix.tolist()},
    }
