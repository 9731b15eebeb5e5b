"""Objects as rows of a CSV file or a workbook. It writes DeepForest's column names."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uavcv.core.boxes import get_box_sizes
from uavcv.core.detections import Detections, Feature
from uavcv.core.errors import UavcvError, describe_error, warn, wrap_read_errors
from uavcv.core.spreadsheet import escape_cell
from uavcv.imagery.files import is_image
from uavcv.labels import legend, stream
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import LabelError, Sample, merge_sample_parts
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles
from uavcv.labels.layout import DatasetLayout, to_portable_path
from uavcv.labels.records import to_features
from uavcv.labels.rows import InvalidGeometry
from uavcv.labels.table_columns import find_columns
from uavcv.labels.table_objects import RowParser
from uavcv.labels.tables import Table, has_header, read_table

CAPABILITIES = frozenset(("outlines", "points", "ignore", "regions", "scores", "attributes"))
_ANNOTATION_FILE = "annotations.csv"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_MAX_FRACTION = 1.1
"""If no coordinate exceeds this, they are fractions of the image size."""
_HEADERLESS_NAMES = ["image", *_CORNERS, "label"]
"""The columns of keras-retinanet's layout, which has no header."""


def _build_row(feature: Feature) -> dict[str, Any]:
    row = dict(feature["properties"])
    row.update(zip(_CORNERS, row.pop("box", None) or (), strict=False))
    return row


def _serialize_rows(names: list[str], rows: Iterable[Iterable[Any]]) -> Iterator[bytes]:
    writer = csv.writer(lines := io.StringIO())
    writer.writerow(map(escape_cell, names))
    for row in rows:
        writer.writerow(row)
        if lines.tell() > 2**20:
            yield lines.getvalue().encode()
            lines.seek(lines.truncate(0))
    yield lines.getvalue().encode()


def get_image_path(item: ExportItem) -> str:
    return item.split_prefix + item.name


def write_dataset(export: DatasetExport) -> OutputFiles:
    """Write DeepForest's layout, in which a row of zeros denotes an image without objects."""
    objects = export.dataset.objects
    default_label = next(iter(export.dataset.classes), "object")
    optional_columns = {
        "score": any(objects.scores == objects.scores),
        "ignore": objects.ignore.any(),
    }
    optional_columns |= {
        "outline": export.has_polygons,
        "oriented_box": objects.is_oriented.any(),
        "point": not np.isnan(objects.points).all(),
    }
    attributes = {
        name: True for object_attributes in objects.attributes for name in object_attributes or ()
    }
    names = [
        "image_path",
        *_CORNERS,
        "label",
        *(n for n, is_used in (optional_columns | attributes).items() if is_used),
    ]
    negative_row = dict.fromkeys(_CORNERS, 0) | {"label": default_label}

    def iter_rows(items: list[ExportItem]) -> Iterator[Iterable[str]]:
        for sample, name, _ in items:
            for row in [_build_row(feature) for feature in to_features(sample)] or [negative_row]:
                yield map(escape_cell, map((row | {"image_path": name}).get, names))

    for split, items in export.group_by_split().items():
        yield split + _ANNOTATION_FILE, _serialize_rows(names, iter_rows(items))
    yield from legend.serialize_class_list(export.dataset)


def has_object_header(path: str) -> bool:
    """Return whether a file in a directory has labels, and not the positions of its photos."""

    def is_label_header(names: list[str]) -> bool:
        columns = find_columns(names)
        is_labeled_shape = columns.label and (columns.wkt or columns.bbox or columns.xy)
        return bool(columns.image and (columns.box or is_labeled_shape))

    return has_header(path, lambda names: is_label_header(names) or _is_headerless_row(names))


def _is_headerless_row(cells: list[str]) -> bool:
    """Match an image, two corners and a class, which are all empty for a negative."""
    if len(cells) != len(_HEADERLESS_NAMES) or not is_image(cells[0]):
        return False
    has_corners = all(map(str.isdecimal, cells[1:5])) and cells[5][:1].isalpha()
    return has_corners or not any(cells[1:])


def _read_object_table(path: Path, sheet: str | None) -> Table | None:
    """Return the table, or None for an empty file."""

    def is_header(names: list[str]) -> bool:
        return find_columns(names).has_geometry or _is_headerless_row(names)

    if table := read_table(path, is_header, sheet):
        if not _is_headerless_row(table.names):
            return table
        rows = [(table.header_number, table.names), *table.rows]
        return table._replace(names=_HEADERLESS_NAMES, rows=rows)
    if path.read_bytes().removeprefix(codecs.BOM_UTF8).strip():
        raise ValueError(
            f"no line names the columns image, {', '.join(_CORNERS)}; or x, y;"
            " or longitude, latitude; or geometry"
        )
    return None


