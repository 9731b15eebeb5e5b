"""YOLO-OBB: a YOLO dataset whose rows are a class and the four corners of an oriented box."""

from functools import partial

import numpy as np

from uavcv.core.boxes import BoolArray, FloatArray, get_box_centers, get_box_sizes
from uavcv.core.detections import Detections
from uavcv.core.oriented_boxes import clip_corners, get_corner_bounds
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import DatasetExport, OutputFiles
from uavcv.labels.formats import yolo
from uavcv.labels.formats.yolo_writer import NEEDS_SIZE as NEEDS_SIZE
from uavcv.labels.formats.yolo_writer import get_image_path as get_image_path
from uavcv.labels.formats.yolo_writer import write_files
from uavcv.labels.layout import DatasetLayout

CAPABILITIES = frozenset(("oriented",))


def read_dataset(layout: DatasetLayout) -> Dataset:
    return yolo.read_dataset(layout, task="obb")


def write_dataset(export: DatasetExport) -> OutputFiles:
    return write_files(export, partial(_format_lines, export), task="obb")


def _format_lines(
    export: DatasetExport, objects: Detections, image_bounds: FloatArray
) -> list[str]:
    """Format label lines. A box keeps its corners outside the image if Ultralytics accepts it."""
    corners = objects.oriented_boxes / image_bounds[:, None, 2:]
    is_clipped = ~_is_accepted(corners)
    corners[is_clipped] = clip_corners(corners[is_clipped], (0, 0, 1, 1))
    corners = np.where(_is_accepted(corners)[:, None, None], corners, corners.clip(0, 1))
    has_area = (objects.geometry_areas > 0) & ~np.isnan(corners[:, 0, 0])
    export.losses["overhang"] += int((is_clipped & has_area).sum())
    export.losses["empty"] += int((~has_area).sum())
    ids = objects.get_class_ids(export.dataset.classes).tolist()
    rows = zip(ids, *corners.reshape(-1, 8).T.tolist(), strict=True)
    lines = map(("%d" + " %.10g" * 8 + "\n").__mod__, rows)
    return [line * is_valid for line, is_valid in zip(lines, has_area.tolist(), strict=True)]


def _is_accepted(corners: FloatArray) -> BoolArray:
    """Ultralytics skips an image unless the center and size of each box's bounds are 0 to 1."""
    bounds = get_corner_bounds(corners)
    values = np.hstack([get_box_centers(bounds), get_box_sizes(bounds)])
    return ((values >= 0) & (values <= 1)).all(axis=1)
