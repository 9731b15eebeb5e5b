"""Pascal VOC: one XML file per image. Oriented boxes are roLabelImg's <robndbox>.

Coordinates are read unchanged. The original challenge is 1-based and most later tools are 0-based;
a file does not state which, and a heuristic would shift boxes at every conversion.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from uavcv.core.detections import IGNORE_REGION_LABEL
from uavcv.core.errors import format_names, warn
from uavcv.core.polygons import from_ring
from uavcv.imagery.files import is_image
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset
from uavcv.labels.entries import ImageEntry
from uavcv.labels.formats.safe_xml import (
    Element,
    find_element_line,
    parse_attribute_value,
    parse_number,
    parse_xml,
    read_xml,
)
from uavcv.labels.label_files import read_file_head
from uavcv.labels.layout import (
    DatasetLayout,
    get_basename,
    get_directory,
    get_stem,
    parse_split_name,
)
from uavcv.labels.rows import LabelRow, apply_corners, pop_rotation, to_corners, to_detections

BOX_TEMPLATE = "<bndbox><xmin>%s</xmin><ymin>%s</ymin><xmax>%s</xmax><ymax>%s</ymax></bndbox>"
_NO_NAME_MESSAGE = "an object has no <name>"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
DEFAULT_ATTRIBUTES = {"pose": "Unspecified", "truncated": "0", "occluded": "0"}
RESERVED_TAGS = frozenset(("name", "bndbox", "difficult", "score", "polygon", "part"))
_CORNER_TAG = re.compile(rb"<([xy]m(?:in|ax))>")
_LABELME_TAGS = ("deleted", "verified", "date", "id")
_ROTATED_FIELDS = ("cx", "cy", "w", "h", "angle")


def _list_label_files(layout: DatasetLayout) -> list[str]:
    return [path for path in layout.list_files(".xml") if not path.lower().endswith(".aux.xml")]


def is_format(layout: DatasetLayout) -> bool:
    return any(
        re.search(rb"<annotation[\s>]", read_file_head(path)) for path in _list_label_files(layout)
    )


def read_dataset(layout: DatasetLayout) -> Dataset:
    """Read the files. In a dataset of one class, an object without a name has that class."""
    dataset = _read_files(layout, "")
    errors = (error for sample in dataset.samples for error in sample.label_errors)
    locations = [error.location for error in errors if error.message == _NO_NAME_MESSAGE]
    if not locations or len(dataset.classes) != 1:
        return dataset
    warn(f"{format_names(locations)}: has no name, so it is read as '{dataset.classes[0]}'")
    return _read_files(layout, dataset.classes[0])


def _read_files(layout: DatasetLayout, default_label: str) -> Dataset:
    splits_by_id, paths = _read_image_sets(layout), _list_label_files(layout)
    builder = DatasetBuilder(layout)
    builder.read_parallel(
        paths,
        partial(_read_file, splits_by_id, default_label),
        read_batch=partial(_read_box_files, splits_by_id, default_label),
    )
    if not splits_by_id:
        builder.add_negatives()
        return builder.build_dataset("voc")
    labeled_ids = {*map(get_stem, paths), *(_find_image_id(splits_by_id, path) for path in paths)}
    labeled_images = {entry.image for entry in builder.entries}
    for image_id in sorted(splits_by_id.keys() - labeled_ids):
        image = layout.find_image(str(layout.root / image_id), f"{image_id}.jpg")
        if image and image not in labeled_images:
            builder.add_image(image, image, splits_by_id[image_id])  # Listed, so a negative.
            labeled_images.add(image)
    return builder.build_dataset("voc")


def _read_image_sets(layout: DatasetLayout) -> dict[str, str]:
    """Return the split of each image id in `ImageSets/Main`.

    Other lists, such as `trainval`, apply to the images that no standard split has.
    """
    paths_by_name = [
        (get_stem(path), path)
        for path in layout.list_files(".txt")
        if get_directory(path).endswith("Main/") and "_" not in get_stem(path)
    ]
    standard = [(parse_split_name(name), path) for name, path in paths_by_name if name.isalpha()]
    standard = [(split, path) for split, path in standard if split]
    others = [
        ("train" if name.lower() == "trainval" else name, path)
        for name, path in paths_by_name
        if standard and not parse_split_name(name)
    ]
    splits_by_id = {}
    for split, path in others + standard:
        for line in filter(str.strip, Path(path).read_text("utf-8-sig").splitlines()):
            image_id = line.strip().replace("\\", "/")
            stem = get_stem(image_id) if is_image(image_id) else get_basename(image_id)
            splits_by_id[image_id] = splits_by_id[stem] = str(split)
    return splits_by_id


def _find_image_id(splits_by_id: dict[str, str], path: str) -> str:
    """Return the longest listed id that ends `path`, or else a text that is not listed."""
    image_id = path[:-4]
    while splits_by_id and image_id not in splits_by_id and "/" in image_id:
        image_id = image_id.partition("/")[2]
    return image_id


def _read_box_files(
    splits_by_id: dict[str, str],
    default_label: str,
    builder: DatasetBuilder,
    paths: Sequence[str],
) -> None:
    """Read files whose every object is a valid <bndbox> with flat fields, and raise for any other.

    Building elements would take most of the time, so a pattern extracts the boxes. The XML parser
    reads the rest of each file, and each distinct set of fields once.
    """
    texts = list(map(read_xml, paths))
    tags = next(filter(None, (_CORNER_TAG.findall(text, 0, 2048)[:4] for text in texts)))
    pattern, step = _compile_object_pattern(*tags), 7
    groups: list[bytes] = []
    entry_indices: list[int] = []
    for path, text in zip(paths, texts, strict=True):
        parts = pattern.split(text)
        count = len(parts) // step
        root = ElementTree.fromstring(parts[0] + b"<object/>" + parts[-1] if count else text)
        is_consecutive = len(root.findall("object")) == min(count, 1) and not any(
            parts[step:-1:step]
        )
        if root.tag != "annotation" or not is_consecutive or root.find("ignored") is not None:
            raise ValueError("expected only boxes")
        entry = _add_image(builder, path, root, splits_by_id)
        entry_indices += [entry.index] * count
        groups += parts[1:]
    columns = (groups[1 + tags.index(tag.encode()) :: step] for tag in _CORNERS)
    boxes = np.array([list(map(float, column)) for column in columns]).T
    if boxes.min() < 0:
        raise ValueError("a coordinate is negative")
    fields = list(zip(groups[::step], groups[5::step], strict=True))
    indices = {key: index for index, key in enumerate(dict.fromkeys(fields))}
    box = (BOX_TEMPLATE % (0, 0, 0, 0)).encode()
    items = (ElementTree.fromstring(b"<object>%b</object>" % box.join(key)) for key in indices)
    rows: list[Any] = [_parse_object(builder, default_label, item) for item in items]
    objects = to_detections(rows)[np.array(list(map(indices.get, fields)))]
    builder.add_columns(entry_indices, replace(objects, boxes=boxes))


@cache
def _compile_object_pattern(*corner_tags: bytes) -> re.Pattern[bytes]:
    """Capture an object's fields before its <bndbox>, its four corners, and its fields after."""
    fields = rb"((?:\s*+<\w++>[^<]*+</\w++>)*+)\s*+"
    corners = b"".join(rb"<%b>([^<]*+)</%b>\s*+" % (tag, tag) for tag in corner_tags)
    return re.compile(
        rb"<object>%b<bndbox>\s*+%b</bndbox>%b</object>\s*+" % (fields, corners, fields)
    )


