"""Formatting of a comparison table. Tags and class names are escaped in each format."""

import csv
import io
import re
from collections.abc import Callable

from uavcv.core.spreadsheet import escape_cell
from uavcv.metrics.comparison import Cell, Comparison

Grid = list[list[str]]
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
} | {sign: f"\\{sign}" for sign in "&%$#_{}"}


def _build_column_titles(table: Comparison) -> list[str]:
    """Return the column titles, omitting the metric name if there is only one metric."""
    show_metric = len(table.metrics) > 1 or not table.column_tags
    return [
        " ".join((*column, metric)[: len(column) + show_metric]) for column, metric in table.columns
    ]


def _format_cell(cell: Cell | None, is_relative: bool) -> str:
    if cell is None:
        return "-"
    std = "" if cell.std is None else f" ({cell.std:.3f})"
    gain_format = ".1%" if is_relative else ".3f"
    gain = "" if cell.gain is None else f" {cell.gain:+{gain_format}}"
    margin = "" if cell.margin is None else f" ±{cell.margin:{gain_format}}"
    return f"{cell.mean:.3f}{std}{gain}{margin}"


def build_grid(table: Comparison) -> Grid:
    """Return the header and the rows. A cell is the mean, the std in parentheses, and the gain."""
    rows = [
        [
            *row,
            *(_format_cell(table.cells.get((row, *c)), table.is_relative) for c in table.columns),
        ]
        for row in table.rows
    ]
    return [
        [" ".join(text.split()) for text in row]
        for row in [[*table.row_tags, *_build_column_titles(table)], *rows]
    ]


def format_markdown(table: Comparison) -> str:
    header, *rows = (
        [re.sub(r"[\\`*_<>\[\]|&~$]", r"\\\g<0>", c) for c in row] for row in build_grid(table)
    )
    separator = ["---"] * len(table.row_tags) + ["---:"] * len(table.columns)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))


def format_latex(table: Comparison) -> str:
    escapes = str.maketrans(_LATEX_ESCAPES)
    header, *rows = (
        " & ".join(c.translate(escapes) for c in row) + r" \\" for row in build_grid(table)
    )
    start = rf"\begin{{tabular}}{{{'l' * len(table.row_tags)}{'r' * len(table.columns)}}}"
    return "\n".join((start, r"\hline", header, r"\hline", *rows, r"\hline", "\\end{tabular}\n"))


def format_csv(table: Comparison) -> str:
    """Format as CSV, with separate columns for the mean, the std, the gain and its margin."""
    parts = {"mean": "", "std": " std", "gain": " gain", "margin": " margin"}
    used_parts = [
        p for p in parts if any(getattr(cell, p) is not None for cell in table.cells.values())
    ]
    titles = [title + parts[part] for title in _build_column_titles(table) for part in used_parts]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(escape_cell, (*table.row_tags, *titles)))
    for row in table.rows:
        cells = (table.cells.get((row, *column)) for column in table.columns)
        values = (getattr(cell, part, None) for cell in cells for part in used_parts)
        writer.writerow(
            [*map(escape_cell, row), *(n if n is None else round(n, 6) for n in values)]
        )
    return text.getvalue()


FORMATTERS: dict[str, Callable[[Comparison], str]] = {
    "markdown": format_markdown,
    "csv": format_csv,
    "latex": format_latex,
}
