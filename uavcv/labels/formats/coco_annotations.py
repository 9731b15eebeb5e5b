"""Parsing of COCO annotations, of a dataset or of a results list."""

import math
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import shapely

from uavcv.core import polygons
from uavcv.core.boxes import FloatArray
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections, Feature
from uavcv.core.polygons import Geometry
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.formats import rle
from uavcv.labels.formats.coco_documents import (
    Json,
    normalize_id,
)
from uavcv.labels.rows import LabelRow, apply_corners, pop_rotation, to_corners
from uavcv.labels.scores import find_score_key

REGION_KEY = "ignored_region"
STANDARD_KEYS = frozenset(
    ("id", "image_id", "category_id", "bbox", "area", "segmentation", "iscrowd")
)
STANDARD_KEYS |= {"ignore", "score", "keypoints", "num_keypoints", "category_name", REGION_KEY}
STANDARD_KEYS |= {"bbox_mode", "file_name"}
_ORIENTED_KEYS = ("oriented_box", "poly", "rbox")
"""uavcv's corners; Ultralytics' corners, and its center, size and angle."""
_XYXY_BBOX_MODES = (0, "XYXY_ABS", "BoxMode.XYXY_ABS")
_XYWHA_BBOX_MODES = (4, "XYWHA_ABS", "BoxMode.XYWHA_ABS")
"""Detectron2's `bbox_mode` for two corners, and for an angle in counterclockwise degrees."""


