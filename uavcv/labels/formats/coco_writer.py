"""Writes COCO, with one JSON file per split."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import orjson
import shapely

from uavcv.core import polygons
from uavcv.core.boxes import FloatArray, get_box_sizes
from uavcv.core.class_names import deduplicate_names
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.core.polygons import Geometry
from uavcv.labels import legend
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles, iter_item_rows
from uavcv.labels.formats import rle
from uavcv.labels.formats.coco_annotations import REGION_KEY, STANDARD_KEYS
from uavcv.labels.formats.coco_documents import Json
from uavcv.labels.layout import LABELS_ONLY_MARKER

CAPABILITIES = frozenset(("outlines", "points", "ignore", "regions", "scores", "attributes"))
_ANNOTATION_FILE = "_annotations.coco.json"


def get_image_path(item: ExportItem) -> str:
    return item.split_prefix + item.name


def write_dataset(export: DatasetExport) -> OutputFiles:
    for split, items in export.group_by_split().items():
        yield split + _ANNOTATION_FILE, serialize_document(export, items)


def serialize_document(
    export: DatasetExport,
    items: list[ExportItem],
    image_extras: list[Json] | None = None,
    has_images: bool = False,
) -> Iterator[bytes]:
    """Yield one COCO file as chunks of JSON. `image_extras` has additional keys per image."""
    categories = _build_categories(export.dataset)
    images = []
    for image_id, (sample, name, _) in enumerate(items, 1):
        width, height = sample.size or (0, 0)
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
    for image, keys in zip(images, image_extras or (), strict=False):
        image.update(keys)
    header = {
        "info": {"description": LABELS_ONLY_MARKER} if image_extras and not has_images else {},
        "licenses": [],
        "categories": categories,
        "images": images,
    }
    yield orjson.dumps(header)[:-1] + b',"annotations":['
    ids, separator = count(1), b"\n"
    has_regions = (export.dataset.objects.labels == IGNORE_REGION_LABEL).any()
    for image_id, (_, rows) in enumerate(
        iter_item_rows(items, partial(_build_annotations, export, categories)), 1
    ):
        if has_regions:
            rows = _expand_ignored_regions(rows, categories)
        for row in rows:
            row["id"], row["image_id"] = next(ids), image_id
        if rows:
            yield separator + orjson.dumps(rows)[1:-1]
            separator = b",\n"
    yield b"\n]}\n"


def _build_categories(dataset: Dataset) -> list[Json]:
    """Build the categories, preserving COCO ids. Crowd-only categories are marked `ignore`."""
    ids_by_name = {
        name.casefold(): key for key, name in dataset.category_ids.items() if type(key) is int
    }
    new_ids = count(max(ids_by_name.values(), default=0) + 1)
    names = deduplicate_names(
        [*dataset.classes, *sorted(set(dataset.objects.labels) - {IGNORE_REGION_LABEL})]
    )
    categories = []
    has_points = not np.isnan(dataset.objects.points).all()
    for index, name in enumerate(names):
        key = ids_by_name[name.casefold()] if name.casefold() in ids_by_name else next(new_ids)
        categories.append({"id": key, "name": name, "supercategory": "none"})
        if has_points:
            categories[-1] |= {"keypoints": ["point"], "skeleton": []}
        if name in dataset.colors:
            categories[-1]["color"] = legend.to_hex(dataset.colors[name])
        if index >= len(dataset.classes):
            categories[-1]["ignore"] = 1
    return categories


def _build_annotations(
    export: DatasetExport, categories: list[Json], objects: Detections, image_bounds: FloatArray
) -> list[Json]:
    keys = np.array([*(category["id"] for category in categories), 0])
    columns = (
        keys[objects.get_class_ids([category["name"] for category in categories])],
        np.hstack([objects.boxes[:, :2], get_box_sizes(objects.boxes)]).round(6),
        objects.areas_px.round(6),
        objects.ignore.astype(int),
    )
    rows = [
        {
            "id": 0,
            "image_id": 0,
            "category_id": key,
            "bbox": box,
            "area": area,
            "iscrowd": crowd,
            "segmentation": (),
        }
        for key, box, area, crowd in zip(*(column.tolist() for column in columns), strict=True)
    ]
    if export.has_polygons:
        is_plain = polygons.has_single_ring(objects.polygons) & ~objects.ignore
        rings = polygons.to_flat_rings(objects.polygons[is_plain])
        for index, ring in zip(np.flatnonzero(is_plain).tolist(), rings, strict=True):
            rows[index]["segmentation"] = [ring]
        for index in np.flatnonzero(objects.polygons.astype(bool) & ~is_plain).tolist():
            rows[index]["segmentation"] = _encode_segmentation(
                export, objects.polygons[index], image_bounds[index], objects.ignore[index]
            )
    corners = objects[objects.is_oriented].oriented_boxes.tolist()
    for index, oriented_box in zip(
        np.flatnonzero(objects.is_oriented).tolist(), corners, strict=True
    ):
        rows[index]["oriented_box"] = oriented_box
    for index in np.flatnonzero(~np.isnan(objects.points[:, 0])).tolist():
        rows[index] |= {"keypoints": [*objects.points[index].tolist(), 2], "num_keypoints": 1}
    for index in np.flatnonzero(~np.isnan(objects.scores)).tolist():
        rows[index]["score"] = float(objects.scores[index])
    for index in np.flatnonzero(objects.labels == IGNORE_REGION_LABEL).tolist():
        rows[index][REGION_KEY] = 0
    record_indices = np.flatnonzero(objects.records.astype(bool))
    for index, attributes in zip(
        record_indices.tolist(), objects[record_indices].attributes, strict=True
    ):
        rows[index].update({k: v for k, v in (attributes or {}).items() if k not in STANDARD_KEYS})
    return rows


def _encode_segmentation(
    export: DatasetExport, shape: Geometry, bounds: FloatArray, is_crowd: bool
) -> Any:
    """Encode a shape as RLE if COCO requires it and it is exact, and otherwise as polygons."""
    if is_crowd or polygons.has_holes(shape):
        if np.isfinite(bounds).all() and polygons.is_pixel_aligned(shape, bounds):
            return rle.encode_rle(shape, int(bounds[2]), int(bounds[3]), compressed=not is_crowd)
        export.losses["holes"] += polygons.has_holes(shape)
    return [polygons.to_ring(part).ravel().tolist() for part in shapely.get_parts(shape)]


def _expand_ignored_regions(rows: list[Json], categories: list[Json]) -> list[Json]:
    """Replace each ignored region with a crowd of every class, which COCO evaluation ignores."""
    keys = [category["id"] for category in categories if "ignore" not in category]
    return [
        copy
        for index, row in enumerate(rows, 1)
        for copy in (
            [row | {"category_id": key, REGION_KEY: index} for key in keys]
            if REGION_KEY in row
            else [row]
        )
    ]
