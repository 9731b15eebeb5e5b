"""Conversion between samples and object records, which are GeoJSON Features."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray
from uavcv.core.detections import Detections, Feature
from uavcv.core.oriented_boxes import get_corner_bounds, to_quadrilaterals
from uavcv.core.polygons import from_coordinates
from uavcv.labels.dataset import Sample
from uavcv.labels.features import build_features
from uavcv.labels.scores import find_score_key

DEFAULT_LABEL = "object"
HAS_SUCCESSOR = "_has_successor"
"""A key of `Sample.metadata` that is never written: the stream continues after this image."""

_LABEL_KEYS = ("label", "class", "class_name", "classname", "category", "species")
_NO_BOX = [math.nan] * 4


def to_metadata_feature(sample: Sample) -> Feature:
    split = {"split": sample.split} if sample.split else {}
    properties = {**sample.metadata, **split}
    properties.pop(HAS_SUCCESSOR, None)
    return {"type": "Feature", "geometry": None, "properties": properties}


def to_features(sample: Sample, with_split: bool = False) -> Iterator[Feature]:
    """Yield a record for each object, with a geometry if the sample is georeferenced."""
    split = sample.split if with_split else None
    return build_features(sample.objects, sample.image, sample.georef, split)


def from_features(features: Sequence[Feature]) -> Detections:
    records = [feature["properties"] for feature in features]
    boxes = [record.get("box") or _NO_BOX for record in records]
    if any(not isinstance(box, list) or len(box) != 4 for box in boxes):
        raise ValueError("a box is not a list of four numbers")
    stated_areas = (record.get("area_px") for record in records)
    objects = Detections.from_arrays(
        boxes,
        [_find_label(record) for record in records],
        scores=np.array(list(map(_parse_score, records)), np.float64),
        ignore=[record.get("ignore") in (True, 1) for record in records],
        polygons=[from_coordinates(r["outline"]) if r.get("outline") else None for r in records],
        annotated_areas=[
            area if isinstance(area, int | float) else math.nan for area in stated_areas
        ],
        records=features,
    )
    return _add_points(_add_oriented_boxes(objects, records), records)


def _add_oriented_boxes(objects: Detections, records: list[dict[str, Any]]) -> Detections:
    """Apply each `oriented_box`, unless its record has an `outline` of another shape."""
    rows = [row for row, record in enumerate(records) if record.get("oriented_box")]
    if not rows:
        return objects
    corners = _parse_coordinates([records[row]["oriented_box"] for row in rows], (4, 2))
    quadrilaterals = to_quadrilaterals(corners)
    boxes, polygons, is_oriented = objects.boxes, objects.polygons, np.zeros(len(objects), bool)
    is_oriented[rows] = shapely.is_missing(polygons[rows]) | shapely.equals_exact(
        polygons[rows], quadrilaterals, 0.01, normalize=True
    )
    polygons[is_oriented] = quadrilaterals[is_oriented[rows]]
    boxes[is_oriented] = get_corner_bounds(corners[is_oriented[rows]])
    return replace(objects, boxes=boxes, polygons=polygons, is_oriented=is_oriented)


def _add_points(objects: Detections, records: list[dict[str, Any]]) -> Detections:
    rows = [row for row, record in enumerate(records) if isinstance(record.get("point"), list)]
    if not rows:
        return objects
    points = objects.points.copy()
    points[rows] = _parse_coordinates([records[row]["point"] for row in rows], (2,))
    boxes = np.where(np.isnan(objects.boxes), np.tile(points, 2), objects.boxes)
    return replace(objects, boxes=boxes, points=points)


def _parse_coordinates(values: list[Any], shape: tuple[int, ...]) -> FloatArray:
    with suppress(TypeError, ValueError):
        array = np.array(values).astype(np.float64, casting="same_kind")
        if array.shape[1:] == shape and np.isfinite(array).all():
            return array
    raise ValueError(
        "a point is not [x, y]" if shape == (2,) else "an oriented_box is not four [x, y] corners"
    )


def drop_geometry(sample: Sample) -> Sample:
    """Return a copy whose records keep only their attributes, to reduce memory use."""
    records = [
        {"properties": attributes} if attributes else None
        for attributes in sample.objects.attributes
    ]
    return replace(sample, objects=replace(sample.objects, records=np.array(records, object)))


def _parse_score(record: dict[str, Any]) -> Any:
    """Return the score. A zone may have an unrelated text attribute named `score`."""
    if (score := record.get("score")) is None:
        return record[key] if (key := find_score_key(record)) else None
    if isinstance(score, str) and "box" not in record:
        with suppress(ValueError):
            return float(score)
        return None
    return score


def _find_label(record: dict[str, Any]) -> str:
    if (label := record.get("label")) in (None, ""):
        lowercase_properties = {
            key.lower(): value for key, value in record.items() if value not in (None, "")
        }
        label = next(
            (lowercase_properties[key] for key in _LABEL_KEYS if key in lowercase_properties),
            DEFAULT_LABEL,
        )
    return to_label(label)


def to_label(value: Any) -> str:
    """Convert a value to a label. A GIS stores integers as floats in columns with nulls."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
