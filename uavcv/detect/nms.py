"""Suppression of duplicate detections within a tile."""

import cv2
import numpy as np
import shapely

from uavcv.core.boxes import (
    BoolArray,
    FloatArray,
    clip_boxes,
    compute_box_areas,
    find_intersecting_pairs,
    get_box_sizes,
)
from uavcv.core.boxes import compute_iou as overlap
from uavcv.core.oriented_boxes import compute_probiou
from uavcv.core.polygons import compute_intersection_areas
from uavcv.models.decoding import Candidates

# A box with this fraction inside a higher-scoring one is a part of that object.
_CONTAINMENT_THRESHOLD = 0.8
# Boxes of different classes with this IoU are duplicates of one object.
_CROSS_CLASS_IOU = 0.8
# The minimum fraction of valid pixels in a box.
_MIN_VALID_FRACTION = 0.2
# Bounds the memory for pairs, where thousands of weak candidates overlap each other.
_ROTATED_BATCH_SIZE = 1000


def apply_nms(candidates: Candidates, iou_threshold: float) -> Candidates:
    """Apply greedy non-maximum suppression per class, with no limit on count or time."""
    if not len(candidates.scores):
        return candidates
    if candidates.corners is not None:
        return _apply_rotated_nms(candidates, candidates.corners, iou_threshold)
    rectangles = np.hstack([candidates.boxes[:, :2], get_box_sizes(candidates.boxes)])
    keep_indices = cv2.dnn.NMSBoxesBatched(
        rectangles, candidates.scores, candidates.class_ids, 0.0, iou_threshold
    )
    return candidates.select(np.asarray(keep_indices, np.intp))


def _apply_rotated_nms(
    candidates: Candidates, corners: FloatArray, iou_threshold: float
) -> Candidates:
    """Drop each box that overlaps a higher-scoring one by ProbIoU, as Ultralytics does."""
    order = np.argsort(-candidates.scores, kind="stable")
    candidates, corners = candidates.select(order), corners[order]
    is_kept = np.ones(len(order), bool)
    for start in range(0, len(order), _ROTATED_BATCH_SIZE):
        stop = start + _ROTATED_BATCH_SIZE
        a, b = find_intersecting_pairs(
            candidates.boxes[start:stop],
            candidates.boxes[:stop],
            (candidates.class_ids[start:stop], candidates.class_ids[:stop]),
        )
        a, b = a[b < a + start] + start, b[b < a + start]
        is_kept[a[compute_probiou(corners[:stop], a, b) >= iou_threshold]] = False
    return candidates.select(is_kept)


def drop_contained(candidates: Candidates, threshold: float) -> Candidates:
    """Drop each candidate contained in a higher-scoring one that scores at least `threshold`."""
    containers = candidates.select(candidates.scores >= threshold)
    inner_indices, outer_indices = find_intersecting_pairs(
        candidates.boxes, containers.boxes, (candidates.class_ids, containers.class_ids)
    )
    is_weaker = candidates.scores[inner_indices] < containers.scores[outer_indices]
    inner_indices, outer_indices = inner_indices[is_weaker], outer_indices[is_weaker]
    if candidates.polygons is None or containers.polygons is None:
        containment = (
            compute_box_areas(
                clip_boxes(candidates.boxes[inner_indices], containers.boxes[outer_indices])
            )
            / compute_box_areas(candidates.boxes)[inner_indices]
        )
    else:
        intersection = compute_intersection_areas(
            candidates.polygons[inner_indices], containers.polygons[outer_indices]
        )
        containment = intersection / shapely.area(candidates.polygons[inner_indices])
    return candidates.select(
        np.delete(
            np.arange(len(candidates.scores)), inner_indices[containment > _CONTAINMENT_THRESHOLD]
        )
    )


def drop_cross_class_duplicates(candidates: Candidates, threshold: float) -> Candidates:
    """Keep the higher-scoring of two duplicates of different classes that reach `threshold`.

    A duplicate below `threshold` is kept: it is never counted, and it improves its class's AP.
    """
    confident_indices = np.flatnonzero(candidates.scores >= threshold)
    if len(set(candidates.class_ids[confident_indices].tolist())) < 2:
        return candidates
    boxes = candidates.boxes[confident_indices]
    a, b = (
        confident_indices[indices]
        for indices in find_intersecting_pairs(
            boxes, boxes, (np.zeros_like(confident_indices),) * 2
        )
    )
    is_duplicate = (candidates.class_ids[a] != candidates.class_ids[b]) & (
        candidates.scores[a] < candidates.scores[b]
    )
    is_duplicate &= overlap(candidates.boxes[a], candidates.boxes[b]) >= _CROSS_CLASS_IOU
    a, b = a[is_duplicate], b[is_duplicate]
    if candidates.polygons is not None:  # Different polygons may have the same bounding box.
        intersection = compute_intersection_areas(candidates.polygons[a], candidates.polygons[b])
        a = a[
            intersection
            >= _CROSS_CLASS_IOU * np.maximum(*shapely.area(candidates.polygons[[a, b]]))
        ]
    return candidates.select(np.delete(np.arange(len(candidates.scores)), a))


def has_valid_pixels(boxes: FloatArray, valid_mask: BoolArray) -> BoolArray:
    """Flag the boxes in which at least `_MIN_VALID_FRACTION` of the pixels are valid."""
    sums = cv2.integral(np.ascontiguousarray(valid_mask).view(np.uint8))
    x0, y0 = np.floor(boxes[:, :2]).T.astype(int)
    x1, y1 = np.ceil(boxes[:, 2:]).T.astype(int)
    valid_counts = sums[y1, x1] - sums[y0, x1] - sums[y1, x0] + sums[y0, x0]
    return valid_counts >= _MIN_VALID_FRACTION * (x1 - x0) * (y1 - y0)
