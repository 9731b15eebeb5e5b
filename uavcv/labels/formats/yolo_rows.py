"""The rows of YOLO label files: boxes, polygons, oriented boxes, scores and track ids."""

import math
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import shapely

from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError
from uavcv.core.oriented_boxes import get_corners
from uavcv.labels.dataset import Dataset
from uavcv.labels.label_files import read_bytes, sample_first_lines
from uavcv.labels.rows import (
    InvalidGeometry,
    LabelRow,
    TruncatedRow,
    build_polygon,
    build_polygon_row,
)

# Boxes may exceed the image bounds, but larger values indicate pixel coordinates.
_MAX_NORMALIZED_COORDINATE = 1.5
_MAX_UNNAMED_CLASSES = 10_000
_SAMPLED_FILE_COUNT = 20
# DOTA's corners are drawn one by one, so opposite edges differ by this fraction of the diagonal.
_MAX_SKEW = 0.2
_ROW = re.compile(r"\d+(?:\.0*)?(?:[\s,;]+-?(?:[01](?:[.,]\d*)?|\.\d+|\d\.\d+e-\d+)){4}")


def has_rows(paths: list[str]) -> bool:
    return any(map(_ROW.match, sample_first_lines(paths)))


def parse_row(
    names: dict[int, str], has_keypoints: bool, is_tracked: bool, line: str
) -> LabelRow | None:
    if not (
        fields := _split_fields(line) if "," in line or "#" in line or ";" in line else line.split()
    ):
        return None
    try:
        class_id, *values = map(float, fields[:5] if has_keypoints else fields)
    except ValueError:
        if re.search(r"\d", line):
            raise
        raise InvalidGeometry("it has no numbers") from None
    label = _get_label(names, class_id)
    record = None
    if is_tracked and len(values) > 4 and len(values) % 2 == 0 and values[-1].is_integer():
        record = {"properties": {"track_id": int(values.pop())}}
    score = values.pop() if len(values) % 2 else math.nan
    if len(values) < 4:
        raise TruncatedRow("it has too few numbers for a box")
    if max(map(abs, values)) > _MAX_NORMALIZED_COORDINATE or (score > 1 and score % 1):
        raise ValueError("its coordinates are not normalized to the image size")
    if len(values) > 4:
        return build_polygon_row(build_polygon(values), label, score=score, record=record)
    x, y, width, height = values
    box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return LabelRow(box, label, score, record=record)


def parse_box_rows(names: dict[int, str], lines: list[bytes]) -> Detections:
    """Parse rows that each have a class and a box, and raise `ValueError` for any other."""
    if len(lines[0].split()) != 5:
        raise ValueError("expected 5 columns")
    table = np.loadtxt(lines, comments=None, ndmin=2, encoding="ascii").reshape(len(lines), 5)
    if not (abs(table[:, 1:]) <= _MAX_NORMALIZED_COORDINATE).all():
        raise ValueError("its coordinates are not normalized to the image size")
    class_ids, rows = np.unique(table[:, 0], return_inverse=True)
    labels = np.array([_get_label(names, class_id) for class_id in class_ids.tolist()], object)
    centers, half_sizes = table[:, 1:3], table[:, 3:] / 2
    boxes = np.hstack([centers - half_sizes, centers + half_sizes])
    return Detections.from_arrays(boxes, labels[rows])


def _get_label(names: dict[int, str], class_id: float) -> str:
    if label := names.get(class_id):  # type: ignore[call-overload]
        return label
    if names or not class_id.is_integer() or not 0 <= class_id < _MAX_UNNAMED_CLASSES:
        raise ValueError(f"class {class_id:g} is not among the dataset's {len(names)} names")
    return str(int(class_id))


def _split_fields(line: str) -> list[str]:
    line = line.partition("#")[0].strip()
    if re.search(r"\d,\d", line) and len(line.split()) > 1:
        line = line.replace(",", ".")  # Fields are space-separated, so these are decimal commas.
    return re.findall(r"[^\s,;]+", line)


def has_scores_and_track_ids(label_paths: list[str]) -> bool:
    """Return whether rows end as `yolo track save_conf` writes them, and not in a vertex.

    The id 1 could be the y of a vertex on the bottom edge, but not in every row of a dataset.
    """
    lines: list[str] = []
    for path in label_paths[:: len(label_paths) // _SAMPLED_FILE_COUNT + 1]:
        with suppress(OSError):  # It is reported when the file is parsed.
            lines += read_bytes(path).decode("utf-8-sig", "replace").splitlines()[:100]
    # A detection that has no id yet ends in its score, so it has an even number of fields.
    rows = [fields for fields in map(_split_fields, lines) if len(fields) % 2 and fields[1:]]
    if not (rows and all(len(row) >= 7 and row[-1].isdecimal() for row in rows)):
        return False
    track_ids = {int(row[-1]) for row in rows}
    is_conclusive = max(track_ids) > 1 or len(rows) >= 10 or max(map(len, rows)) == 7
    return min(track_ids) > 0 and is_conclusive


def extract_track_ids(dataset: Dataset) -> Dataset:
    """Move the last column from the scores to `track_id`, if it has only integers, not all 1."""
    scores = np.concatenate([[], *(sample.objects.scores for sample in dataset.samples)])
    values = scores[has_value := ~np.isnan(scores)]
    if (values == 1).all() or ((values % 1).any() and values.max() <= 1):
        return dataset
    objects = dataset.objects
    if (values % 1).any():
        image = dataset.samples[dataset.image_indices[np.nanargmax(objects.scores)]].image
        raise UavcvError(
            f"{dataset.name}: its rows end in scores, but one of {image} ends in {values.max():g}"
        )
    track_ids = values.astype(int) + (values.min() == 0)  # CVAT counts from 0.
    records = objects.records.copy()
    records[has_value] = [{"properties": {"track_id": value}} for value in track_ids.tolist()]
    objects = replace(objects, scores=np.full(len(objects), np.nan), records=records)
    return dataset.with_objects(objects, np.ones(len(objects), bool))


def mark_oriented_boxes(task: str | None, objects: Detections) -> Detections:
    """Mark YOLO-OBB's rows, which have the same syntax as polygons of four vertices.

    If `task` is unknown, all rows must be quadrilaterals, and most must be parallelograms: a
    rectangle in normalized coordinates is one.
    """
    is_quadrilateral = (shapely.get_num_coordinates(objects.polygons) == 5) & (task != "segment")
    if task != "obb":
        if not (len(objects) and is_quadrilateral.all()):
            return objects
        first, second, third, fourth = get_corners(objects.polygons).swapaxes(0, 1)
        skew, diagonal = (
            np.hypot(*(first + third - second - fourth).T),
            np.hypot(*(first - third).T),
        )
        is_rotated = np.abs(first - second).min(axis=1) > 0
        if not is_rotated.any() or np.mean(skew <= _MAX_SKEW * diagonal) < 0.9:
            return objects
    return replace(objects, is_oriented=is_quadrilateral)
