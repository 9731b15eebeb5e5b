"""Parsing of a table's rows as object records: boxes, points or WKT, in pixels or on a map."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import batched, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import shapely

from uavcv.core.class_names import normalize_name
from uavcv.core.detections import Feature
from uavcv.core.polygons import Geometry, to_coordinates
from uavcv.core.spreadsheet import unescape_cell
from uavcv.imagery.files import is_image
from uavcv.labels.decimals import NumberParser, parse_decimal
from uavcv.labels.layout import to_portable_path
from uavcv.labels.rows import InvalidGeometry
from uavcv.labels.table_columns import find_columns, make_column_key
from uavcv.labels.table_crs import find_crs
from uavcv.labels.tables import Table
from uavcv.labels.vector import to_geometries

_AREA_COLUMNS = ("area_px", "area_m2")
_JSON_COLUMNS = ("outline", "oriented_box", "point")
_SUMMARY_NAMES = ("total", "totals", "sum", "mean", "average")
_MAX_RATING = 10
"""A `confidence` column that exceeds 1, but not this, is a surveyor's rating and not a score."""
_SAMPLE_ROW_COUNT = 1000


class RowParser:
    """Parses the rows of one table, whose columns as a whole decide what a cell means.

    Args:
        default_image: The image of a table without an image column.
        resolve_image: Returns the path of the image that a cell names.
    """

    def __init__(
        self,
        table: Table,
        path: Path,
        default_image: str | None,
        resolve_image: Callable[[str], str],
        lenient: bool,
    ) -> None:
        self.table, self.default_image, self.lenient = table, default_image, lenient
        self.columns = columns = find_columns(table.names)
        self._has_box = bool(columns.box or columns.bbox)
        is_xy = not (self._has_box or columns.wkt or (columns.lonlat and not columns.image))
        self._xy = columns.xy if is_xy else ()
        numeric_names = (*columns.box, *self._xy, *columns.lonlat, columns.score, *_AREA_COLUMNS)
        self._numbers = NumberParser(
            lambda: self._list_cells(*numeric_names),
            "." if table.delimiter == "," else None,
        )
        if self._has_box and not (columns.image or default_image or columns.lonlat):
            raise ValueError("it has no image column; pass its image with --images")
        self._box_encoding = self._find_box_encoding()
        self._crs = None
        if table.rows and (self._xy or (columns.wkt and not self._has_box)):
            name = next(self._list_cells(columns.image), None)
            image = resolve_image(to_portable_path(name).as_posix()) if name else default_image
            stated_crs = set(self._list_cells(columns.crs))
            self._crs = find_crs(self._sample_coordinates(), path, image, stated_crs)

    def _list_cells(self, *names: str | None) -> Iterator[str]:
        indices = [index for index, name in enumerate(self.table.names) if name in names]
        for _, cells in self.table.rows if indices else ():
            yield from (cells[index] for index in indices if index < len(cells) and cells[index])

    def _sample_rows[Value](self, parse: Callable[[dict[str, str]], Value]) -> list[Value]:
        """Parse rows from throughout the table. An invalid one is reported when it is read."""
        values = []
        for _, cells in self.table.rows[:: 1 + len(self.table.rows) // _SAMPLE_ROW_COUNT]:
            with suppress(ValueError, KeyError):
                values.append(parse(self.to_named_cells(cells)))
        return values

    def _sample_coordinates(self) -> Any:
        return shapely.get_coordinates(self._sample_rows(self._parse_shape))

    def _find_box_encoding(self) -> str | None:
        """Return the encoding. Where the names do not state it, the values must prove it."""
        columns = self.columns
        if columns.box_encoding in ("cxcywh", "unanchored") and columns.angle:
            raise ValueError(
                f"its '{columns.angle}' has no known unit or direction;"
                " write the corners as x1, y1 to x4, y4"
            )
        if not self._has_box or columns.box_encoding not in (None, "unanchored"):
            return columns.box_encoding
        if make_column_key(columns.bbox or "") == "box" and not columns.box:  # The record field.
            return "xyxy"
        values = np.array(self._sample_rows(self._parse_box_values)).reshape(-1, 4)
        origins, sizes = values[:, :2], values[:, 2:]
        if columns.box and len(values) and not (origins < sizes / 2 - 1).any():
            raise ValueError(
                "its x and y may be the corner or the center of a box;"
                " rename them to xmin and ymin, or to x_center and y_center"
            )
        if not columns.box and len(values) and not (sizes <= origins).any():
            raise ValueError(
                f"its {columns.bbox} may end in a size or in a corner;"
                " split it into xmin, ymin, and either width, height or xmax, ymax"
            )
        return "xywh"

    @cached_property
    def _score_divisor(self) -> float | None:
        """100 for percentages, 1 for fractions, or None if the column is not a score."""
        name = self.columns.score or ""
        texts = list(self._list_cells(name))
        if any(text.endswith("%") for text in texts):
            return 100
        if make_column_key(name) == "score":
            return 1
        try:
            maximum = max((parse_decimal(text, name) for text in texts), default=0)
        except ValueError:  # In a column of numbers, the cell is an error of its row.
            return 1 if any(re.fullmatch(r"0[.,]\d+", text) for text in texts) else None
        return 1 if maximum <= 1 else 100 if _MAX_RATING < maximum <= 100 else None

    def to_named_cells(self, cells: list[str]) -> dict[str, str]:
        """Return the cells that are not empty, by column name."""
        pairs = zip_longest(self.table.names, cells, fillvalue="")
        return {name: unescape_cell(text) for name, text in pairs if name and text}

    def parse_row(self, cells: list[str]) -> Feature:
        """Return a record. That of an image without objects has a box of four zeros."""
        if any(cells[len(self.table.names) :]):
            raise ValueError("it has more cells than the header")
        if cells[0].rstrip(":").casefold() in _SUMMARY_NAMES:
            raise ValueError(f"it is a row of '{cells[0]}'; remove it")
        columns = self.columns
        row: dict[str, Any] = self.to_named_cells(cells)
        image = row.pop(columns.image, None) if columns.image else self.default_image
        coordinate_names = (*columns.box, *self._xy, *columns.lonlat, columns.bbox, columns.wkt)
        if (
            columns.image
            and is_image(image or "")
            and not row.keys() & {columns.label, *coordinate_names}
        ):
            row |= {"label": "", "box": [0, 0, 0, 0]}
            geometry = None
        else:
            self._parse_properties(row)
            geometry = self._parse_geometry(row)
        if not columns.image and not row.keys() & {"box", "point"}:
            image = None  # The objects are projected to any raster that they lie on.
        if image:
            row["image"] = to_portable_path(image).as_posix()
        elif row.keys() & {"box"} or (self._xy and not self._crs):
            raise ValueError("its image is empty")
        return {"type": "Feature", "geometry": geometry, "properties": row}

    def _parse_properties(self, row: dict[str, Any]) -> None:
        label, score = self.columns.label, self.columns.score
        if label and label.lower() in ("label", "class"):
            if label not in row:  # Such as a row of totals.
                raise ValueError("its label is empty")
            row["label"] = normalize_name(row.pop(label))
        elif label in row:  # It stays an attribute too, for --label-field.
            row["label"] = normalize_name(row[label])
        if score in row and self._score_divisor:
            value = parse_decimal(row.pop(score).removesuffix("%"), score)
            row["score"] = value if self._score_divisor == 1 else round(value / 100, 9)
        for name in row.keys() & _AREA_COLUMNS:
            row[name] = self._numbers.parse_number(row[name], name)
        for name in row.keys() & _JSON_COLUMNS:
            if name != "point" or row[name].startswith("["):  # It may be a survey point's name.
                row[name] = orjson.loads(row[name])
        if "ignore" in row:
            row["ignore"] = row["ignore"].lower() in ("true", "1")
        if row.get("track_id", "").isdecimal():
            row["track_id"] = int(row["track_id"])

    def _parse_geometry(self, row: dict[str, Any]) -> Any:
        """Replace the coordinate cells with record fields, and return the GeoJSON geometry."""
        columns, geometry = self.columns, None
        if columns.lonlat and row.keys() >= set(columns.lonlat):
            lonlat = [parse_decimal(row.pop(name), name) for name in columns.lonlat]
            if not (abs(lonlat[0]) <= 360 and abs(lonlat[1]) <= 90):
                raise ValueError(f"{lonlat} is not a longitude and a latitude")
            geometry = {"type": "Point", "coordinates": lonlat}
        if self._has_box and (not geometry or row.keys() & {*columns.box, columns.bbox}):
            row |= self._parse_box(row)
            with suppress(ValueError, KeyError):  # DeepForest adds the box or the polygon as WKT.
                shape = self._parse_shape(dict(row))
                if np.allclose(shape.bounds, row["box"], rtol=0, atol=1):
                    del row[columns.wkt or ""]
                    row |= {k: v for k, v in _to_pixel_fields(shape).items() if k != "box"}
        elif (self._xy or columns.wkt) and not self._has_box:
            shape = self._parse_shape(row)
            if self._crs:
                return to_geometries(np.array([shape]), self._crs)[0]
            row |= _to_pixel_fields(shape)
        elif not geometry:
            raise ValueError("it has no coordinates")
        return geometry

    def _parse_box_values(self, row: dict[str, Any]) -> list[float]:
        if self.columns.box:
            return [self._numbers.parse_number(row.pop(name), name) for name in self.columns.box]
        text = row.pop(name := self.columns.bbox or "")
        if corners := dict(re.findall(r"""["']([xy][1-4])["']\s*:\s*([^\s,}]+)""", text)):
            keys = [f"{axis}{n}" for n in range(1, 5 if "x3" in corners else 3) for axis in "xy"]
            return [parse_decimal(corners[key], name) for key in keys]
        if len(values := re.findall(r"[^\s,;()\[\]]+", text)) != 4:
            raise ValueError(f"{name}: expected four numbers, got '{text}'")
        return [parse_decimal(value, name) for value in values]

    def _parse_box(self, row: dict[str, Any]) -> dict[str, Any]:
        values, fields = self._parse_box_values(row), {}
        match self._box_encoding, values:
            case "xywh", [x, y, width, height]:
                values = [x, y, x + width, y + height]
            case "cxcywh", [x, y, width, height]:
                values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            case _, [_, _, _, _, _, _, _, _]:
                fields = {"oriented_box": list(map(list, batched(values, 2, strict=True)))}
                values = [function(values[axis::2]) for function in (min, max) for axis in (0, 1)]
        x0, y0, x1, y1 = values
        if not math.isfinite(sum(values)) or not (self.lenient or (x0 <= x1 and y0 <= y1)):
            raise InvalidGeometry("its box is not finite or has a negative size")
        return {"box": [min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)], **fields}

    def _parse_shape(self, row: dict[str, Any]) -> Geometry:
        if self._xy:
            xy = [self._numbers.parse_number(row.pop(name), name) for name in self._xy]
            shape = shapely.Point(xy)
        elif (shape := shapely.from_wkt(row.pop(self.columns.wkt or ""), "fix")) is None:
            raise ValueError(f"its {self.columns.wkt} is not WKT")
        if not np.isfinite(shape.bounds).all():
            raise InvalidGeometry("its geometry is empty or not finite")
        return shapely.force_2d(shape)


def _to_pixel_fields(shape: Geometry) -> dict[str, Any]:
    box = list(shape.bounds)
    if shape.geom_type == "Point":
        return {"box": box, "point": box[:2]}
    if shape.geom_type not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"its geometry is a {shape.geom_type}, expected a polygon or a point")
    if shape.normalize().equals_exact(shape.envelope.normalize(), 0):
        return {"box": box}
    return {"box": box, "outline": to_coordinates(np.array([shape]))[0]}
