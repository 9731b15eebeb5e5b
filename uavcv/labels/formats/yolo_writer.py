"""Writes YOLO label files and their `data.yaml`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import shapely

from uavcv.core import polygons
from uavcv.core.boxes import (
    FloatArray,
    clip_boxes,
    compute_box_areas,
    get_box_centers,
    get_box_sizes,
)
from uavcv.core.detections import Detections
from uavcv.core.errors import warn
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import (
    DatasetExport,
    ExportItem,
    OutputFiles,
    format_columns,
    iter_item_rows,
)

CAPABILITIES = frozenset(("outlines",))
NEEDS_SIZE = True


def get_image_path(item: ExportItem) -> str:
    return f"images/{item.split_prefix}{item.name}"


def write_dataset(export: DatasetExport) -> OutputFiles:
    return write_files(export, partial(_format_lines, export))


def write_files(
    export: DatasetExport,
    format_lines: Callable[[Detections, FloatArray], list[str]],
    **config: str,
) -> OutputFiles:
    """Yield the label files, and a `data.yaml` that ends with the keys of `config`."""
    for item, lines in iter_item_rows(export.items, format_lines):
        yield f"labels/{item.split_prefix}{item.stem}.txt", "".join(lines).encode()
    yield "data.yaml", _serialize_config(export.dataset, config)


def _serialize_config(dataset: Dataset, extra_config: dict[str, str]) -> bytes:
    import yaml

    split_paths = {split: f"images/{split}" for split in dataset.splits} or {"": "images"}
    config: dict[str, Any] = {
        key: split_paths[key] for key in ("train", "val", "test") if key in split_paths
    }
    if "val" not in config or "train" not in config:
        # Ultralytics requires both keys, and refuses to train while one of them is null.
        default_train = None if config else next(iter(split_paths.values()))
        config = {"train": default_train, "val": None} | config
        missing = " or ".join(key for key in ("train", "val") if not config[key])
        warn(f"data.yaml has no {missing} split, which Ultralytics needs; uavcv split makes both")
    if config != split_paths:
        config["splits"] = split_paths
    config |= {"nc": len(dataset.classes), "names": dict(enumerate(dataset.classes))} | extra_config
    return yaml.safe_dump(config, allow_unicode=True, sort_keys=False, encoding="utf-8")


def _format_lines(
    export: DatasetExport, objects: Detections, image_bounds: FloatArray
) -> list[str]:
    """Format label lines. Ultralytics cannot mix boxes and polygons, so all may become polygons."""
    boxes = clip_boxes(objects.boxes, image_bounds)
    ids = objects.get_class_ids(export.dataset.classes).tolist()
    has_area = compute_box_areas(boxes) > 0
    overhangs = (boxes != objects.boxes).any(axis=1)
    export.losses["overhang"] += int((overhangs & has_area).sum())
    export.losses["empty"] += int((~has_area).sum())
    if export.has_polygons:
        shapes = objects.geometries
        is_plain = polygons.has_single_ring(shapes)
        is_plain &= (clip_boxes(bounds := shapely.bounds(shapes), image_bounds) == bounds).all(1)
        plain_rings = iter(polygons.to_flat_rings(shapes[is_plain], image_bounds[is_plain, 2:]))
        rings = (
            next(plain_rings) if plain else _clip_to_ring(export, shapes[row], image_bounds[row])
            for row, plain in enumerate(is_plain.tolist())
        )
        lines = [
            f"{class_id}{' %.10g' * len(ring) % tuple(ring)}\n" if ring else ""
            for class_id, ring in zip(ids, rings, strict=True)
        ]
    else:
        normalized = np.hstack([get_box_centers(boxes), get_box_sizes(boxes)]) / np.tile(
            image_bounds[:, 2:], 2
        )
        rows = zip(ids, *format_columns(normalized, 10), strict=True)
        lines = list(map("%d %s %s %s %s\n".__mod__, rows))
        for row in np.flatnonzero((normalized < 1e-4).any(axis=1)).tolist():
            # Datumaro skips a file whose first row has an exponent.
            lines[row] = "%d %.10f %.10f %.10f %.10f\n" % (ids[row], *normalized[row])  # noqa: UP031
    return [
        line if is_valid else "" for line, is_valid in zip(lines, has_area.tolist(), strict=True)
    ]


def _clip_to_ring(export: DatasetExport, shape: Any, bounds: FloatArray) -> list[float]:
    """Return the part of `shape` inside `bounds` as one ring of normalized x and y."""
    if (shape := polygons.clip_polygons(np.array([shape]), bounds.tolist())[0]).is_empty:
        return []
    export.losses["holes"] += polygons.has_holes(shape) or len(shapely.get_parts(shape)) > 1
    return (polygons.to_ring(shape) / bounds[2:]).ravel().tolist()
