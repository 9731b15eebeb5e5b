"""Writing of CVAT 1.1 XML: an `image` for each image, and a `track` for each `track_id`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from html import escape
from itertools import pairwise
from typing import Any, NamedTuple

from uavcv.core import polygons
from uavcv.core.boxes import FloatArray
from uavcv.core.class_names import deduplicate_names
from uavcv.core.detections import Detections
from uavcv.core.spreadsheet import to_text
from uavcv.labels import legend
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles, iter_item_rows
from uavcv.labels.formats.editor_shapes import iter_editor_shapes
from uavcv.labels.sequences import parse_frame_name

CAPABILITIES = frozenset(("outlines", "points", "ignore", "scores", "attributes"))
NEEDS_SIZE = True
_CHECKBOX = "<input_type>checkbox</input_type><default_value>false</default_value><values/>"
_TEXT_BOX = "<input_type>text</input_type><default_value/><values/>"
_INVALID_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class _Shape(NamedTuple):
    tag: str
    label: str
    track_id: int | None
    geometry: str
    """The XML attributes of its geometry and occlusion."""
    attributes: dict[str, Any]

    def to_xml(self, context: str) -> str:
        children = "".join(
            f'<attribute name="{_escape_xml(name)}">{_escape_xml(value)}</attribute>'
            for name, value in self.attributes.items()
        )
        return f'    <{self.tag} {context} {self.geometry} z_order="0">{children}</{self.tag}>\n'


def get_image_path(item: ExportItem) -> str:
    return f"images/{item.split_prefix}{item.name}"


def write_dataset(export: DatasetExport) -> OutputFiles:
    """Write a file for each split, since Datumaro takes a file's name as its subset."""
    for prefix, items in export.group_by_split().items():
        yield f"{prefix[:-1] or 'annotations'}.xml", _serialize_items(export, items)


def serialize_label_file(export: DatasetExport) -> Iterator[bytes]:
    """Yield the labels alone. Frames of one video keep their numbers, to fit that video's task."""
    return _serialize_items(export, export.items, keep_frame_numbers=True)


def _serialize_items(
    export: DatasetExport, items: list[ExportItem], keep_frame_numbers: bool = False
) -> Iterator[bytes]:
    items = sorted(items, key=lambda item: item.name)  # CVAT numbers a task's images in this order.
    frames = list(range(len(items)))
    positions = [parse_frame_name(item.sample.image) for item in items]
    is_one_video = len({p.sequence for p in positions}) == 1 and positions[0].is_video
    if keep_frame_numbers and is_one_video:
        by_frame = {p.number or 0: item for p, item in zip(positions, items, strict=True)}
        frames = sorted(by_frame)
        items = [by_frame[frame]._replace(name=f"frame_{frame:06}") for frame in frames]
    tracks: dict[tuple[Any, ...], dict[int, _Shape]] = defaultdict(dict)
    attributes_by_label: dict[str, dict[str, Any]] = defaultdict(dict)
    elements = []
    item_rows = iter_item_rows(items, partial(_build_shapes, export))
    for frame, ((sample, name, _), shapes) in zip(frames, item_rows, strict=True):
        subset = f' subset="{_escape_xml(sample.split)}"' if sample.split else ""
        sequence = parse_frame_name(sample.image).sequence
        width, height = sample.size or (0, 0)
        lines = [
            f'  <image id="{frame}" name="{_escape_xml(name)}"{subset}'
            f' width="{width}" height="{height}">\n'
        ]
        for shape in shapes:
            attributes_by_label[shape.label.casefold()] |= shape.attributes
            key = (sequence, subset, shape.track_id, shape.label, shape.tag)
            if not shape.track_id or tracks[key].setdefault(frame, shape) is not shape:
                lines.append(shape.to_xml(f'label="{_escape_xml(shape.label)}"'))
        elements.append("".join([*lines, "  </image>\n"]).encode())
    yield _format_header(export, items, frames, attributes_by_label).encode()
    yield from elements
    next_frames = dict(pairwise(frames))
    for (_, subset, track_id, label, _), track in tracks.items():
        yield f'  <track id="{track_id - 1}" label="{_escape_xml(label)}"{subset}>\n'.encode()
        for frame, shape in track.items():
            yield shape.to_xml(f'frame="{frame}" keyframe="1" outside="0"').encode()
            if (end := next_frames.get(frame, frame)) not in track:  # Else CVAT interpolates.
                yield shape.to_xml(f'frame="{end}" keyframe="1" outside="1"').encode()
        yield b"  </track>\n"
    yield b"</annotations>\n"