def _read_file(
    splits_by_id: dict[str, str], default_label: str, builder: DatasetBuilder, path: str
) -> None:
    with builder.capture_file_errors(path, "Pascal VOC"):
        root, text = parse_xml(path)
        if root.tag == "annotations" and builder.layout.find_image(path, path):
            raise ValueError("its root is <annotations>, expected <annotation>")
        if root.tag == "annotation":
            entry = _add_image(builder, path, root, splits_by_id)
            for tag in ("object", "ignored") if b"<ignored" in text else ("object",):
                items = enumerate(root.findall(tag))
                builder.add_rows(
                    entry,
                    items,
                    partial(_parse_object, builder, default_label),
                    partial(find_element_line, text, tag),
                )


def _add_image(
    builder: DatasetBuilder, path: str, root: Element, splits_by_id: dict[str, str]
) -> ImageEntry:
    # <filename> is often stale, so the label file's stem takes precedence.
    stated_name = root.findtext("filename", "").strip().replace("\\", "/")
    suffix = get_basename(stated_name)[len(get_stem(stated_name)) :]
    by_stem = path[:-4] + (suffix if suffix.lower() not in ("", ".xml") else ".jpg")
    layout, size = builder.layout, root.find("size")
    image = layout.find_image(path, by_stem) or (
        stated_name and layout.find_image(path, stated_name)
    )
    width, height = _parse_dimension(size, "width"), _parse_dimension(size, "height")
    split = splits_by_id.get(_find_image_id(splits_by_id, path))
    return builder.add_image(
        path, image or by_stem, split or layout.infer_split(path), (width, height)
    )


