"""Writes Pascal VOC, with one XML file per image."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from typing import Any

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.core.oriented_boxes import to_cxcywhr
from uavcv.labels import legend
from uavcv.labels.export import (
    DatasetExport,
    ExportItem,
    OutputFiles,
    format_columns,
    iter_item_rows,
)
from uavcv.labels.formats.voc import BOX_TEMPLATE, DEFAULT_ATTRIBUTES, RESERVED_TAGS
from uavcv.labels.layout import get_basename

CAPABILITIES = frozenset(("ignore", "regions", "scores", "attributes", "oriented"))
_TAG = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_HEADER_TEMPLATE = """<annotation>
  <folder>%s</folder>
  <filename>%s</filename>
  <size><width>%d</width><height>%d</height><depth>3</depth></size>
  <segmented>0</segmented>
"""
_ROTATED_TEMPLATE = (
    "<type>robndbox</type><robndbox><cx>%.4f</cx><cy>%.4f</cy><w>%.4f</w><h>%.4f</h>"
    "<angle>%.6f</angle></robndbox>"
)


def get_image_path(item: ExportItem) -> str:
    return f"{item.split_prefix}images/{item.name}"


def write_dataset(export: DatasetExport) -> OutputFiles:
    for item, content in serialize_files(export, "images", lambda item: get_basename(item.name)):
        yield f"{item.split_prefix}annotations/{item.stem}.xml", content
    yield from legend.serialize_class_list(export.dataset)


def serialize_files(
    export: DatasetExport, image_directory: str, get_file_name: Callable[[ExportItem], str]
) -> Iterator[tuple[ExportItem, bytes]]:
    for item, elements in iter_item_rows(export.items, partial(_format_objects, export)):
        file_name = escape(get_file_name(item), quote=False)
        header = _HEADER_TEMPLATE % (image_directory, file_name, *(item.sample.size or (0, 0)))
        yield item, f"{header}{''.join(elements)}</annotation>\n".encode()


def _format_objects(
    export: DatasetExport, objects: Detections, image_bounds: FloatArray
) -> list[str]:
    """Format XML elements. Ignored regions use <ignored>, so other tools see no extra class."""
    export.losses["overhang"] += int((objects.boxes[~objects.is_oriented] < 0).any(axis=1).sum())
    corners = zip(*format_columns(np.maximum(objects.boxes, 0), 6), strict=True)
    boxes = list(map(BOX_TEMPLATE.__mod__, corners))
    if export.has_oriented_boxes:  # Other tools still find a <bndbox>.
        rows = to_cxcywhr(objects.oriented_boxes)
        rows[:, 4] %= np.pi
        boxes = [
            (_ROTATED_TEMPLATE % tuple(row) if is_oriented else "<type>bndbox</type>") + box
            for row, is_oriented, box in zip(rows, objects.is_oriented, boxes, strict=True)
        ]
    # Objects with equal attributes share a record, so most fields are formatted only once.
    scores = np.where(np.isnan(objects.scores), None, objects.scores).tolist()  # type: ignore[call-overload]
    columns = (objects.labels, objects.ignore.tolist(), scores, map(id, objects.records))
    keys = list(zip(*columns, strict=True))
    rows_by_key = dict(zip(keys, range(len(keys)), strict=True))
    attributes = objects[np.fromiter(rows_by_key.values(), np.intp)].attributes
    templates = {
        key: _format_element(*key[:3], values or {})
        for key, values in zip(rows_by_key, attributes, strict=True)
    }
    parts = list(map(templates.__getitem__, keys))
    export.losses["attributes"] += sum(is_lossy for _, _, is_lossy in parts)
    return [f"{start}{box}{end}" for (start, end, _), box in zip(parts, boxes, strict=True)]


def _format_element(
    label: str, ignore: bool, score: float | None, attributes: dict[str, Any]
) -> tuple[str, str, bool]:
    """Return the text before and after an object's box, and whether it lacks an attribute."""
    writable_attributes = {
        name: (int(value) if name in DEFAULT_ATTRIBUTES else str(value).lower())
        if isinstance(value, bool)
        else value
        for name, value in attributes.items()
        if _TAG.fullmatch(name) and name not in RESERVED_TAGS
        if isinstance(value, str | int | float) and str(value).isprintable()
    }
    is_lossy = any(value for name, value in attributes.items() if name not in writable_attributes)
    fields = {
        "name": label,
        "pose": "Unspecified",
        "truncated": 0,
        "difficult": int(ignore),
        **writable_attributes,
    }
    fields |= {} if score is None else {"score": score}
    text = "".join(f"<{k}>{escape(str(value), quote=False)}</{k}>" for k, value in fields.items())
    tag = "ignored" if label == IGNORE_REGION_LABEL else "object"
    return f"  <{tag}>\n    {text}\n    ", f"\n  </{tag}>\n", is_lossy
