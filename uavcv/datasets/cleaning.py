"""Repair or removal of invalid, duplicate and out-of-bounds labels, with a change log."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from uavcv.core.boxes import BoolArray, IndexArray, clip_boxes, compute_iou, find_intersecting_pairs
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError
from uavcv.core.forks import map_images
from uavcv.core.polygons import repair_polygons, round_coordinates
from uavcv.imagery.files import is_image, open_image
from uavcv.labels.dataset import Dataset, Sample, Severity

ACTIONS = {
    "missing": "dropped: the image is missing",
    "unreadable": "dropped: the image or its label file cannot be read",
    "invalid": "dropped: the row is not a label",
    "unrecognized": "dropped: the row cannot be parsed",
    "flipped": "repaired: the corners were swapped",
    "crossed": "repaired: the polygon intersected itself",
    "overhang": "repaired: clipped to the image",
    "outside": "dropped: outside the image",
    "flat": "dropped: no area",
    "points": "dropped: too few points",
    "small": "dropped: too small",
    "duplicate": "dropped: a duplicate",
    "size": "repaired: scaled to the resized image",
    "conflict": "kept: another class has the same box",
}
# An overhang below this is a rounding error in the label file, and is not reported.
_ROUNDING_PX = 0.01
_BATCH_SIZE = 50_000


class Change(NamedTuple):
    action: str
    image: str | None
    detail: str


@dataclass(frozen=True)
class CleaningRules:
    min_points: int = 0
    min_area_px: float = 0.0
    duplicate_iou: float = 0.95


PAPER_RULES = CleaningRules(min_points=5, min_area_px=15_000)
"""The thresholds of the YOLO-C3 paper, whose objects are large fields and groves."""


def check_labels_parsed(dataset: Dataset) -> None:
    """Fail if a copy of `dataset` would lack labels that may be valid."""
    dataset.raise_for_defects()
    faults = [
        fault
        for sample in dataset.samples
        for fault in sample.label_errors
        if fault.error_type == "unrecognized"
    ]
    if faults:
        suffix = f" (and {len(faults) - 1} more, which uavcv stats lists)" if faults[1:] else ""
        raise UavcvError(f"{faults[0].location}: {faults[0].message}{suffix}; nothing was written")
    for sample in dataset.samples:
        if sample.error and not _is_image_damaged_or_missing(sample.image):
            raise UavcvError(f"{sample.error}; nothing was written")
    for defect in dataset.defects:
        if defect.severity is Severity.UNSUPPORTED:
            raise UavcvError(f"{defect.message}, so a cleaned copy would lack them")


def _is_image_damaged_or_missing(image: str | None) -> bool:
    """Return False for an image in an unsupported format, which is neither."""
    if image is None or not Path(image).is_file():
        return image is not None
    try:
        with open_image(Path(image)) as opened:
            opened.check_complete()
    except UavcvError:
        return is_image(image)
    return False


def check_splits_remain(dataset: Dataset, remaining: Dataset, changes: list[Change]) -> None:
    """Fail if no image of a split can be read, which indicates a wrong path rather than damage."""
    remaining_splits = {sample.split for sample in remaining.samples}
    details = {change.image: change.detail for change in changes}
    for sample in dataset.samples:
        if sample.split not in remaining_splits:
            scope = f" of {sample.split}" if sample.split else ""
            raise UavcvError(
                f"{details[sample.image]}; no other image{scope} can be read either,"
                " so check --images"
            )


def drop_unreadable_images(
    dataset: Dataset, jobs: int = 1, decoded_images: Container[str | None] = ()
) -> tuple[Dataset, list[Change]]:
    """Drop samples whose image is missing or unreadable. Pixels are not decoded.

    `decoded_images` are known to be readable, and are not opened again.
    """

    def check_sample(sample: Sample) -> Change | None:
        path = Path(str(sample.image))
        try:
            if sample.error:
                raise UavcvError(sample.error)
            if sample.image not in decoded_images:
                with open_image(path) as image:
                    image.check_complete()
        except UavcvError as error:
            return Change("unreadable" if path.is_file() else "missing", sample.image, str(error))
        return None

    faults = list(map_images(check_sample, dataset.samples, jobs))
    readable = [
        sample for sample, change in zip(dataset.samples, faults, strict=True) if not change
    ]
    changes = [Change("missing", None, f"{path}: has no image") for path in dataset.orphan_labels]
    return replace(dataset, samples=readable, declared_classes=dataset.classes), changes + list(
        filter(None, faults)
    )


def clean_dataset(dataset: Dataset, rules: CleaningRules) -> tuple[Dataset, list[Change]]:
    """Return the cleaned dataset and its changes. `dataset` must come from a lenient reader."""
    changes = [
        Change(fault.error_type, sample.image, f"{fault.location}: {fault.message}")
        for sample in dataset.samples
        for fault in sample.label_errors
    ]
    original, image_indices = dataset.objects, dataset.image_indices
    keep = np.ones(len(original), bool)

    def record_changes(action: str, rows: BoolArray) -> None:
        for row in np.flatnonzero(rows & keep):
            image = dataset.samples[image_indices[row]].image
            box = original.boxes[row].round(1).tolist()
            changes.append(Change(action, image, f"{image}: {original.labels[row]} at {box}"))
        if ACTIONS[action].startswith("dropped"):
            keep[rows] = False

    is_self_intersecting = original.has_polygon & ~shapely.is_valid(original.polygons)
    detections = original.with_geometry(
        original.boxes, round_coordinates(repair_polygons(original.polygons)), is_self_intersecting
    )
    record_changes("flat", (detections.geometry_areas <= 0) & ~detections.is_point)
    record_changes("crossed", is_self_intersecting)
    detections, unclipped = _clip_to_images(detections, dataset), detections
    record_changes("outside", (detections.geometry_areas <= 0) & ~detections.is_point)
    record_changes(
        "overhang", np.abs(detections.boxes - unclipped.boxes).max(axis=1) > _ROUNDING_PX
    )
    if rules.min_points:
        record_changes(
            "points",
            original.has_polygon
            & ~original.is_oriented
            & (_count_vertices(original) < rules.min_points)
            & ~detections.ignore,
        )
    is_small = (detections.areas_px < rules.min_area_px) & ~detections.is_point
    record_changes("small", is_small & ~detections.ignore)
    class_ids = np.unique([label.casefold() for label in detections.labels], return_inverse=True)[1]
    duplicate_pairs = list(
        _find_duplicate_pairs(detections, image_indices, keep, rules.duplicate_iou)
    )
    for action, needs_same_class in (("duplicate", True), ("conflict", False)):
        rows = np.zeros(len(detections), bool)
        for first, second in duplicate_pairs:
            is_same_class = (
                class_ids[first] == class_ids[second]
                and detections.ignore[first] == detections.ignore[second]
            )
            rows[second] |= is_same_class == needs_same_class and keep[first] and not rows[first]
        record_changes(action, rows)
    cleaned = dataset.with_objects(detections, keep)
    samples = [sample for sample in cleaned.samples if not _is_false_negative(sample)]
    return replace(cleaned, samples=samples), changes


def _is_false_negative(sample: Sample) -> bool:
    """Return whether an image has no objects only because its rows could not be parsed."""
    return not len(sample.objects) and any(
        fault.error_type == "unrecognized" for fault in sample.label_errors
    )


def _count_vertices(detections: Detections) -> IndexArray:
    """Count each polygon's vertices, excluding the point that closes each ring."""
    ring_counts = shapely.get_num_geometries(detections.polygons)
    return shapely.get_num_coordinates(detections.polygons) - ring_counts


