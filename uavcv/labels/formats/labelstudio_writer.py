"""Writing of Label Studio tasks, with the labeling configuration that their regions refer to."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from html import escape
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import orjson

from uavcv.core.boxes import FloatArray
from uavcv.core.detections import Detections
from uavcv.core.errors import format_names, warn
from uavcv.imagery.files import PHOTO_SUFFIXES
from uavcv.labels import legend
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles, iter_item_rows
from uavcv.labels.formats.editor_shapes import iter_editor_shapes

Json = dict[str, Any]

CAPABILITIES = frozenset(("outlines", "points", "scores"))
NEEDS_SIZE = True
_CONTROL_TAGS = {
    "rectangle": "RectangleLabels",
    "polygon": "PolygonLabels",
    "point": "KeyPointLabels",
}
_POINT_WIDTH_PERCENT = 0.5


def get_image_path(item: ExportItem) -> str:
    return f"{item.split_prefix}images/{item.name}"


def write_dataset(export: DatasetExport) -> OutputFiles:
    controls = _assign_control_names(export)
    for prefix, items in export.group_by_split().items():
        yield f"{prefix}tasks.json", _serialize_tasks(export, items, controls, get_image_path)
    yield "label_config.xml", _format_config(export.dataset.classes, controls).encode()
    yield from legend.serialize_class_list(export.dataset)


def serialize_label_file(export: DatasetExport) -> Iterator[bytes]:
    """Yield the tasks alone, with image paths relative to the working directory or the root."""

    def get_source_path(item: ExportItem) -> str:
        path = Path(os.path.normpath(Path(str(item.sample.image)).absolute()))
        root = Path.cwd() if path.is_relative_to(Path.cwd()) else path.anchor
        return path.relative_to(root).as_posix()

    return _serialize_tasks(export, export.items, _assign_control_names(export), get_source_path)


def _assign_control_names(export: DatasetExport) -> dict[str, str]:
    """Name the control of each shape type in use. The first is `label`, as in the templates."""
    shapes = iter_editor_shapes(replace(export, losses=Counter()), export.dataset.objects)
    used_types = {shape_type for shape_type, _ in shapes} or {"rectangle"}
    first, *others = (shape_type for shape_type in _CONTROL_TAGS if shape_type in used_types)
    return {first: "label"} | {shape_type: shape_type for shape_type in others}


def _format_config(classes: list[str], controls: dict[str, str]) -> str:
    labels = "".join(f'    <Label value="{escape(name)}"/>\n' for name in classes)
    elements = (
        f'  <{tag} name="{controls[shape_type]}" toName="image">\n{labels}  </{tag}>\n'
        for shape_type, tag in _CONTROL_TAGS.items()
        if shape_type in controls
    )
    image = '  <Image name="image" value="$image" zoom="true" zoomControl="true"/>\n'
    return f"<View>\n{image}{''.join(elements)}</View>\n"


def _serialize_tasks(
    export: DatasetExport,
    items: list[ExportItem],
    controls: dict[str, str],
    get_path: Callable[[ExportItem], str],
) -> Iterator[bytes]:
    """Yield a JSON list. Ground truth becomes annotations, and scored objects predictions."""
    if rasters := [item.name for item in items if not item.name.lower().endswith(PHOTO_SUFFIXES)]:
        warn(
            f"Label Studio cannot display {format_names(rasters)};"
            " uavcv tile --format png --to labelstudio writes tiles that it can"
        )
    scores = export.dataset.objects.scores
    is_ground_truth = len(scores) and np.isnan(scores).all()
    yield b"["
    item_rows = iter_item_rows(items, partial(_build_regions, export, controls, count(1)))
    for index, (item, regions) in enumerate(item_rows):
        data = {"image": f"/data/local-files/?d={quote(get_path(item))}"}
        data |= {"split": item.sample.split} if item.sample.split else {}
        task: Json = {"id": index + 1, "data": data}
        if is_ground_truth:
            task["annotations"] = [{"result": regions}]
        else:  # Label Studio sorts tasks by this score, to review the least certain first.
            region_scores = [region.get("score", 1) for region in regions]
            score = round(float(np.mean(region_scores or 0)), 4)
            task["predictions"] = [{"model_version": "uavcv", "score": score, "result": regions}]
        yield (b",\n" if index else b"\n") + orjson.dumps(task)
    yield b"\n]\n"


def _build_regions(
    export: DatasetExport,
    controls: dict[str, str],
    region_ids: Iterator[int],
    objects: Detections,
    image_bounds: FloatArray,
) -> list[Json]:
    regions = []
    classes = export.dataset.classes
    columns = objects.get_class_ids(classes), objects.scores.tolist(), image_bounds[:, 2:].tolist()
    for (shape_type, values), class_id, score, (width, height) in zip(
        iter_editor_shapes(export, objects), *columns, strict=True
    ):
        region_type = _CONTROL_TAGS[shape_type].lower()
        value = _build_value(shape_type, values, 100 / width, 100 / height)
        region = {
            "id": f"region{next(region_ids)}",
            "type": region_type,
            "from_name": controls[shape_type],
            "to_name": "image",
            "original_width": int(width),
            "original_height": int(height),
            "image_rotation": 0,
            "value": value | {region_type: [classes[class_id]]},
        }
        regions.append(region if math.isnan(score) else region | {"score": score})
    return regions


def _build_value(shape_type: str, values: list[Any], scale_x: float, scale_y: float) -> Json:
    """Scale a shape to percentages. A rectangle rotates about its own top-left corner."""
    if shape_type == "rectangle":
        x, y, width, height, angle = values
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        return {
            "x": (x - (width * cos - height * sin) / 2) * scale_x,
            "y": (y - (width * sin + height * cos) / 2) * scale_y,
            "width": width * scale_x,
            "height": height * scale_y,
            "rotation": angle,
        }
    points = [[x * scale_x, y * scale_y] for x, y in values]
    if shape_type == "polygon":
        return {"points": points, "closed": True}
    return {"x": points[0][0], "y": points[0][1], "width": _POINT_WIDTH_PERCENT}
