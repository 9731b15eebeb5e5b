"""Class list and legend files, which define a dataset's class names and mask colors."""

import colorsys
import csv
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from uavcv.core.class_names import Color, fold_keys
from uavcv.core.errors import wrap_read_errors
from uavcv.core.spreadsheet import escape_cell, unescape_cell
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import OutputFiles
from uavcv.labels.label_files import find_file
from uavcv.labels.layout import DatasetLayout, get_basename
from uavcv.labels.mask import Legend

LEGEND_FILE = "legend.csv"
CLASS_LIST_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
# The legend files of uavcv, CVAT, Roboflow and many public datasets.
_LEGEND_FILES = (LEGEND_FILE, "labelmap.txt", "_classes.csv", "class_dict.csv")
_HEADER = re.compile(
    r"(?:name|class|label)\w*\W*?([,;\t|:])|([,;\t|])\W*(?:name|class|label)", re.I
)
_COLUMNS = {
    "name": re.compile(r"(class|label|category)?\W?_?name|class|label|category"),
    "color": re.compile(r"(hex\W?_?)?colou?r.*|hex|rgb"),
    "value": re.compile(r"(pixel\W?_?)?value|index|(class\W?_?)?id"),
}


def read_class_list(directory: Path) -> list[str]:
    for path in filter(None, (find_file(directory, name) for name in CLASS_LIST_FILES)):
        with wrap_read_errors(path, "a list of classes"):
            return list(filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())))
    return []


def serialize_class_list(dataset: Dataset) -> OutputFiles:
    """Yield a class list, which preserves the class order and unused classes in any format."""
    yield CLASS_LIST_FILES[0], "".join(f"{name}\n" for name in dataset.classes).encode()


def parse_color(text: object) -> Color | None:
    """Parse a hex color or three integers. Return None if `text` is neither.

    >>> parse_color("#3C1098"), parse_color("(60, 16, 152)"), parse_color("blue")
    ((60, 16, 152), (60, 16, 152), None)
    """
    if match := re.fullmatch(r"\W*(?:0x)?([0-9a-f]{6})\s*", str(text), re.I):
        red, green, blue = bytes.fromhex(match[1])
    elif match := re.fullmatch(r"(?:rgb)?\W*(\d+)\W+(\d+)\W+(\d+)\W*", str(text), re.I):
        red, green, blue = map(int, match.groups())
    return (red, green, blue) if match and max(red, green, blue) < 256 else None


def to_hex(color: Color) -> str:
    return f"#{bytes(color).hex().upper()}"


def find_legend(layout: DatasetLayout) -> Path | None:
    """Return `layout.legend`, else a legend in the dataset, else one in a parent directory."""
    if layout.legend:
        return layout.legend
    paths_by_name = {
        get_basename(path).lower(): path for path in reversed(layout.list_files(".csv", ".txt"))
    }
    ancestor_paths = (
        directory / LEGEND_FILE for directory in (layout.root, *layout.root.resolve().parents[:2])
    )
    dataset_paths = (Path(paths_by_name[name]) for name in _LEGEND_FILES if name in paths_by_name)
    return next(dataset_paths, None) or next(filter(Path.is_file, ancestor_paths), None)


def read_legend(path: Path) -> Legend:
    entries: dict[Color | int, str] = {}
    with wrap_read_errors(path, "a legend"):
        rows = list(_parse_rows(path.read_text("utf-8-sig").splitlines(keepends=True)))
    for line_number, cells in rows:
        with wrap_read_errors(f"{path}: line {line_number}", "a class and its color"):
            name, key = unescape_cell(cells["name"]), _parse_key(cells)
            if min(name, default=" ") < " ":
                raise ValueError(f"the name {name!r} has a line break or a control character")
            if name.casefold() == "background" and key in (0, (0, 0, 0)):
                continue
            if not name or entries.setdefault(key, name) != name:
                raise ValueError(
                    f"it has the color of {entries[key]}" if name else "it has no name"
                )
    return Legend(entries)


