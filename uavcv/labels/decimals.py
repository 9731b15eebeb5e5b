"""Numbers in a table that a spreadsheet saved with any locale's separators."""

import csv
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain

_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}([.,' \u00a0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?"
)
_OTHER_MARK = {".": ",", ",": "."}


class NumericCell(str):
    """The text of a workbook's numeric cell, whose point is always the decimal mark."""


class NumberParser:
    """Parses the numbers of one table, whose other cells decide what `1,010` or `1.010` means.

    Args:
        list_cells: Returns the text of every numeric cell. Called only for an ambiguous number.
        default_mark: The decimal mark if no cell shows one, or None if there is no default.
    """

    def __init__(self, list_cells: Callable[[], Iterable[str]], default_mark: str | None) -> None:
        self._list_cells = list_cells
        self._default_mark = default_mark

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return set(filter(None, map(_infer_decimal_mark, self._list_cells())))

    def parse_number(self, text: str, column: str) -> float:
        """Parse a number that may have thousands separators.

        >>> parser = NumberParser(lambda: ["20,5"], None)
        >>> [parser.parse_number(text, "xmin") for text in ("1.010", "1,010", "1 010,5")]
        [1010.0, 1.01, 1010.5]
        """
        if (
            text.isdigit()
            or isinstance(text, NumericCell)
            or not (grouped := _GROUPED.fullmatch(text))
        ):
            return parse_decimal(text, column)
        if ambiguous := _AMBIGUOUS.fullmatch(text):
            separator, marks = ambiguous[1], self._decimal_marks
            if marks == {separator} or (not marks and separator == self._default_mark):
                return float(text.replace(",", "."))
            if len(marks) != 1:
                raise ValueError(
                    f"{column} '{text}' may be {text.replace(separator, '')} or a decimal number;"
                    " save the table without thousands separators"
                )
        return float(text.replace(grouped[1], "").replace(",", "."))


def normalize_rows(text: str) -> list[str]:
    """Split a table of numbers into lines, undoing a spreadsheet's separators.

    >>> normalize_rows("1.200;0,5;6\\n\\n7;8;9")
    ['1200.0,0.5,6', '', '7,8,9']
    """
    lines = text.splitlines()
    if not any(mark in text for mark in ';\t"\u00a0\u202f'):
        return lines
    delimiter = next((mark for mark in ";\t" if re.search(f"{mark}.*{mark}", text)), ",")
    rows = [
        [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))] for line in lines
    ]
    parser = NumberParser(lambda: chain.from_iterable(rows), None if delimiter == ";" else ".")
    for index, cells in enumerate(rows):
        if len(cells) > 1:
            lines[index] = ",".join(
                str(parser.parse_number(cell, f"line {index + 1}:"))
                if _GROUPED.fullmatch(cell) or re.fullmatch(r"-?\d+,\d+", cell)
                else cell
                for cell in cells
            )
    return lines


def parse_decimal(text: str, column: str) -> float:
    """Parse a number with a decimal point or comma, and no thousands separators."""
    try:
        return float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        raise ValueError(f"{column}: expected a number, got '{text}'") from None


def _infer_decimal_mark(text: str) -> str | None:
    """Return the decimal mark that a number proves, if any."""
    if isinstance(text, NumericCell):
        return None
    if _AMBIGUOUS.fullmatch(text) or not re.fullmatch(r"[+-]?[\d.,'\s\u2019]*[.,]\d+", text):
        return None
    mark = text.rstrip("0123456789")[-1]
    return mark if text.count(mark) == 1 else _OTHER_MARK[mark]