def read_samples(path: Path, layout: DatasetLayout, sheet: str | None = None) -> Iterator[Sample]:
    """Yield the samples. Only `annotations.csv` lists every image, so only it yields metadata."""
    builder = DatasetBuilder(layout)
    label_errors: list[tuple[str, LabelError]] = []
    features = _iter_features(path, sheet, layout, label_errors)
    samples = list(merge_sample_parts(stream.group_features(features, str(path))))
    if failure := next((sample for sample in samples if sample.error), None):
        raise UavcvError(failure.error)  # The later rows were not read.
    for image, label_error in label_errors:
        yield Sample(
            _resolve_image(image, path, layout) if image else str(path), label_errors=(label_error,)
        )
    is_normalized = all((sample.objects.boxes <= _MAX_FRACTION).all() for sample in samples)
    for sample in samples:
        if sample.image:
            objects = sample.objects[sample.objects.boxes.any(axis=1) | sample.objects.is_point]
            image = _resolve_image(sample.image, path, layout)
            stated_size = _get_stated_size(objects)
            entry = builder.add_image(str(path), image, sample.split, stated_size)
            if is_normalized and (objects.boxes % 1).any():
                if not (size := stated_size or entry.size):
                    raise UavcvError(
                        f"{path}: its coordinates are fractions of the size of {image},"
                        " which is missing; pass --images"
                    )
                objects = objects.apply_affine(np.eye(2, 3) * np.array(size)[:, None])
            sample = builder.build_sample(entry, objects)
            sample = (
                sample
                if sample.error or path.name == _ANNOTATION_FILE
                else replace(sample, metadata={})
            )
        yield sample
    for defect in builder.defects:
        warn(defect.message)


def _get_stated_size(objects: Detections) -> tuple[int, int] | None:
    """Return the image size in the columns of TensorFlow's layout or of makesense.ai's."""
    rows = [record["properties"] for record in objects.records]
    prefix = "image_" if rows and "image_width" in rows[0] else ""
    if not rows or f"{prefix}width" not in rows[0] or objects.is_point.any():
        return None
    (size, *other_sizes) = {
        (row.get(f"{prefix}width", ""), row.get(f"{prefix}height", "")) for row in rows
    }
    if other_sizes or not all(text.isdecimal() for text in size):
        return None
    width, height = map(int, size)
    is_box_size = np.allclose(get_box_sizes(objects.boxes), (width, height), atol=1)
    contains_boxes = (objects.boxes[:, 2:] <= (width, height)).all()
    return (width, height) if contains_boxes and not is_box_size else None


def _resolve_image(name: str, table: Path, layout: DatasetLayout) -> str:
    """Resolve `name` relative to the table (DeepForest) or the working directory (uavcv)."""
    candidates = [] if layout.images else [table.parent / name, Path(name)]
    image = next((candidate.as_posix() for candidate in candidates if candidate.is_file()), None)
    return image or layout.find_image(table.as_posix(), name) or name


def _iter_features(
    path: Path,
    sheet: str | None,
    layout: DatasetLayout,
    label_errors: list[tuple[str, LabelError]],
) -> Iterator[Feature]:
    """Yield each row. An invalid one raises, or if lenient, is appended to `label_errors`."""
    if (table := _read_object_table(path, sheet)) is None:
        return
    default_image = None
    if layout.images and layout.images.is_file():
        default_image = layout.images.as_posix()
    elif not find_columns(table.names).image:
        default_image = layout.find_image(path.as_posix(), path.name)
    resolve_image = partial(_resolve_image, table=path, layout=layout)
    parser = RowParser(table, path, default_image, resolve_image, layout.lenient)
    for line_number, cells in table.rows:
        location = f"{path}: {'line' if table.delimiter else 'row'} {line_number}"
        try:
            with wrap_read_errors(location, "an object"):
                feature = parser.parse_row(cells)
        except UavcvError as error:
            if not layout.lenient:
                raise
            is_invalid = isinstance(error.__cause__, InvalidGeometry)
            label_error = LabelError(
                location, describe_error(error), "invalid" if is_invalid else "unrecognized"
            )
            image = parser.to_named_cells(cells).get(parser.columns.image or "")
            label_errors.append((to_portable_path(image).as_posix() if image else "", label_error))
        else:
            yield feature
