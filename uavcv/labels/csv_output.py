"""Writing of objects or zones as one CSV table, in batches."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from uavcv.core.spreadsheet import escape_cell
from uavcv.labels.feature_table import Columns, Geometries, Record, open_spool, to_columns
from uavcv.labels.output_geometry import WGS84, OutputGeometry, compute_centroids

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_OBJECT_COLUMNS = ("image", "label", "score", *_CORNERS, "area_px", "area_m2")
_LONLAT, _PROJECTED = ("longitude", "latitude"), ("easting", "northing")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def write_csv(
    records: Iterable[Record], path: Path, is_object_table: bool, geometry: OutputGeometry
) -> None:
    """Write a row for each record, with its centroid in WGS 84 and in any other `geometry.crs`."""
    with open_spool(path, _OBJECT_COLUMNS + _LONLAT if is_object_table else ()) as spool:
        spool.extend(records, partial(_convert_batch, geometry), geometry.is_resolved)
        with path.open("wb") as file:
            file.write(b",".join(map(_format_cell, spool.types)) + b"\r\n")
            file.writelines(spool.map_columns(partial(_format_rows, spool.types)))


def _convert_batch(
    geometry: OutputGeometry, records: Sequence[Record]
) -> tuple[Columns, Geometries]:
    columns, geometries = to_columns(records)
    if any(boxes := columns.pop("box", [])):
        corners = zip_longest(*[box or () for box in boxes])
        columns |= zip(_CORNERS, map(list, corners), strict=False)
    if not np.isnan(lonlat := compute_centroids(geometries)).all():
        columns |= zip(_LONLAT, lonlat.T.tolist(), strict=True)
        if geometry.crs != WGS84:
            points = geometry.project(lonlat)
            points = points.round(8 if np.nanmax(np.abs(points)) <= 360 else 3)
            columns |= zip(_PROJECTED, points.T.tolist(), strict=True)
    return columns, [None] * len(geometries)


def _format_rows(types: dict[str, set[type]], columns: Columns) -> bytes:
    cells = (
        _format_numbers(values) if types[name] <= {int, float} else _format_cells(values)
        for name, values in columns.items()
    )
    return b"\r\n".join([*map(b",".join, zip(*cells, strict=True)), b""])


def _format_numbers(values: list[Any]) -> list[bytes]:
    """Format a column in one call, since the csv module's float formatting dominates its time."""
    return orjson.dumps(values)[1:-1].replace(b"null", b"").split(b",")


def _format_cells(values: list[Any]) -> list[bytes]:
    if not all(isinstance(value, str | None) for value in set(values)):  # 1 and True are one key.
        return list(map(_format_cell, values))
    return list(map({value: _format_cell(value) for value in set(values)}.__getitem__, values))


def _format_cell(value: Any) -> bytes:
    text = escape_cell(value)
    return ('"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text).encode()
