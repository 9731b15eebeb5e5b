"""Writing of GeoPackage, Shapefile, FlatGeobuf, GeoParquet and KML layers, in Arrow batches."""

import html
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any

from uavcv.core.errors import UavcvError, describe_error, format_names, warn
from uavcv.core.output import check_disk_space, create_temporary_directory
from uavcv.labels import geopackage
from uavcv.labels.feature_table import (
    Columns,
    ColumnSpool,
    Geometries,
    Record,
    open_spool,
    to_columns,
    to_texts,
)
from uavcv.labels.geoparquet import write_geoparquet
from uavcv.labels.output_geometry import WGS84, OutputGeometry, to_wkb
from uavcv.labels.vector import override_gdal_options

OBJECTS_LAYER = "objects"
_DRIVERS = {".gpkg": "GPKG", ".shp": "ESRI Shapefile", ".fgb": "FlatGeobuf", ".kml": "KML"}
SUFFIXES = (*_DRIVERS, ".parquet")
_INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_REQUIRED_COLUMNS = ("image", "label", "score")
_SINGLE_TYPES = ("Point", "LineString", "Polygon")
_WKB_TYPES = dict(enumerate((*_SINGLE_TYPES, *(f"Multi{name}" for name in _SINGLE_TYPES)), 1))
_DBF_NAME_BYTES, _DBF_TEXT_BYTES = 10, 254
_LAYER_OPTIONS = {
    ".shp": {"ENCODING": "UTF-8", "DBF_DATE_LAST_UPDATE": "2000-01-01", "2GB_LIMIT": "YES"},
    # The index would reorder the objects, and cannot hold those without a location.
    ".fgb": {"SPATIAL_INDEX": "NO"},
}


def write_layer(
    records: Iterable[Record],
    path: Path,
    suffix: str,
    layer: str,
    target: Path,
    geometry: OutputGeometry,
) -> None:
    """Write a layer to `path`, which will replace `target`. A GeoPackage keeps its other layers.

    A Shapefile's other files are written beside `path`.
    """

    def convert_batch(batch: Sequence[Record]) -> tuple[Columns, Geometries]:
        columns, geometries = to_columns(batch, box_as_text=True)
        wkb = to_wkb(geometry.convert(geometries))
        if suffix == ".kml" and None in wkb:
            image = columns["image"][wkb.index(None)] if "image" in columns else target
            raise UavcvError(f"{image}: has no location, which KML requires; write .geojson")
        return columns, wkb

    with open_spool(path, _REQUIRED_COLUMNS if layer == OBJECTS_LAYER else ()) as spool:
        spool.extend(records, convert_batch, geometry.is_resolved)
        writer = _LayerWriter(spool, suffix, layer, target, geometry.resolved_crs)
        with _stage_files(path, suffix) as staged_path:
            if suffix != ".gpkg" or not geopackage.update_layer(
                target, staged_path, layer, lambda: writer.write(staged_path)
            ):
                writer.write(staged_path)


@contextmanager
def _stage_files(path: Path, suffix: str) -> Iterator[Path]:
    """Yield a path in a directory that also receives GDAL's journals, then move the results."""
    is_url_like = {"!", ";"} & set(str(path.parent))  # pyogrio would truncate such a path.
    with create_temporary_directory(None if is_url_like else path.parent) as directory:
        yield (staged_path := directory / f"layer{suffix}")
        for file in directory.iterdir():
            shutil.move(file, path if file == staged_path else path.with_suffix(file.suffix))


