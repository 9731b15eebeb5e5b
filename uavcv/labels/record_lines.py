"""Box records as lines of JSON, which are read and written without building a dict for each.

Only the properties that `Detections` has columns for are decoded. Any other record, such as an
outline or an invalid box, goes through `labels/records`, which also reports the errors.
"""

import math
import struct
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, groupby
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import orjson

from uavcv.core.boxes import FloatArray, compute_box_areas
from uavcv.core.detections import Detections

MAX_NESTING_DEPTH = 250
BOX_ROW = struct.Struct("6d")
"""A box, its score and its area. Packing is twice as fast as NumPy's conversion of tuples."""
_NON_DECIMAL_CHARACTERS = b'"{neE'  # Of strings, objects, null, booleans and exponents.
_PREFIX = b'{"type":"Feature","geometry":'
_COMPACT_PREFIXES = (_PREFIX + b"null", _PREFIX + b"{")


_Point = tuple[float, float]
_Field = tuple[str, Any, Any]
"""A property's name, type and default."""


class _Coordinates(msgspec.Struct, gc=False):
    coordinates: msgspec.Raw


class _Quadrilateral(msgspec.Struct, gc=False):
    type: Literal["Polygon"]
    coordinates: tuple[tuple[_Point, _Point, _Point, _Point, _Point]]


class _Properties(msgspec.Struct, gc=False):
    image: str
    label: Annotated[str, msgspec.Meta(min_length=1)]
    box: tuple[float, float, float, float]
    score: float = math.nan
    area_px: float = math.nan
    # A record with a value for one of these is not a plain box.
    ignore: None = None
    outline: None = None
    oriented_box: None = None
    point: None = None


class _Feature[G, P](msgspec.Struct, gc=False, forbid_unknown_fields=True):
    type: Literal["Feature"]
    geometry: G
    properties: P


class BoxColumns(NamedTuple):
    """A row for each line, in a form that is quick to pickle."""

    runs: list[tuple[str, int]]
    """The image and the number of consecutive lines. It is empty if they are not plain boxes."""
    labels: list[str]
    values: bytes
    """Each row's `BOX_ROW`."""


_BoxRecord = _Feature[_Coordinates | None, _Properties]
_OTHER_RECORD = _BoxRecord("Feature", None, _Properties("", "", (0, 0, 0, 0)))
_decode_box_record = msgspec.json.Decoder(_BoxRecord).decode
_decode_geometry = msgspec.json.Decoder(_Feature[_Coordinates | None, msgspec.Raw]).decode


def decode_box_columns(lines: Sequence[bytes]) -> BoxColumns:
    records: list[_BoxRecord] = []
    decoded = map(_decode_box_record, lines)
    while len(records) < len(lines):
        try:
            records.extend(decoded)  # It keeps the records before an error.
        except ValueError, RecursionError:
            records.append(_OTHER_RECORD)
    if _needs_validation(records, lines):
        pairs = zip(records, lines, strict=True)
        records = [_OTHER_RECORD if _needs_validation([r], [line]) else r for r, line in pairs]
    rows, pack_row = [record.properties for record in records], BOX_ROW.pack
    return BoxColumns(
        [(image, len(list(run))) for image, run in groupby([row.image for row in rows])],
        [sys.intern(row.label) for row in rows],
        b"".join([pack_row(*row.box, row.score, row.area_px) for row in rows]),
    )


def _needs_validation(records: Sequence[_BoxRecord], lines: Sequence[bytes]) -> bool:
    coordinates = b"".join([record.geometry.coordinates for record in records if record.geometry])
    return any(character in coordinates for character in _NON_DECIMAL_CHARACTERS) or any(
        line.count(b"[") + line.count(b"{") > MAX_NESTING_DEPTH
        for record, line in zip(records, lines, strict=True)
        if len(line) > 2 * MAX_NESTING_DEPTH and record is not _OTHER_RECORD
    )


def from_box_columns(
    labels: Sequence[str], values: bytearray, lines: Sequence[bytes]
) -> Detections | None:
    """Return the objects, with `lines` as their records, or None if only some state an area."""
    rows = np.frombuffer(values).reshape(len(lines), -1)
    boxes, scores, areas = rows[:, :4].copy(), rows[:, 4], rows[:, 5]
    if (is_area_missing := np.isnan(areas)).any():
        if not is_area_missing.all():
            return None
        lines = update_lines(lines, area_px=compute_box_areas(boxes).round(2))
    return Detections.from_arrays(
        boxes, labels, scores=scores, annotated_areas=areas, records=lines
    )