class _PlainAnnotation(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A box with at most one ring, and no extension but CVAT's `attributes`."""

    image_id: int
    category_id: int
    bbox: tuple[float, float, float, float]
    id: Any = None
    area: float = math.nan
    score: float = math.nan
    iscrowd: int = 0
    ignore: int = 0
    segmentation: list[list[float]] | None = None
    attributes: msgspec.Raw = msgspec.Raw()


class AnnotationParser:
    """Parses the annotations of one file, given the class name of each category id."""

    def __init__(self, builder: DatasetBuilder, names: dict[Any, str]) -> None:
        self.builder, self.names = builder, names
        self._ids_by_name = {name: key for key, name in names.items()}
        self.used_ids: set[Any] = set()
        self._regions: set[Any] = set()

    def parse_columns(self, text: bytes) -> tuple[list[int], Detections]:
        """Return the image ids and the objects of a list of `_PlainAnnotation`, or raise."""
        rows = msgspec.json.decode(text, type=list[_PlainAnnotation])
        boxes = np.fromiter(chain.from_iterable([row.bbox for row in rows]), float).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        shapes = np.full(len(rows), None)
        if rings := {index: row.segmentation for index, row in enumerate(rows) if row.segmentation}:
            shapes[list(rings)] = polygons.from_rings([ring for (ring,) in rings.values()])
        texts = [bytes(row.attributes) for row in rows]
        rows_by_text = dict(zip(texts, rows, strict=True))
        records = {text: self._parse_attributes(row) for text, row in rows_by_text.items() if text}
        objects = Detections.from_arrays(
            boxes,
            [self.names[row.category_id] for row in rows],
            scores=[row.score for row in rows],
            ignore=[row.iscrowd or row.ignore for row in rows],
            polygons=shapes,
            records=list(map(records.get, texts)),
            annotated_areas=[row.area or math.nan for row in rows],
        )
        self.used_ids.update(row.category_id for row in rows)
        return [row.image_id for row in rows], objects

    def _parse_attributes(self, annotation: _PlainAnnotation) -> Feature | None:
        """Return the record for `annotation.attributes`, and raise if they have a rotation."""
        attributes = msgspec.json.decode(annotation.attributes)
        if not isinstance(attributes, dict) or attributes.get("rotation"):
            raise ValueError("expected the attributes of an axis-aligned box")
        keys = {"category_id": annotation.category_id, "bbox": annotation.bbox}
        row = self.parse_annotation(keys | {"attributes": attributes})
        return row.record if row else None

    def parse_annotation(self, annotation: Json) -> LabelRow | None:
        key = annotation["category_id"]
        if key not in self.names and (key := normalize_id(key)) not in self.names:
            if key not in self._ids_by_name:
                raise ValueError(f"its category, {key}, is not listed")
            key = self._ids_by_name[key]
        self.used_ids.add(key)
        label = self.names[key]
        if REGION_KEY in annotation:  # A region is repeated for each class.
            if (region := (annotation["image_id"], annotation[REGION_KEY])) in self._regions:
                return None
            label = IGNORE_REGION_LABEL
            self._regions.add(region)
        segmentation = annotation.get("segmentation")
        polygon = _parse_segmentation(segmentation) if segmentation else None
        bbox, keypoints = annotation.get("bbox") or (), annotation.get("keypoints") or []
        point = tuple(map(float, keypoints[:2])) if len(keypoints) == 3 and keypoints[2] else ()
        corners = _parse_rotated_bbox(annotation, polygon) if len(bbox) == 5 else None
        box = (
            _parse_bbox(annotation) if len(bbox) == 4 else polygon.bounds if polygon else point * 2
        )
        is_crowd = bool(int(annotation.get("iscrowd") or annotation.get("ignore") or 0))
        score, record = annotation.get("score"), None
        if not STANDARD_KEYS.issuperset(annotation):
            properties = {k: v for k, v in annotation.items() if k not in STANDARD_KEYS}
            keys = [key for key in _ORIENTED_KEYS if isinstance(properties.get(key), list)]
            if values := [properties.pop(key) for key in keys]:
                corners = to_corners(values[0]) if keys == ["rbox"] else values[0]
            if isinstance(attributes := properties.get("attributes"), dict):
                if box and not polygon and corners is None:
                    corners = pop_rotation(box, attributes)
                if "occluded" in attributes and isinstance(segmentation, dict):
                    is_crowd = bool(attributes.get("is_crowd"))  # CVAT sets iscrowd for any mask.
                if isinstance(attributes.get("track_id"), int):  # CVAT counts from 0.
                    properties["track_id"] = attributes.pop("track_id") + 1
            if score is None and (score_key := find_score_key(properties)):
                score = properties.pop(score_key)
            record = self.builder.get_shared_record(properties)
        score, area = math.nan if score is None else float(score), annotation.get("area")
        row = LabelRow(box, label, score, is_crowd, polygon, float(area or math.nan), record)
        row = row._replace(point=point) if point else row
        if corners is not None:
            return apply_corners(row, corners)
        if not box or len(bbox) not in (0, 4):
            raise ValueError("its bbox is not four numbers, or five for an oriented box")
        return row


def _parse_bbox(annotation: Json) -> tuple[float, float, float, float]:
    x, y, width, height = map(float, annotation["bbox"])
    if annotation.get("bbox_mode") in _XYXY_BBOX_MODES:
        return x, y, width, height
    return x, y, x + width, y + height


def _parse_rotated_bbox(annotation: Json, polygon: Geometry) -> FloatArray:
    """Return the corners for a bbox of five numbers: a center, a size and an angle.

    Tools disagree on the origin and on the angle, so a quadrilateral `polygon` takes precedence.
    """
    if shapely.get_num_coordinates(polygon) == 5:
        return shapely.get_coordinates(polygon)[:4]
    *cxcywh, angle = map(float, annotation["bbox"])
    if annotation.get("bbox_mode") in _XYWHA_BBOX_MODES:
        return to_corners((*cxcywh, -math.radians(angle)))
    if abs(angle) > round(math.tau, 1):
        raise ValueError(
            f"its bbox has the angle {angle:g}, expected clockwise radians,"
            ' or Detectron2\'s counterclockwise degrees with "bbox_mode": 4'
        )
    return to_corners((*cxcywh, angle))


def _parse_segmentation(segmentation: Any) -> Geometry:
    if isinstance(segmentation, dict):
        return rle.decode_rle(segmentation)
    rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
    # Box-only exporters write degenerate rings here.
    parts = [polygons.from_ring(ring) for ring in rings if len(ring) > 4]
    return polygons.from_parts(shapely.get_parts(parts)) if parts else None
