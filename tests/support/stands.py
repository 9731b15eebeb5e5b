"""Synthetic stands, whose detections have known error rates for each class."""

from pathlib import Path

import numpy as np

from tests.support.scenes import make_metadata_record, make_record, to_json_lines

CLASSES = ["healthy", "damaged"]
# Rows are true classes. Columns are: detected as healthy, detected as damaged, missed.
RATES = np.array([[0.85, 0.05, 0.1], [0.1, 0.4, 0.5]])


def simulate_confusion(rng, true_counts, rates=RATES):
    """Return a confusion matrix, in which a tenth of the detections are false positives."""
    matrix = np.array([rng.multinomial(*row) for row in zip(true_counts, rates, strict=True)])
    return np.vstack([matrix, [*rng.poisson(matrix[:, :2].sum(axis=0) / 9), 0]])


def save_stands(name, matrices_by_image):
    """Write NAME.geojsonl and NAME-truth.geojsonl, which have these confusion matrices."""
    predictions, targets = [], []
    for image, matrix in matrices_by_image.items():
        cells = [cell for cell, count in np.ndenumerate(matrix) for _ in range(count)]
        for index, class_ids in enumerate(cells):
            box = [10 * index, 0, 10 * index + 8, 8]
            for records, class_id in zip((targets, predictions), class_ids, strict=True):
                if class_id < len(CLASSES):
                    records.append(make_record(image, box, CLASSES[class_id]))
        for records in (targets, predictions):
            records.append(make_metadata_record(image, width=5000, height=200, classes=CLASSES))
    Path(f"{name}.geojsonl").write_text(to_json_lines(*predictions))
    Path(f"{name}-truth.geojsonl").write_text(to_json_lines(*targets))
