"""VisDrone: one text file per image, with one row per object.

A row is left, top, width, height, score, category, truncation, occlusion. In ground truth, a score
of 0 means ignore; in results, the last two are -1.
"""

import math
import re
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from uavcv.core.boxes import Array, FloatArray, get_box_sizes
from uavcv.core.class_names import deduplicate_names
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.core.errors import format_names, warn, wrap_read_errors
from uavcv.imagery.files import get_path_prefix
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset
from uavcv.labels.decimals import normalize_rows
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles, iter_item_rows
from uavcv.labels.label_files import group_label_files, read_bytes, sample_first_lines
from uavcv.labels.layout import DatasetLayout, get_basename
from uavcv.labels.rows import LabelRow, TruncatedRow

CATEGORIES = (
    *(IGNORE_REGION_LABEL, "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle"),
    *("awning-tricycle", "bus", "motor", "others"),
)
OTHERS = CATEGORIES[-1]
_ATTRIBUTES = ("truncation", "occlusion")
CAPABILITIES = frozenset(("ignore", "regions", "scores", *_ATTRIBUTES))
CATEGORIES_FILE = "categories.txt"
"""uavcv's list of classes that VisDrone lacks: a category id and a name on each line."""
_EMPTY_LAST_COLUMN = re.compile(r"(?: *[-\d.]+ *[,;\t]){7} *")
_FIELD = re.compile(r"""[^\s,;"']+""")


def _group_text_files(layout: DatasetLayout) -> dict[str, list[str]]:
    """Return the text files that may contain labels, by directory."""
    return group_label_files(layout.list_files(".txt"), [CATEGORIES_FILE])


def _has_rows(paths: list[str]) -> bool:
    return any(map(_is_row, sample_first_lines(paths)))


def _list_label_files(layout: DatasetLayout) -> list[str]:
    """Return the label files, without other directories of text files, such as YOLO's."""
    groups = _group_text_files(layout)
    selected = [
        paths
        for directory, paths in groups.items()
        if "/annotations/" in f"/{directory[len(get_path_prefix(layout.root)) :]}".lower()
        or _has_rows(paths)
        or (not any(sample_first_lines(paths)) and "/labels/" not in f"/{directory}".lower())
    ]
    return sorted(path for paths in selected or groups.values() for path in paths)


def is_format(layout: DatasetLayout) -> bool:
    groups = _group_text_files(layout)
    has_names = any(get_basename(path) == CATEGORIES_FILE for path in layout.list_files(".txt"))
    is_uavcv_output = has_names and "/annotations/" in "/" + next(iter(groups), "")
    return is_uavcv_output or any(map(_has_rows, groups.values()))


def _split_fields(line: str) -> list[str]:
    """Split a row. An empty last column, the occlusion, is 0."""
    fields = _FIELD.findall(line)
    return [*fields, "0"] if len(fields) == 7 and _EMPTY_LAST_COLUMN.fullmatch(line) else fields


def _is_row(line: str) -> bool:
    """Return whether `line` has eight columns that are not YOLO's normalized coordinates."""
    with suppress(ValueError):
        values = list(map(float, _split_fields(line)))
        has_empty_column = len(values) == 7 and line.count(",") == 7
        return (len(values) == 8 or has_empty_column) and (
            max(values[1:6]) > 1.5 or "." not in line
        )
    return False


def read_categories(layout: DatasetLayout) -> tuple[dict[int, str], list[str]]:
    """Return the name of each category id, and the declared classes."""
    names = dict(enumerate(CATEGORIES))
    declared_classes = list(CATEGORIES[1:-1])
    for path in (
        directory / CATEGORIES_FILE
        for directory in (layout.root, *layout.root.absolute().parents[:2])
    ):
        if path.is_file():
            with wrap_read_errors(path, "a list of categories"):
                lines = filter(str.strip, path.read_text("utf-8-sig").splitlines())
                rows = [_parse_category(line) for line in lines]
            names |= dict(rows)
            declared_classes = [name for _, name in rows]
            break
    return names, declared_classes


def read_dataset(layout: DatasetLayout) -> Dataset:
    names, declared_classes = read_categories(layout)
    builder = DatasetBuilder(layout)
    builder.read_parallel(_list_label_files(layout), partial(_read_file, names))
    builder.add_negatives()
    return builder.build_dataset("visdrone", declared_classes=declared_classes)


def _parse_category(line: str) -> tuple[int, str]:
    if not (match := re.fullmatch(r"\s*(\d+)\s*[,;\t]\s*(.*[^\s,;])[\s,;]*", line)):
        raise ValueError(f"'{line}' is not a number, a comma and a name")
    return int(match[1]), match[2]