def _parse_rows(lines: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield line numbers and rows. The header is the first line with name and color columns."""
    for start, line in enumerate(lines, 1):
        if match := _HEADER.search(line):
            table = csv.reader(
                lines[start - 1 :], delimiter=match[1] or match[2], skipinitialspace=True
            )
            names = [_normalize_column(cell.strip("# ").lower()) for cell in next(table)]
            if "name" in names and {"color", "value", "r"} & set(names):
                break
    else:
        raise ValueError("no line names the columns name and color")
    for cells in table:
        if any(cell.strip() for cell in cells):
            if names[-1] == "color":  # An RGB triple may be unquoted.
                cells[len(names) - 1 :] = [" ".join(cells[len(names) - 1 :])]
            yield start + table.line_num - 1, dict(zip(names, map(str.strip, cells), strict=False))


def _normalize_column(title: str) -> str:
    matches = (name for name, pattern in _COLUMNS.items() if pattern.fullmatch(title))
    return next(matches, {"red": "r", "green": "g", "blue": "b"}.get(title, title))


def _parse_key(cells: dict[str, str]) -> Color | int:
    text = " ".join(cells[band] for band in "rgb") if "r" in cells else cells.get("color")
    if text is None:
        if not (match := re.fullmatch(r"(\d+)(?:\.00?)?", cells["value"])):
            raise ValueError(f"'{cells['value']}' is not a pixel value such as 3")
        return int(match[1])
    if (color := parse_color(text)) is None:
        raise ValueError(f"'{text}' is not a color such as #3C1098")
    return color


def _read_label_map(path: Path) -> tuple[list[str], dict[str, Color]]:
    """Read CVAT's rows of name:color:parts:actions, whose color is empty without masks."""
    with wrap_read_errors(path, "a label map"):
        text = path.read_text("utf-8-sig") if path.is_file() else ""
    rows = re.findall(r"^([^#:\n][^:\n]*):([^:\n]*):.*:", text, re.MULTILINE)
    colors = {name.strip(): parse_color(color) for name, color in rows}
    if colors.get("background") in (None, (0, 0, 0)):
        colors.pop("background", None)
    return list(colors), {name: color for name, color in colors.items() if color}


def apply_legend(dataset: Dataset, layout: DatasetLayout) -> Dataset:
    """Return `dataset` with the classes and colors of the class list and legend in its root."""
    if dataset.format == "masks" or not (
        layout.path.is_dir() or layout.legend or dataset.format == "yolo"
    ):
        return dataset
    path = layout.legend or next(filter(Path.is_file, [layout.root / LEGEND_FILE]), None)
    if path:
        legend = read_legend(path)
        names, colors = [] if layout.legend else legend.names, legend.colors
    else:
        names, colors = _read_label_map(layout.root / _LEGEND_FILES[1])
    class_names = [name for name in read_class_list(layout.root) if name != "_background_"] or names
    return replace(
        dataset,
        declared_classes=dataset.declared_classes or class_names,
        colors={**dataset.colors, **colors},
    )


def collect_colors(dataset: Dataset) -> dict[str, Color]:
    """Return the class colors of the legend and of the metadata records."""
    color_maps = (sample.metadata.get("colors") for sample in dataset.samples)
    texts = {
        name: text
        for color_map in color_maps
        if isinstance(color_map, dict)
        for name, text in color_map.items()
    }
    return {n: c for n, text in texts.items() if (c := parse_color(text))} | dict(dataset.colors)


def assign_colors(dataset: Dataset) -> dict[str, Color]:
    """Return each class's stated color, or else a bright color that is distinct from the rest."""
    stated_colors = fold_keys(collect_colors(dataset))
    # Golden-ratio steps keep the hues well separated for any class count.
    hues = (
        colorsys.hsv_to_rgb(n * 0.618034 % 1, 1 - n % 5 / 10, 1 - n % 7 / 20) for n in range(10**5)
    )
    unused_colors = ((round(r * 255), round(g * 255), round(b * 255)) for r, g, b in hues)
    colors: dict[str, Color] = {}
    for name in dataset.classes:
        color = stated_colors.get(name.casefold())
        while color is None or color in colors.values():
            color = next(
                candidate for candidate in unused_colors if candidate not in stated_colors.values()
            )
        colors[name] = color
    return colors


def choose_background_color(colors: Mapping[str, Color]) -> Color:
    """Return black, or another gray level if a class is black."""
    return next((n, n, n) for n in (0, 255, *range(1, 255)) if (n, n, n) not in colors.values())


def serialize_legend(colors: Mapping[str, Color]) -> bytes:
    rows = [("name", "color"), *((escape_cell(name), to_hex(c)) for name, c in colors.items())]
    csv.writer(table := io.StringIO(), lineterminator="\n").writerows(rows)
    return table.getvalue().encode()