def _clip_to_images(detections: Detections, dataset: Dataset) -> Detections:
    counts = [len(sample.objects) for sample in dataset.samples]
    image_bounds = np.array(
        [(0, 0, *(sample.size or (np.inf, np.inf))) for sample in dataset.samples], float
    ).reshape(-1, 4)
    image_indices = dataset.image_indices
    bounds = np.nan_to_num(shapely.bounds(detections.polygons)).reshape(-1, 4)
    crosses = (clip_boxes(detections.boxes, image_bounds[image_indices]) != detections.boxes) | (
        clip_boxes(bounds, image_bounds[image_indices]) != bounds
    )
    affected_indices = set(image_indices[crosses.any(axis=1)].tolist())
    parts = enumerate(detections.split(counts))
    return Detections.concatenate(
        [
            part.clip(image_bounds[index].tolist()) if index in affected_indices else part
            for index, part in parts
        ]
    )


def _find_duplicate_pairs(
    detections: Detections, image_indices: IndexArray, keep: BoolArray, min_iou: float
) -> Iterator[tuple[int, int]]:
    """Yield row pairs with IoU >= `min_iou`, ordered by score, then polygon first, then row."""
    rows = np.flatnonzero(keep)
    rows = rows[
        np.lexsort(
            (
                ~detections.has_polygon[rows],
                -np.nan_to_num(detections.scores[rows]),
                image_indices[rows],
            )
        )
    ]
    stops = np.unique(
        np.append(
            np.searchsorted(image_indices[rows], image_indices[rows][::_BATCH_SIZE]), len(rows)
        )
    )
    for start, stop in pairwise(stops):
        batch = rows[start:stop]
        a, b = find_intersecting_pairs(
            detections.boxes[batch],
            detections.boxes[batch],
            (image_indices[batch] - image_indices[batch[0]],) * 2,
        )
        order = np.lexsort((b, a))
        a, b = (batch[side[order][a[order] < b[order]]] for side in (a, b))
        is_near = compute_iou(detections.boxes[a], detections.boxes[b]) >= min_iou - 1e-9
        is_near |= (detections.boxes[a] == detections.boxes[b]).all(axis=1)  # Points have no IoU.
        for first, second in zip(a[is_near].tolist(), b[is_near].tolist(), strict=True):
            first_polygon, second_polygon = detections.polygons[[first, second]]
            if (
                not (first_polygon and second_polygon)
                or (first_polygon & second_polygon).area
                >= (min_iou - 1e-9) * (first_polygon | second_polygon).area
            ):
                yield first, second
