"""LabelMe: one JSON file per image. Shapes with equal class and `group_id` are one object."""

import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import shapely

from uavcv.core import polygons
from uavcv.core.boxes import FloatArray
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.core.polygons import Geometry
from uavcv.labels import legend
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles, iter_item_rows
from uavcv.labels.extraction import extract_embedded_image
from uavcv.labels.formats import rle
from uavcv.labels.label_files import read_bytes, read_file_head
from uavcv.labels.layout import DatasetLayout, get_basename
from uavcv.labels.rows import (
    LabelRow,
    UnsupportedShape,
    build_oriented_row,
    build_point_row,
    build_polygon,
    build_polygon_row,
)

Json = dict[str, Any]

CAPABILITIES = frozenset(("outlines", "points", "ignore", "regions", "scores", "attributes"))
_RESERVED_KEYS = frozenset(
    ("label", "points", "group_id", "shape_type", "flags", "mask", "score", "oriented")
)
_SIGNATURE = re.compile(rb'"(?:shapes|imageData)"\s*:')
_ORIENTED_SHAPES = ("rotation", "oriented_rectangle")
"""X-AnyLabeling's name and LabelMe's."""
_SINGLE_SHAPES = ("rectangle", "point", *_ORIENTED_SHAPES)
"""The shape types that are never a part of an object."""
_IGNORE_FLAGS = ("ignore", "difficult", "iscrowd")


def is_format(layout: DatasetLayout) -> bool:
    return any(_SIGNATURE.search(read_file_head(path)) for path in layout.list_files(".json"))


def read_dataset(layout: DatasetLayout) -> Dataset:
    builder = DatasetBuilder(layout, "shape")
    # A truncated file may lack the signature, and its image must not be read as a negative.
    paths = layout.list_files(".json")
    builder.read_parallel(
        [p for p in paths if layout.find_image(p, p) or _SIGNATURE.search(read_file_head(p))],
        _read_file,
    )
    builder.add_negatives()
    return builder.build_dataset("labelme")


def _read_file(builder: DatasetBuilder, path: str) -> None:
    with builder.capture_file_errors(path, "LabelMe"):
        layout = builder.layout
        document = orjson.loads(read_bytes(path).decode("utf-8-sig"))
        shapes = document["shapes"]
        stated_path = document.get("imagePath") or f"{path[:-5]}.jpg"
        sibling_path = path[:-5] + stated_path[stated_path.rfind(".") :]
        image = layout.find_image(path, sibling_path) or layout.resolve_image(path, stated_path)
        if document.get("imageData") and not Path(image).is_file():
            image = extract_embedded_image(path, document["imageData"])
        size = int(document.get("imageWidth") or 0), int(document.get("imageHeight") or 0)
        entry = builder.add_image(path, image, layout.infer_split(path), size)
        builder.add_rows(entry, _group_shapes(shapes), partial(_parse_object, builder))


def _group_shapes(shapes: list[Json]) -> list[tuple[int, list[Json]]]:
    groups: dict[Any, list[Json]] = defaultdict(list)
    first_indices: dict[Any, int] = {}
    for index, shape in enumerate(shapes, 1):
        is_part = (
            shape.get("group_id") is not None and shape.get("shape_type") not in _SINGLE_SHAPES
        )
        key = (shape.get("label"), shape["group_id"]) if is_part else index
        groups[key].append(shape)
        first_indices.setdefault(key, index)
    return [(first_indices[key], group) for key, group in groups.items()]


