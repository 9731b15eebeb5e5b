"""Decoding of a semantic segmentation to one box for each connected component."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from uavcv.core.boxes import FloatArray, IndexArray

# The probabilities are interpolated to this stride, which resolves gaps narrower than a cell.
_STRIDE_PX = 2
# Neighbors often merge at a probability of 0.5. So components are labeled at a higher level, and
# then dilated into the pixels above a lower one.
_SEED_PROBABILITY, _MIN_PROBABILITY, _DILATION_COUNT = 0.7, 0.45, 4
_DILATION_KERNEL = np.ones((3, 3), np.uint8)
# The score of a component with a smaller area is reduced in proportion to its side.
_FULL_SCORE_AREA_PX = 240


def decode_components(
    probabilities: NDArray[np.float32], input_size: tuple[int, int]
) -> tuple[FloatArray, FloatArray, IndexArray]:
    """Return the box, score and class of each 4-connected region of high probability.

    A score is the region's mean probability, mapped from [0.5, 1] to [0, 1].

    Args:
        probabilities: (class, row, column), covering an input of `input_size` (width, height).
    """
    size = [side // _STRIDE_PX for side in input_size]
    boxes, scores = zip(
        *(_measure_components(cv2.resize(p.astype(np.float32), size)) for p in probabilities),
        strict=True,
    )
    class_ids = np.repeat(np.arange(len(boxes)), [len(class_boxes) for class_boxes in boxes])
    return np.concatenate(boxes), np.concatenate(scores), class_ids


def _measure_components(probabilities: NDArray[Any]) -> tuple[FloatArray, FloatArray]:
    is_seed = probabilities > _SEED_PROBABILITY
    label_count, seeds = cv2.connectedComponents(is_seed.view(np.uint8), connectivity=4)
    labels = seeds.astype(np.float32)  # OpenCV cannot dilate int32.
    for _ in range(_DILATION_COUNT):
        is_open = (labels == 0) & (probabilities > _MIN_PROBABILITY)
        labels = np.where(is_open, cv2.dilate(labels, _DILATION_KERNEL), labels)
    rows, columns = labels.nonzero()
    indices, points = labels[rows, columns].astype(np.intp) - 1, np.column_stack([columns, rows])
    boxes = np.tile([np.inf, np.inf, 0, 0], (label_count - 1, 1))
    np.minimum.at(boxes[:, :2], indices, points)
    np.maximum.at(boxes[:, 2:], indices, points + 1)
    areas = np.bincount(indices)
    margins = 2 * np.bincount(indices, probabilities[rows, columns]) / areas - 1
    size_factors = np.sqrt(np.minimum(1, areas * _STRIDE_PX**2 / _FULL_SCORE_AREA_PX))
    return boxes * _STRIDE_PX, margins.clip(0, 1) * size_factors
