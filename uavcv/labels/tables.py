"""Reading of a delimited text file or a workbook sheet as rows of text below a header."""

import csv
import io
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from uavcv.core.errors import UavcvError, format_names
from uavcv.core.inputs import record_input
from uavcv.core.output import get_format_suffix
from uavcv.core.runtime import share_across_threads
from uavcv.labels.decimals import NumericCell
from uavcv.labels.extraction import check_archive_limits
from uavcv.labels.label_files import read_file_head

TEXT_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 200

type HeaderTest = Callable[[list[str]], object]


class Table(NamedTuple):
    names: list[str]
    rows: list[tuple[int, list[str]]]
    """The line number and the stripped cells of each row that is not blank."""
    delimiter: str | None
    """None for a workbook."""
    header_number: int


@share_across_threads
def _raise_field_limit() -> Iterator[None]:
    previous_limit = csv.field_size_limit(2**30)  # A polygon is stored in one cell.
    yield
    csv.field_size_limit(previous_limit)


def read_table(path: Path, is_header: HeaderTest, sheet: str | None = None) -> Table | None:
    """Read the rows below the first that `is_header` accepts, or return None if there is none."""
    if get_format_suffix(path) in WORKBOOK_SUFFIXES:
        return _read_workbook(path, is_header, sheet)
    lines = io.StringIO(path.read_text("utf-8-sig")).readlines()
    with _raise_field_limit():
        if (header := _find_header(lines, is_header)) is None:
            return None
        number, delimiter, names = header
        reader = csv.reader(lines[number:], delimiter=delimiter, skipinitialspace=True)
        rows = ((number + reader.line_num, list(map(str.strip, cells))) for cells in reader)
        return Table(names, [row for row in rows if any(row[1])], delimiter, number)


def has_header(path: str, is_header: HeaderTest) -> bool:
    """Return whether the start of a text file has a line that `is_header` accepts."""
    lines = read_file_head(path).decode("utf-8-sig", "replace").splitlines()
    return _find_header(lines, is_header) is not None


def _find_header(lines: list[str], is_header: HeaderTest) -> tuple[int, str, list[str]] | None:
    """Return the header's line number, delimiter and names."""
    for number, line in enumerate(lines[:_MAX_TITLE_ROWS], 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if is_header(names := list(map(str.strip, cells))):
                return number, delimiter, names
    return None


def _read_workbook(path: Path, is_header: HeaderTest, sheet: str | None) -> Table | None:
    from python_calamine import CalamineWorkbook

    record_input(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_archive_limits(archive, path.stat().st_size)
    tables = {}
    with CalamineWorkbook.from_path(path) as workbook:
        names = workbook.sheet_names
        if sheet and sheet not in names:
            raise UavcvError(f"{path}: has no sheet '{sheet}'; it has {format_names(names, 30)}")
        for name in [sheet] if sheet else names:
            values = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
            rows = ((n, list(map(_format_cell, cells))) for n, cells in enumerate(values, 1))
            if header := next((r for r in islice(rows, _MAX_TITLE_ROWS) if is_header(r[1])), None):
                tables[name] = Table(header[1], [r for r in rows if any(r[1])], None, header[0])
    if len(tables) > 1:
        raise UavcvError(
            f"{path}: has objects in several sheets ({format_names(tables, 30)});"
            f" name one, as in '{path}#{next(iter(tables))}'"
        )
    return next(iter(tables.values()), None)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return NumericCell(int(value) if value.is_integer() else value)
    return str(value).strip()
