"""Reading of Label Studio's tasks, whose regions have coordinates in percent."""

import math
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import shapely
from shapely import affinity

from uavcv.core import polygons
from uavcv.core.errors import format_names, warn, wrap_read_errors
from uavcv.imagery.files import is_image
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset
from uavcv.labels.formats import rle
from uavcv.labels.formats.labelstudio_tasks import Json, is_export, load_tasks
from uavcv.labels.layout import DatasetLayout, get_basename, parse_split_name
from uavcv.labels.records import DEFAULT_LABEL
from uavcv.labels.rows import (
    LabelRow,
    UnsupportedShape,
    build_oriented_row,
    build_point_row,
    build_polygon,
    build_polygon_row,
)
from uavcv.labels.tables import TEXT_SUFFIXES

_SHAPE_KEYS = frozenset(("x", "points", "vertices", "rle", "imageDataURL"))
_AXES = (("x", "width"), ("y", "height"))
_ATTRIBUTE_KEYS = frozenset(("choices", "text", "number", "rating", "taxonomy"))


def _list_label_files(layout: DatasetLayout) -> list[str]:
    return list(filter(is_export, layout.list_files(".json", *TEXT_SUFFIXES)))


def is_format(layout: DatasetLayout) -> bool:
    return bool(_list_label_files(layout))


def read_dataset(layout: DatasetLayout) -> Dataset:
    builder, unlabeled_images = DatasetBuilder(layout, "region"), []
    for path, task in load_tasks(_list_label_files(layout)):
        with wrap_read_errors(path, "a Label Studio export"):
            image = _resolve_image(layout, path, task["data"])
            if (results := _select_results(task)) is None:
                unlabeled_images.append(image)
                continue
            sized = next((result for result in results if "original_width" in result), None)
            size = _get_size(sized) if sized else None
            split = parse_split_name(str(task["data"].get("split")))
            split = split or layout.infer_split(path, by_file_name=True)
            entry = builder.add_image(path, image, split, size)
            builder.add_rows(entry, _merge_regions(results), partial(_parse_region, builder))
    if unlabeled_images:
        warn(
            f"{layout.path}: tasks that were skipped or never labeled are omitted:"
            f" {format_names(unlabeled_images)}"
        )
    return builder.build_dataset("labelstudio")


def _select_results(task: Json) -> list[Json] | None:
    """Return the results of the annotation marked as ground truth, or else of the last.

    Predictions count only in a file for import. In an export, nobody has reviewed them.
    """
    if (annotations := task.get("annotations", task.get("completions"))) is None:
        return task["predictions"][-1]["result"] if task.get("predictions") else None
    annotations = [a for a in annotations if not (a.get("was_cancelled") or a.get("skipped"))]
    if not annotations:
        return None
    results = max(reversed(annotations), key=lambda a: bool(a.get("ground_truth")))["result"]
    return [result | {"score": None} for result in results]  # An accepted prediction keeps its own.


def _resolve_image(layout: DatasetLayout, path: str, data: Json) -> str:
    """Resolve a task's URL, which may be of an upload, of local files or of cloud storage."""
    urls = (unquote(str(value)).rpartition("?d=")[2].partition("?")[0] for value in data.values())
    if (url := next(filter(is_image, urls), None)) is None:
        raise ValueError("a task names no image; video and multi-image tasks are not supported")
    url = url.replace("\\", "/")
    image = layout.find_image(path, url)
    local_paths = () if layout.images else (layout.root / url, Path(url), Path("/", url))
    local_path = next((path.as_posix() for path in local_paths if path.is_file()), None)
    return local_path or image or layout.resolve_image(path, get_basename(url))


def _get_size(result: Json) -> tuple[int, int]:
    return int(float(result["original_width"])), int(float(result["original_height"]))


def _merge_regions(results: list[Json]) -> list[tuple[Any, Json]]:
    """Merge results by id, since a shape, its label and each attribute are separate results."""
    regions: dict[Any, Json] = {}
    for index, result in enumerate(results, 1):
        if value := result.get("value"):
            region = regions.setdefault(result.get("id", index), result | {"attributes": {}})
            region["value"] = region["value"] | value
            for key in value.keys() & _ATTRIBUTE_KEYS:
                is_single = isinstance(item := value[key], list) and len(item) == 1
                region["attributes"][result.get("from_name", key)] = item[0] if is_single else item
    return [
        (key if isinstance(key, str) else index, region)
        for index, (key, region) in enumerate(regions.items(), 1)
    ]


def _parse_region(builder: DatasetBuilder, region: Json) -> LabelRow:
    value = region["value"]
    if not _SHAPE_KEYS & value.keys():
        if "original_width" in region and not region["attributes"]:
            raise ValueError(f"the region type '{region.get('type')}' is not supported")
        raise UnsupportedShape("tag")
    labels = [name for key, names in value.items() if key.endswith("labels") for name in names]
    label = str([*labels, *value.get("choices", ()), DEFAULT_LABEL][0])
    fields: Json = {
        "score": math.nan if region.get("score") is None else float(region["score"]),
        "record": builder.get_shared_record(region["attributes"]),
    }
    size = _get_size(region)
    if "rle" in value:
        return build_polygon_row(rle.decode_brush_rle(value["rle"], *size), label, **fields)
    if "imageDataURL" in value:
        return build_polygon_row(rle.decode_png(value["imageDataURL"]), label, **fields)

    def to_pixels(percentages: Any) -> Any:
        return (np.array(percentages, np.float64) * size / 100).round(polygons.COORDINATE_DECIMALS)

    if "vertices" in value and not value.get("closed"):
        raise UnsupportedShape("line", label)
    if "points" in value or "vertices" in value:
        points = value.get("points") or [(v["x"], v["y"]) for v in value["vertices"]]
        return build_polygon_row(build_polygon(to_pixels(points)), label, **fields)
    x, y = to_pixels([value["x"], value["y"]]).tolist()
    rotation = float(value.get("rotation") or 0)
    if "radiusX" in value:
        radii = to_pixels([value["radiusX"], value["radiusY"]])
        ellipse = affinity.scale(shapely.Point(x, y).buffer(1, quad_segs=8), *radii)
        polygon = polygons.round_coordinates(affinity.rotate(ellipse, rotation, (x, y)))
        return build_polygon_row(polygon, label, **fields)
    if "height" not in value:  # A key point's width is that of its marker.
        return build_point_row(x, y, label, **fields)
    corner = to_pixels(
        [float(value[start]) + float(value[length]) for start, length in _AXES]
    ).tolist()
    if not rotation:
        return LabelRow((x, y, *corner), label, **fields)
    corners = [(x, y), (corner[0], y), corner, (x, corner[1])]
    rotated = affinity.rotate(shapely.MultiPoint(corners), rotation, (x, y))
    corners = shapely.get_coordinates(polygons.round_coordinates(rotated))
    return build_oriented_row(corners, label, **fields)