def _parse_object(builder: DatasetBuilder, shapes: list[Json]) -> LabelRow:
    first = shapes[0]
    if not (label := str(first["label"] or "").strip()):
        raise ValueError("it has no label")
    attributes = {
        **(first.get("flags") or {}),
        **{k: v for k, v in first.items() if k not in _RESERVED_KEYS},
    }
    is_ignored = (
        sum(bool(attributes.pop(name, False)) for name in _IGNORE_FLAGS) > 0
        or label == IGNORE_REGION_LABEL
    )
    fields: Json = {
        "score": math.nan if first.get("score") is None else float(first["score"]),
        "ignore": is_ignored,
        "record": builder.get_shared_record(
            {k: v for k, v in attributes.items() if v not in (None, "", {}, [])}
        ),
    }
    if first.get("shape_type") == "rectangle":  # Its corners are in drawing order, not sorted.
        points = _parse_points(first)
        return LabelRow((*points.min(axis=0), *points.max(axis=0)), label, **fields)
    if first.get("shape_type") == "point":
        (point,) = _parse_points(first).tolist()
        return build_point_row(point[0], point[1], label, **fields)
    is_marked = first.get("oriented") is True and len(first["points"]) == 4
    if is_marked or first.get("shape_type") in _ORIENTED_SHAPES:
        return build_oriented_row(_parse_points(first), label, **fields)
    parts = shapely.get_parts([_parse_polygon(shape) for shape in shapes])
    return build_polygon_row(polygons.from_parts(parts), label, **fields)


def _parse_points(shape: Json) -> FloatArray:
    if (points := np.array(shape["points"], np.float64)).ndim != 2 or points.shape[1] != 2:
        raise ValueError("its points are not pairs of numbers")
    return points


def _parse_polygon(shape: Json) -> Geometry:
    points = _parse_points(shape)
    shape_type = shape.get("shape_type") or "polygon"
    if shape.get("shape_type") == "polygon":
        return build_polygon(points)
    if shape_type == "polygon":
        return polygons.from_ring(points)
    if shape_type == "circle":
        return polygons.round_coordinates(
            shapely.Point(points[0]).buffer(math.dist(*points), quad_segs=8)
        )
    if shape_type in ("points", "line", "linestrip"):
        raise UnsupportedShape(
            "point" if "point" in shape_type else "line", str(shape["label"]).strip()
        )
    if shape_type != "mask":
        raise ValueError(f"the shape_type '{shape_type}' is not supported")
    return rle.decode_png(shape["mask"], *points.min(axis=0).astype(int).tolist())


def get_image_path(item: ExportItem) -> str:
    return item.split_prefix + item.name


def write_dataset(export: DatasetExport) -> OutputFiles:
    for item, objects in iter_item_rows(export.items, partial(_build_shapes, export)):
        shapes = [
            shape | {"group_id": group_id} if len(parts) > 1 else shape
            for group_id, parts in enumerate(objects, 1)
            for shape in parts
        ]
        width, height = item.sample.size or (None, None)
        document: Json = {
            "version": "5.5.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": get_basename(item.name),
        }
        document |= {"imageData": None, "imageHeight": height, "imageWidth": width}
        yield f"{item.split_prefix}{item.stem}.json", orjson.dumps(document) + b"\n"
    yield from legend.serialize_class_list(export.dataset)


def _build_shapes(
    export: DatasetExport, objects: Detections, image_bounds: FloatArray
) -> list[list[Json]]:
    """Return the list of LabelMe shapes of each object."""
    rows = []
    corners = objects.boxes.reshape(-1, 2, 2).tolist()
    scores = objects.scores.tolist()
    columns = (
        objects.labels,
        corners,
        objects.polygons,
        objects.ignore,
        scores,
        objects.attributes,
        objects.is_point,
        objects.is_oriented,
    )
    for label, box, polygon, ignore, score, attributes, is_point, is_oriented in zip(
        *columns, strict=True
    ):
        shape = {"label": label, "points": box, "group_id": None, "shape_type": "rectangle"}
        shape["flags"] = {"ignore": True} if ignore else {}
        shape |= {
            name: value for name, value in (attributes or {}).items() if name not in _RESERVED_KEYS
        }
        shape |= {} if math.isnan(score) else {"score": score}
        if polygon is None:
            rows.append([shape | {"points": box[:1], "shape_type": "point"} if is_point else shape])
            continue
        shape |= {"oriented": True} if is_oriented else {}  # LabelMe 5.5 has no such shape type.
        export.losses["holes"] += polygons.has_holes(polygon)
        rings = (polygons.to_ring(part).tolist() for part in shapely.get_parts(polygon))
        rows.append([shape | {"points": ring, "shape_type": "polygon"} for ring in rings])
    return rows