def _read_file(names: dict[int, str], builder: DatasetBuilder, path: str) -> None:
    with builder.capture_file_errors(path, "VisDrone labels"):
        image = builder.layout.find_image(path, path) or f"{path[:-4]}.jpg"
        entry = builder.add_image(path, image, builder.layout.infer_split(path))
        lines = enumerate(normalize_rows(read_bytes(path).decode("utf-8-sig")), 1)
        builder.add_rows(entry, lines, partial(_parse_row, builder, names))


def _parse_row(builder: DatasetBuilder, names: dict[int, str], line: str) -> LabelRow | None:
    if not (fields := _split_fields(line)):
        return None
    if len(fields) != 8:
        error_type = TruncatedRow if len(fields) < 4 else ValueError
        raise error_type(f"it has {len(fields)} numbers, not 8")
    left, top, width, height, score, category, truncation, occlusion = map(float, fields)
    if category not in names:
        raise ValueError(f"{category:g} is not one of VisDrone's categories")
    box = (left, top, left + width, top + height)
    label = names[int(category)]
    if truncation < 0 or score not in (0, 1):
        return LabelRow(box, label, score, label == IGNORE_REGION_LABEL)
    levels = zip(_ATTRIBUTES, (truncation, occlusion), strict=True)
    record = builder.get_shared_record({name: int(level) for name, level in levels if level})
    return LabelRow(box, label, math.nan, score == 0 or label == IGNORE_REGION_LABEL, record=record)


def get_image_path(item: ExportItem) -> str:
    return f"{item.split_prefix}images/{item.name}"


def write_categories(dataset: Dataset) -> Generator[tuple[str, bytes], None, list[str]]:
    """Yield the list of classes if they are not VisDrone's, and return the names by id."""
    classes = dataset.classes
    names = deduplicate_names([*CATEGORIES, *classes, *sorted(set(dataset.objects.labels))])
    if custom_classes := names[len(CATEGORIES) :]:
        warn(
            f"VisDrone has no class {format_names(custom_classes)}; they are numbered from 12,"
            f" in {CATEGORIES_FILE}"
        )
    if custom_classes or classes != list(CATEGORIES[1:-1]):
        ids_by_name = {name.casefold(): index for index, name in enumerate(names)}
        listed_classes = deduplicate_names([*classes, *custom_classes])
        yield (
            CATEGORIES_FILE,
            "".join(f"{ids_by_name[name.casefold()]},{name}\n" for name in listed_classes).encode(),
        )
    return names


def write_dataset(export: DatasetExport) -> OutputFiles:
    names = yield from write_categories(export.dataset)
    for item, rows in iter_item_rows(export.items, partial(_format_rows, export, names)):
        rows.sort(key=lambda row: -row[0])  # The protocol takes the first 500, in file order.
        yield (
            f"{item.split_prefix}annotations/{item.stem}.txt",
            "".join(row[1] for row in rows).encode(),
        )


def _format_rows(
    export: DatasetExport, names: list[str], objects: Detections, image_bounds: FloatArray
) -> list[tuple[float, str]]:
    """Format the rows. Labels are rounded to integers for VisDrone's tools; results are not."""
    is_result = ~np.isnan(objects.scores)
    boxes = np.where(is_result[:, None], objects.boxes, objects.boxes.round())
    export.losses["fractions"] += int((np.abs(boxes - objects.boxes) > 1e-3).any(axis=1).sum())
    scores = np.where(is_result, objects.scores, ~objects.ignore)
    levels = get_levels(objects)
    table = np.column_stack(
        [boxes[:, :2], get_box_sizes(boxes), scores, objects.get_class_ids(names), *levels]
    )
    texts = map(
        "%.10g,%.10g,%.10g,%.10g,%.10g,%d,%d,%d\n".__mod__, map(tuple, (table + 0.0).tolist())
    )
    return list(zip(np.nan_to_num(objects.scores).tolist(), texts, strict=True))


def get_levels(objects: Detections) -> list[Array]:
    """Return the truncation and occlusion columns, which are -1 in results."""
    attributes, is_label = objects.attributes, np.isnan(objects.scores)
    columns = ([_parse_level(values, name) for values in attributes] for name in _ATTRIBUTES)
    return [np.where(is_label, column, -1) for column in columns]


def _parse_level(attributes: dict[str, Any] | None, name: str) -> int:
    text = str((attributes or {}).get(name, 0)).removesuffix(".0")
    return int(text) if text.isdecimal() else 0