def _parse_dimension(size: Element | None, tag: str) -> int:
    text = "" if size is None else size.findtext(tag, "").strip()
    return int(text) if text.isdecimal() else round(parse_number(text or "0", tag))


def _parse_object(builder: DatasetBuilder, default_label: str, item: Element) -> LabelRow | None:
    if item.findtext("deleted", "").strip() == "1":  # LabelMe 3.0's.
        return None
    label = IGNORE_REGION_LABEL if item.tag == "ignored" else item.findtext("name", "").strip()
    if not (label := label or default_label):
        raise ValueError(_NO_NAME_MESSAGE)
    attributes = {
        child.tag: parse_attribute_value(text)
        for child in item
        if child.tag not in RESERVED_TAGS and (text := (child.text or "").strip())
        if text != DEFAULT_ATTRIBUTES.get(child.tag) and not text.endswith("bndbox")
    }
    box, polygon, corners = _parse_box(item, builder.layout.lenient), None, None
    if (attribute_list := item.find("attributes")) is not None:  # CVAT's.
        attributes |= {
            a.findtext("name", ""): parse_attribute_value(a.findtext("value", ""))
            for a in attribute_list
        }
        corners = pop_rotation(box, attributes) if box else None
    if (element := item.find("robndbox")) is not None:
        corners = to_corners([parse_number(element.findtext(tag), tag) for tag in _ROTATED_FIELDS])
    elif points := item.findall("polygon/pt"):  # LabelMe 3.0's, which CVAT exports.
        ring = [[parse_number(point.findtext(axis), axis) for axis in "xy"] for point in points]
        box = [*map(min, *ring, strict=True), *map(max, *ring, strict=True)]
        is_box = attributes.pop("type", None) == "bounding_box"
        polygon = None if is_box else from_ring(ring)
        attributes = {k: v for k, v in attributes.items() if k not in _LABELME_TAGS}
    elif (element := item.find("polygon")) is not None:  # Roboflow's: x1, y1, x2 and so on.
        values = [parse_number(child.text, child.tag) for child in element.iter() if not len(child)]
        polygon = from_ring(values)
        corners = np.array(values) if not box and len(values) == 8 else None  # DroneVehicle's.
        box = box or polygon.bounds
    elif not box:
        raise ValueError("an object has no <bndbox>")
    is_difficult = item.findtext("difficult", "").strip() in ("1", "true")
    is_ignored = is_difficult or label == IGNORE_REGION_LABEL
    score, record = float(item.findtext("score") or math.nan), builder.get_shared_record(attributes)
    row = LabelRow(box, label, score, is_ignored, polygon, math.nan, record)
    return row if corners is None else apply_corners(row, corners)


def _parse_box(item: Element, is_lenient: bool) -> Sequence[float]:
    """Return the corners of <bndbox>, or an empty list if there is none."""
    if (element := item.find("bndbox")) is None:
        return []
    x0, y0, x1, y1 = box = [parse_number(element.findtext(name), name) for name in _CORNERS]
    if is_lenient:
        return box
    return [max(0.0, value) for value in (min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))]