@dataclass
class _LayerWriter:
    spool: ColumnSpool
    suffix: str
    layer: str
    target: Path
    crs: str
    _text_widths: dict[str, int] = field(default_factory=dict)

    @property
    def geometry_type(self) -> str:
        """The one type of all geometries, once single ones are promoted to multi-part."""
        codes = self.spool.geometry_codes or {3}
        is_uniform = codes <= _WKB_TYPES.keys() and len({code % 3 for code in codes}) == 1
        return _WKB_TYPES[max(codes)] if is_uniform else "Unknown"

    def write(self, path: Path) -> None:
        if self.suffix == ".shp":
            self._fit_shapefile_limits()
        names = self._choose_field_names()
        [geometry_name] = _make_unique(["geom" if self.suffix == ".gpkg" else "geometry"], names)
        try:
            batches = self._create_stream(names, geometry_name)
            if self.suffix == ".parquet":
                types = [] if self.geometry_type == "Unknown" else [self.geometry_type]
                crs = None if self.crs == WGS84 else self.crs
                write_geoparquet(batches, path, geometry_name, types, crs)
            else:
                self._write_with_gdal(batches, path, names, geometry_name)
        except OSError:
            raise
        except Exception as error:
            for file in path.parent.iterdir():
                check_disk_space(file)
            reason = describe_error(error).replace(str(path), str(self.target))
            raise UavcvError(f"{self.target}: cannot be written: {reason}") from error

    def _write_with_gdal(
        self, batches: Any, path: Path, names: list[str], geometry_name: str
    ) -> None:
        import pyogrio.raw

        options = _LAYER_OPTIONS.get(self.suffix, {})
        if self.suffix == ".gpkg":
            fid_name = "object_id" if "fid" in map(str.lower, names) else "fid"
            options = {"FID": _make_unique([fid_name], names)[0], "GEOMETRY_NAME": geometry_name}
        with warnings.catch_warnings(action="ignore"), override_gdal_options():
            pyogrio.raw.write_arrow(
                batches,
                str(path),
                layer=self.layer,
                driver=_DRIVERS[self.suffix],
                geometry_name=geometry_name,
                geometry_type=self.geometry_type,
                crs=self.crs,
                layer_options=options,
            )
            # GDAL does not report a full disk. A GeoPackage is rolled back; other files are cut.
            if self.suffix == ".gpkg" and (
                pyogrio.read_info(str(path), self.layer)["features"] != self.spool.row_count
            ):
                raise ValueError("the disk may be full")
        for file in path.parent.iterdir():
            size = file.stat().st_size
            check_disk_space(file)
            with file.open("r+b") as stream:
                stream.truncate(size)
                os.fsync(stream.fileno())

    def _fit_shapefile_limits(self) -> None:
        """Measure the text columns, which GDAL would truncate silently."""
        if self.geometry_type == "Unknown":
            raise UavcvError(
                f"{self.target}: a Shapefile cannot mix points, lines and polygons;"
                " pass --centroids, or write .gpkg"
            )
        types = self.spool.types
        widths = {name: 1 for name in types if _choose_type(types[name]) == "string"}
        for columns, _ in self.spool:
            for name in widths:
                texts = filter(None, to_texts(list(set(columns[name]))))
                widths[name] = max(5, widths[name], *(len(text.encode()) for text in texts))
        for name in (name for name, width in widths.items() if width > _DBF_TEXT_BYTES):
            limit = f"'{name}' exceeds a Shapefile's {_DBF_TEXT_BYTES} bytes of text"
            if name != "outline":
                raise UavcvError(f"{self.target}: {limit}; write .gpkg")
            warn(f"{self.target}: {limit}, so polygons are stored only in map coordinates")
            del types[name]
        self._text_widths = widths

    def _choose_field_names(self) -> list[str]:
        names = list(self.spool.types)
        if self.suffix == ".kml":  # GDAL's KML driver escapes values, but not names.
            return [html.escape(_INVALID_XML_CHARACTERS.sub("\ufffd", name)) for name in names]
        if self.suffix != ".shp":
            return _make_unique(names, [])
        short_names = _make_unique(names, [], _DBF_NAME_BYTES)
        if changes := [f"{a} to {b}" for a, b in zip(names, short_names, strict=True) if a != b]:
            warn(f"{self.target}: a Shapefile shortens {format_names(changes, 10)}")
        return short_names

    def _create_stream(self, names: list[str], geometry_name: str) -> Any:
        from arro3.core import Array, DataType, Field, RecordBatch, RecordBatchReader, Schema

        fields = []
        for name, (key, types) in zip(names, self.spool.types.items(), strict=True):
            width = self._text_widths.get(key)
            metadata = {"GDAL:OGR:width": str(width)} if width else None
            fields.append(Field(name, getattr(DataType, _choose_type(types))(), metadata=metadata))
        schema = Schema([*fields, Field(geometry_name, DataType.binary())])
        is_promoted = len(self.spool.geometry_codes) > 1 and self.geometry_type != "Unknown"

        def iter_record_batches() -> Iterator[Any]:
            for columns, wkb in self.spool:
                for name, types in self.spool.types.items():
                    if len(types) > 1 and _choose_type(types) == "string":
                        columns[name] = to_texts(columns[name])
                values = [*columns.values(), list(map(_promote_wkb, wkb)) if is_promoted else wkb]
                yield RecordBatch(
                    list(map(Array, values, schema.types, strict=True)), schema=schema
                )

        return RecordBatchReader.from_batches(schema, iter_record_batches())


def _choose_type(types: set[type]) -> str:
    """Return the name of the Arrow type for a column with values of `types`."""
    if types in ({int}, {bool}):
        return "int64" if int in types else "bool"
    return "float64" if types and types <= {int, float, bool} else "string"


def _promote_wkb(wkb: bytes | None) -> bytes | None:
    """Wrap a little-endian single geometry in a multi-part one."""
    return bytes([1, wkb[1] + 3, 0, 0, 0, 1, 0, 0, 0]) + wkb if wkb and wkb[1] <= 3 else wkb


def _make_unique(names: list[str], reserved: list[str], max_bytes: int = 2**16) -> list[str]:
    """Shorten the names, and number those that repeat another in any letter case.

    >>> _make_unique(["label", "Label", "geom", "ndvi_mean", "ndvi_median"], ["GEOM"], 7)
    ['label', 'Label_2', 'geom_2', 'ndvi_me', 'ndvi__2']
    """
    used_names, unique_names = set(map(str.lower, reserved)), []
    for name in names:
        candidates = (
            name.encode()[: max_bytes - len(suffix)].decode(errors="ignore") + suffix
            for suffix in chain([""], map("_{}".format, count(2)))
        )
        unique_names.append(next(c for c in candidates if c.lower() not in used_names))
        used_names.add(unique_names[-1].lower())
    return unique_names
