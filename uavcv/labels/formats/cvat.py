"""Reading of "CVAT for images 1.1" and "CVAT for video 1.1": an XML file per task or project."""

import math
import re
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import shapely
from shapely import affinity

from uavcv.core import polygons
from uavcv.core.errors import wrap_read_errors
from uavcv.labels import legend
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset
from uavcv.labels.entries import Size
from uavcv.labels.formats import rle
from uavcv.labels.formats.cvat_frames import find_frame_images, find_video_frame, get_frame_size
from uavcv.labels.formats.safe_xml import (
    Element,
    find_element_line,
    parse_attribute_value,
    parse_number,
    parse_xml,
)
from uavcv.labels.label_files import read_file_head
from uavcv.labels.layout import DatasetLayout, get_stem, parse_split_name
from uavcv.labels.rows import (
    LabelRow,
    UnsupportedShape,
    build_point_row,
    build_polygon,
    build_polygon_row,
    build_rotated_row,
)
from uavcv.labels.scores import find_score_key

type _Shape = tuple[Element, Element | None]
"""A shape, and its track if it has one."""

_SHAPE_TAGS = (
    "box",
    "polygon",
    "mask",
    "ellipse",
    "tag",
    "polyline",
    "points",
    "cuboid",
    "skeleton",
)


def _list_label_files(layout: DatasetLayout) -> list[str]:
    return [
        path
        for path in layout.list_files(".xml")
        if re.search(rb"<annotations[\s>]", read_file_head(path))
    ]


def is_format(layout: DatasetLayout) -> bool:
    return bool(_list_label_files(layout))


def read_dataset(layout: DatasetLayout) -> Dataset:
    builder, colors = DatasetBuilder(layout), {}
    for path in _list_label_files(layout):
        with wrap_read_errors(path, "CVAT"):
            root, text = parse_xml(path)
            for label in root.iterfind("meta//labels/label"):
                if label.find("parent") is None:  # Otherwise it is a joint of a skeleton.
                    name = label.findtext("name", "").strip()
                    colors[name] = legend.parse_color(label.findtext("color"))
            _add_document(builder, path, root, text)
    valid_colors = {name: color for name, color in colors.items() if color}
    return builder.build_dataset("cvat", declared_classes=list(colors), colors=valid_colors)


def _add_document(builder: DatasetBuilder, path: str, root: Element, text: bytes) -> None:
    layout = builder.layout
    shape_indices = {e: n for n, e in enumerate(e for e in root.iter() if e.tag in _SHAPE_TAGS)}
    find_shape_line = partial(find_element_line, text, "|".join(_SHAPE_TAGS))
    has_splits = any(parse_split_name(element.get("subset", "")) for element in root)

    def add_frame(image: str, subset: str, size: Size | None, shapes: list[_Shape]) -> None:
        is_custom_split = subset and (has_splits or subset == get_stem(path))
        split = parse_split_name(subset) or (subset if is_custom_split else None)
        split = split or layout.infer_split(path, by_file_name=True)
        rows = (
            (shape_indices.get(element, 0), (part, track))
            for element, track in shapes
            for part in _split_points(element)
        )
        entry = builder.add_image(path, image, split, size)
        builder.add_rows(entry, rows, partial(_parse_shape, builder), find_shape_line)

    tracked: dict[str, dict[int, list[_Shape]]] = defaultdict(lambda: defaultdict(list))
    for track in root.iterfind("track"):
        for shape in track:
            if shape.tag != "attribute" and shape.get("outside") != "1":
                tracked[track.get("subset", "")][int(shape.attrib["frame"])].append((shape, track))
    for image in root.iterfind("image"):
        subset, name = image.get("subset", ""), image.attrib["name"]
        image_path = (
            find_video_frame(layout, name)
            or layout.find_image(path, f"{subset}/{name}")
            or layout.resolve_image(path, name)
        )
        shapes: list[_Shape] = [(element, None) for element in image]
        shapes += tracked[subset].pop(int(image.attrib["id"]), []) if subset in tracked else []
        size = int(image.attrib["width"]), int(image.attrib["height"])
        add_frame(image_path, subset, size, shapes)
    meta = next(root.iterfind("meta"), root)
    for subset, frames in (tracked or {"": {}}).items():
        if frames or root.find("image") is None:
            for number, image_path in find_frame_images(layout, path, meta, subset, frames).items():
                shapes = frames.get(number, [])
                task_ids = (track.get("task_id") for _, track in shapes if track is not None)
                add_frame(image_path, subset, get_frame_size(meta, next(task_ids, None)), shapes)


def _split_points(shape: Element) -> list[Element]:
    """Split a `points` element, in which each point is an object."""
    if shape.tag != "points":
        return [shape]
    parts = []
    for point in shape.get("points", "").split(";"):
        parts.append(Element(shape.tag, shape.attrib, points=point))
        parts[-1].extend(shape)
    return parts


def _parse_shape(builder: DatasetBuilder, shape_and_track: _Shape) -> LabelRow:
    def parse_values(*names: str) -> list[float]:
        return [parse_number(shape.get(name), name) for name in names]

    shape, track = shape_and_track
    label = (shape if track is None else track).attrib["label"].strip()
    rotation = parse_number(shape.get("rotation", "0"), "rotation")
    attributes = {
        element.attrib["name"]: parse_attribute_value(element.text)
        for element in shape.iterfind("attribute")
        if element.text
    }
    attributes |= {"occluded": 1} if shape.get("occluded") == "1" else {}
    attributes |= {} if track is None else {"track_id": int(track.attrib["id"]) + 1}
    is_ignored = sum(bool(attributes.pop(name, False)) for name in ("difficult", "is_crowd")) > 0
    score = attributes.pop(key) if (key := find_score_key(attributes)) else math.nan
    record = builder.get_shared_record(attributes)
    fields: dict[str, Any] = {"score": score, "ignore": is_ignored, "record": record}
    match shape.tag:
        case "box" if not rotation:
            return LabelRow(parse_values("xtl", "ytl", "xbr", "ybr"), label, **fields)
        case "box":
            x0, y0, x1, y1 = parse_values("xtl", "ytl", "xbr", "ybr")
            values = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, math.radians(rotation)
            return build_rotated_row(values, label, **fields)
        case "points":
            x, y = map(float, shape.attrib["points"].split(","))
            return build_point_row(x, y, label, **fields)
        case "ellipse":
            circle = shapely.Point(parse_values("cx", "cy")).buffer(1, quad_segs=8)
            polygon = affinity.scale(circle, *parse_values("rx", "ry"))
        case "polygon":
            polygon = build_polygon(np.array(re.split("[,;]", shape.attrib["points"]), float))
        case "mask":
            counts = list(map(int, shape.attrib["rle"].split(",")))
            window = parse_values("width", "height", "left", "top")
            polygon = rle.decode_row_major_rle(counts, *window)
        case "tag":
            raise UnsupportedShape("tag")
        case "polyline" | "skeleton":
            raise UnsupportedShape(shape.tag, label)
        case _:
            raise ValueError(f"the shape type '{shape.tag}' is not supported")
    return build_polygon_row(
        polygons.round_coordinates(affinity.rotate(polygon, rotation)), label, **fields
    )
