"""Matching of predictions to ground truth by COCO's rules, in near-linear time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely

from uavcv.core.boxes import (
    Array,
    BoolArray,
    FloatArray,
    IndexArray,
    clip_boxes,
    compute_box_areas,
    find_intersecting_pairs,
    match_greedily,
)
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.core.polygons import compute_intersection_areas, repair_polygons
from uavcv.metrics.points import PointRule

UNMATCHED, IGNORED_MATCH = -1, -2
"""The match values of a false positive, and of a prediction that matched an ignored target."""


@dataclass(frozen=True)
class DetectionPool:
    """The concatenated detections of many images."""

    detections: Detections
    image_indices: IndexArray
    class_ids: IndexArray
    use_polygons: bool = False
    """Whether IoU uses polygons instead of boxes. If so, every detection has a polygon."""
    point_rule: PointRule | None = None
    """If set on the predictions, it replaces IoU."""

    @classmethod
    def from_detections(
        cls, per_image: Sequence[Detections], classes: Sequence[str], use_polygons: bool = False
    ) -> Self:
        """Treat an ignored region as a crowd of every class, and drop labels not in `classes`."""
        detections = Detections.concatenate(per_image)
        image_indices = np.repeat(np.arange(len(per_image)), [len(entry) for entry in per_image])
        ids = detections.get_class_ids(classes)
        regions = np.flatnonzero(detections.labels == IGNORE_REGION_LABEL)
        rows = np.append(np.flatnonzero(ids >= 0), regions.repeat(len(classes)))
        ids = np.append(ids[ids >= 0], np.tile(np.arange(len(classes)), len(regions)))
        detections = replace(
            detections, ignore=detections.ignore | (detections.labels == IGNORE_REGION_LABEL)
        )
        if use_polygons:
            shapes = repair_polygons(detections.geometries)
            detections = replace(
                detections,
                polygons=shapes,
                boxes=np.nan_to_num(shapely.bounds(shapes)).reshape(-1, 4),
            )
        return cls(detections[rows], image_indices[rows], ids, use_polygons)

    def __getitem__(self, rows: BoolArray | IndexArray) -> Self:
        return replace(
            self,
            detections=self.detections[rows],
            image_indices=self.image_indices[rows],
            class_ids=self.class_ids[rows],
        )

    def __len__(self) -> int:
        return len(self.detections)

    @property
    def areas(self) -> FloatArray:
        return (
            shapely.area(self.detections.polygons)
            if self.use_polygons
            else compute_box_areas(self.detections.boxes)
        )

    @property
    def scores(self) -> FloatArray:
        """The scores, with 1 where there is none."""
        return np.nan_to_num(self.detections.scores, nan=1.0)


def rank_within_groups(groups: IndexArray) -> IndexArray:
    """Return the number of earlier rows in each row's group.

    >>> rank_within_groups(np.array([7, 3, 7, 7])).tolist()
    [0, 0, 1, 2]
    """
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.intp)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


class Matcher:
    """A greedy matcher of predictions, which must be sorted by descending score, to targets."""

    def __init__(
        self,
        predictions: DetectionPool,
        targets: DetectionPool,
        min_iou: float,
        by_class: bool = True,
    ) -> None:
        class_count = 1 + max(
            predictions.class_ids.max(initial=0), targets.class_ids.max(initial=0)
        )
        prediction_keys, target_keys = (
            pool.image_indices * class_count + pool.class_ids * by_class
            for pool in (predictions, targets)
        )
        self._is_crowd, groups = targets.detections.ignore, (prediction_keys, target_keys)
        self._ranks: Array = np.arange(len(predictions))
        if rule := predictions.point_rule:
            a, b, distances = rule.find_pairs(
                predictions.detections, targets.detections, predictions.image_indices, groups
            )
            # These overlaps pass every IoU threshold. Among equal scores, near pairs match first.
            overlaps, self._ranks = 1 + 1 / (1 + distances), -predictions.scores
        else:
            a, b, overlaps = _find_overlaps(predictions, targets, groups, min_iou)
        self._prediction_indices, self._target_indices, self._overlaps = a, b, overlaps
        self._prediction_count = len(predictions)

    def match(self, iou: float, ignore_mask: BoolArray | None = None) -> IndexArray:
        """Return each prediction's target index, `UNMATCHED` or `IGNORED_MATCH`.

        A target in `ignore_mask` matches only a prediction that has no other match.
        """
        ignored = self._is_crowd if ignore_mask is None else self._is_crowd | ignore_mask
        is_above_threshold = self._overlaps >= min(iou, 1 - 1e-10)
        a = self._prediction_indices[is_above_threshold]
        b = self._target_indices[is_above_threshold]
        overlap = self._overlaps[is_above_threshold]
        order = np.lexsort((-b, -overlap, ignored[b], self._ranks[a]))
        a, b = a[order], b[order]
        # A crowd can match any number of predictions, so each of its pairs gets a unique slot.
        slots = np.where(self._is_crowd[b], len(ignored) + np.arange(len(b)), b)
        selected = match_greedily(a, slots)
        matched = np.full(self._prediction_count, UNMATCHED)
        matched[a[selected]] = np.where(ignored[b[selected]], IGNORED_MATCH, b[selected])
        return matched


def _find_overlaps(
    predictions: DetectionPool,
    targets: DetectionPool,
    groups: tuple[IndexArray, IndexArray],
    min_iou: float,
) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return the prediction index, target index and overlap of each pair that reaches `min_iou`."""
    a, b = find_intersecting_pairs(predictions.detections.boxes, targets.detections.boxes, groups)
    intersection = compute_box_areas(
        clip_boxes(predictions.detections.boxes[a], targets.detections.boxes[b])
    )
    prediction_areas = predictions.areas[a]
    target_areas = targets.areas[b]
    is_crowd = targets.detections.ignore
    if predictions.use_polygons:  # Only where boxes and areas leave a match possible.
        min_intersection = min_iou * np.where(
            is_crowd[b], prediction_areas, np.maximum(prediction_areas, target_areas)
        )
        is_candidate = (
            np.minimum(intersection, np.minimum(prediction_areas, target_areas))
            >= min_intersection - 1e-6
        )
        intersection[~is_candidate] = 0
        intersection[is_candidate] = compute_intersection_areas(
            predictions.detections.polygons[a[is_candidate]],
            targets.detections.polygons[b[is_candidate]],
        )
    # For a crowd, the overlap is the intersection over the prediction's area.
    union = np.where(is_crowd[b], prediction_areas, prediction_areas + target_areas - intersection)
    overlap = intersection / np.maximum(union, 1e-12)
    is_overlapping = overlap >= min(min_iou, 1 - 1e-10)
    return a[is_overlapping], b[is_overlapping], overlap[is_overlapping]