def update_lines(
    lines: Sequence[bytes], rings: FloatArray | None = None, **columns: FloatArray
) -> list[bytes]:
    """Append new properties, and replace null geometries with the (N, points, 2) `rings`."""
    if not all(line.startswith(_COMPACT_PREFIXES) and line.endswith(b"}}") for line in lines):
        members = {"type": None, "geometry": None}  # Another program's order or spacing.
        lines = [orjson.dumps(members | orjson.loads(line)) for line in lines]
    template = b"%%b%b}}" % b"".join(b',"%b":%%b' % name.encode() for name in columns)
    start = 0 if rings is None else len(_PREFIX + b"null")
    texts = [[line[start:-2] for line in lines], *map(_encode_rows, columns.values())]
    if rings is not None:
        template = _PREFIX + b'{"type":"Polygon","coordinates":[[[%b]]]}' + template
        texts.insert(0, _encode_rows(rings))
    return list(map(template.__mod__, zip(*texts, strict=True)))


def has_geometries(lines: Sequence[bytes]) -> bool:
    return all(_decode_geometry(line).geometry for line in lines)


def parse_quadrilaterals(
    lines: Sequence[bytes], numeric_names: Sequence[str] = ()
) -> tuple[dict[str, FloatArray], FloatArray] | None:
    """Return the properties `numeric_names`, with NaN where absent, and the (N, 5, 2) rings.

    Returns None unless all geometries are polygons of that shape.
    """
    fields = tuple((name, float, math.nan) for name in numeric_names)
    if not (result := _decode_columns(lines, fields, is_exhaustive=False)):
        return None
    return {name: np.array(values) for name, values in result[0].items()}, result[1]


def parse_columns(
    lines: Sequence[bytes], box_as_text: bool
) -> tuple[dict[str, list[Any]], FloatArray] | None:
    """As `parse_quadrilaterals`, with all properties. Every line must have the same ones."""
    types: dict[str, Any] = {"box": msgspec.Raw} if box_as_text else {}
    names = orjson.loads(lines[0])["properties"]
    fields = tuple((name, types.get(name, Any), msgspec.NODEFAULT) for name in names)
    if (result := _decode_columns(lines, fields, is_exhaustive=True)) and box_as_text:
        result[0]["box"] = b"\n".join(result[0]["box"]).replace(b" ", b"").decode().split("\n")
    return result


def _decode_columns(
    lines: Sequence[bytes], fields: tuple[_Field, ...], is_exhaustive: bool
) -> tuple[dict[str, list[Any]], FloatArray] | None:
    try:
        features = list(map(_create_row_decoder(fields, is_exhaustive), lines))
    except ValueError:
        return None
    rows = [feature.properties for feature in features]
    columns = {name: list(map(attrgetter(f"_{n}"), rows)) for n, (name, *_) in enumerate(fields)}
    points = chain.from_iterable([feature.geometry.coordinates[0] for feature in features])
    rings = np.fromiter(chain.from_iterable(points), np.float64, 10 * len(rows)).reshape(-1, 5, 2)
    return (columns, rings) if rows else None


@lru_cache(16)
def _create_row_decoder(fields: tuple[_Field, ...], is_exhaustive: bool) -> Callable[[bytes], Any]:
    members = [
        (f"_{index}", value_type, msgspec.field(name=name, default=default))
        for index, (name, value_type, default) in enumerate(fields)
    ]
    row_type = msgspec.defstruct("Row", members, gc=False, forbid_unknown_fields=is_exhaustive)
    return msgspec.json.Decoder(_Feature[_Quadrilateral, row_type]).decode  # type: ignore[valid-type]


def _encode_rows(values: FloatArray) -> list[bytes]:
    """Return the JSON of each row, without its outer brackets.

    >>> _encode_rows(np.array([[[1.5, 2], [3, 4]], [[5, 6], [7, 8]]]))
    [b'1.5,2.0],[3.0,4.0', b'5.0,6.0],[7.0,8.0']
    """
    text = orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)
    depth = values.ndim
    return text[depth:-depth].split(b"]" * (depth - 1) + b"," + b"[" * (depth - 1))
