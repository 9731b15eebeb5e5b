"""DOTA: one text file per image, with one row per oriented box.

A row is four x, y corners in pixels, a class name and an optional difficulty.
"""

import re
from functools import partial

from uavcv.core.boxes import FloatArray
from uavcv.core.detections import Detections
from uavcv.labels import legend
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import (
    DEFAULT_SPLIT,
    DatasetExport,
    ExportItem,
    OutputFiles,
    iter_item_rows,
)
from uavcv.labels.label_files import group_label_files, read_bytes, sample_first_lines
from uavcv.labels.layout import DatasetLayout
from uavcv.labels.rows import LabelRow, TruncatedRow, build_oriented_row

CAPABILITIES = frozenset(("oriented", "ignore"))
_HEADER = re.compile(r"\s*(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_ROW = re.compile(r"""(?:"?-?\d+(?:\.\d*)?"?[\s,;]+){8}"?[^\W\d]""")
_FIELD = re.compile(r'[^\s,;"]+')


def _list_label_files(layout: DatasetLayout) -> list[str]:
    """Return the text files of each directory that is named `labelTxt` or has DOTA rows."""
    paths_by_directory = group_label_files(layout.list_files(".txt"), legend.CLASS_LIST_FILES)
    return sorted(
        path
        for directory, paths in paths_by_directory.items()
        if directory.lower().endswith("labeltxt/")
        or any(_HEADER.match(line) or _ROW.match(line) for line in sample_first_lines(paths))
        for path in paths
    )


def is_format(layout: DatasetLayout) -> bool:
    return bool(_list_label_files(layout))


def read_dataset(layout: DatasetLayout) -> Dataset:
    names = {_to_field(name): name for name in legend.read_class_list(layout.root)}
    builder = DatasetBuilder(layout)
    builder.read_parallel(_list_label_files(layout), partial(_read_file, names))
    builder.add_negatives()
    return builder.build_dataset("dota")


def _read_file(names: dict[str, str], builder: DatasetBuilder, path: str) -> None:
    with builder.capture_file_errors(path, "DOTA labels"):
        image = builder.layout.find_image(path, path) or f"{path[:-4]}.png"
        entry = builder.add_image(path, image, builder.layout.infer_split(path))
        lines = enumerate(read_bytes(path).decode("utf-8-sig").splitlines(), 1)
        builder.add_rows(entry, lines, partial(_parse_row, names))


def _parse_row(names: dict[str, str], line: str) -> LabelRow | None:
    if _HEADER.match(line) or not (fields := _FIELD.findall(line)):
        return None
    if len(fields) < 9:
        raise TruncatedRow("it has too few fields for four corners and a class")
    words = fields[8:]
    if words[1:2] in (["0"], ["1"], ["2"]) and not words[-1].isdecimal():
        raise ValueError(f"it has '{words[-1]}' after the difficulty")
    difficulty = words.pop() if len(words) > 1 and words[-1].isdecimal() else "0"
    if len(words) > 1 and not re.search(r"[^\W\d]", words[0]):
        raise ValueError("it has more than eight coordinates")
    label = " ".join(words)
    corners = list(map(float, fields[:8]))
    return build_oriented_row(corners, names.get(label, label), ignore=int(difficulty) > 0)


def _to_field(class_name: str) -> str:
    """Replace the separators in a class name. The class list keeps the original."""
    return "-".join(_FIELD.findall(class_name))


def get_image_path(item: ExportItem) -> str:
    return _get_path(item, "images", item.name)


def _get_path(item: ExportItem, directory: str, name: str) -> str:
    """Flatten `name`, since DOTA's tools do not search subdirectories."""
    return f"{item.sample.split or DEFAULT_SPLIT}/{directory}/{name.replace('/', '__')}"


def write_dataset(export: DatasetExport) -> OutputFiles:
    for item, lines in iter_item_rows(export.items, _format_lines):
        yield _get_path(item, "labelTxt", f"{item.stem}.txt"), "".join(lines).encode()
    yield from legend.serialize_class_list(export.dataset)


def _format_lines(objects: Detections, image_bounds: FloatArray) -> list[str]:
    fields = {label: _to_field(label) for label in set(objects.labels)}
    coordinates = objects.oriented_boxes.reshape(-1, 8).T.tolist()
    rows = zip(*coordinates, map(fields.get, objects.labels), objects.ignore.tolist(), strict=True)
    return list(map(("%.10g " * 8 + "%s %d\n").__mod__, rows))