def _format_header(
    export: DatasetExport,
    items: list[ExportItem],
    frames: list[int],
    attributes_by_label: dict[str, dict[str, Any]],
) -> str:
    """Declare the labels and their attributes, since CVAT drops an undeclared attribute."""
    dataset, labels = export.dataset, ""
    for name in deduplicate_names([*dataset.classes, *sorted(set(dataset.objects.labels))]):
        attributes = "".join(
            f"<attribute><name>{_escape_xml(key)}</name><mutable>True</mutable>"
            + (_CHECKBOX if isinstance(value, bool) else _TEXT_BOX)
            + "</attribute>"
            for key, value in attributes_by_label[name.casefold()].items()
        )
        color = (
            f"<color>{legend.to_hex(dataset.colors[name])}</color>"
            if name in dataset.colors
            else ""
        )
        labels += (
            f"      <label><name>{_escape_xml(name)}</name>{color}<type>any</type>"
            f"<attributes>{attributes}</attributes></label>\n"
        )
    width, height = next((item.sample.size for item in items if item.sample.size), (0, 0))
    subsets = "\n".join(sorted({item.sample.split or "default" for item in items}))
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
        f"  <meta><task>\n    <size>{len(items)}</size><start_frame>{min(frames, default=0)}"
        f"</start_frame><stop_frame>{max(frames, default=0)}</stop_frame>\n"
        f"    <subset>{_escape_xml(subsets)}</subset>\n"
        f"    <original_size><width>{width}</width><height>{height}</height></original_size>\n"
        f"    <labels>\n{labels}    </labels>\n  </task></meta>\n"
    )


def _build_shapes(export: DatasetExport, objects: Detections, _: FloatArray) -> list[_Shape]:
    shapes = []
    spellings = {name.casefold(): name for name in export.dataset.classes}
    columns = objects.labels, objects.scores.tolist(), objects.ignore, objects.attributes
    for (shape_type, values), label, score, ignore, attributes in zip(
        iter_editor_shapes(export, objects), *columns, strict=True
    ):
        attributes = {k: v for k, v in (attributes or {}).items() if v is not None}
        attributes |= {} if math.isnan(score) else {"score": score}
        attributes |= {"difficult": True} if ignore else {}
        is_tracked = type(track_id := attributes.get("track_id")) is int and track_id > 0
        track_id = attributes.pop("track_id") if is_tracked else None
        is_occluded = attributes.pop("occluded", 0) in (1, "1")
        tag = {"rectangle": "box", "point": "points"}.get(shape_type, shape_type)
        geometry = f'occluded="{is_occluded:d}" {_format_geometry(shape_type, values)}'
        label = spellings.get(label.casefold(), label)
        shapes.append(_Shape(tag, label, track_id, geometry, attributes))
    return shapes


def _format_geometry(shape_type: str, values: list[Any]) -> str:
    if shape_type != "rectangle":
        return f'points="{";".join(f"{x:.10g},{y:.10g}" for x, y in values)}"'
    x, y, width, height, angle = values
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    xtl, ytl, xbr, ybr = (round(value, polygons.COORDINATE_DECIMALS) for value in corners)
    rotation = f' rotation="{angle}"' if angle else ""
    return f'xtl="{xtl}" ytl="{ytl}" xbr="{xbr}" ybr="{ybr}"{rotation}'


def _escape_xml(value: Any) -> str:
    return escape(_INVALID_CHARACTERS.sub("\ufffd", to_text(value)))
