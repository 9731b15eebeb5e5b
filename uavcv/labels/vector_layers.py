"""Reading of vector GIS files through GDAL, optionally zipped. `FILE#LAYER` selects a layer."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import shapely

from uavcv.core.boxes import Array
from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, format_names, warn, wrap_read_errors
from uavcv.core.inputs import record_input
from uavcv.core.output import get_format_suffix
from uavcv.imagery.files import is_image
from uavcv.labels.geoparquet import read_geoparquet
from uavcv.labels.layout import get_basename
from uavcv.labels.tables import WORKBOOK_SUFFIXES
from uavcv.labels.vector import override_gdal_options, to_geometries

_LAYER_SUFFIXES = (".gpkg", ".shp", ".fgb", ".kml")
_ZIP_SUFFIXES = (".zip", ".kmz")
_PARQUET_SUFFIXES = (".parquet", ".geoparquet")
SUFFIXES = _LAYER_SUFFIXES + _ZIP_SUFFIXES + _PARQUET_SUFFIXES
_SUFFIX_PATTERN = "|".join(map(re.escape, SUFFIXES + WORKBOOK_SUFFIXES))
_LAYER_PATH = re.compile(rf"(.*?(?:{_SUFFIX_PATTERN}))#(.+)", re.IGNORECASE)
_KML_BUILTIN_FIELDS = ("id", "tessellate", "extrude", "visibility")
_JSON_FIELDS = ("box", "outline", "oriented_box", "point")
_FULL_NAMES = {"oriented_b": "oriented_box"}  # A Shapefile's names have 10 bytes.
_SHAPEFILE_HEADER_BYTES = 28


class _Layer(NamedTuple):
    source: str
    """The GDAL path of its file."""
    name: str

    @property
    def is_kml(self) -> bool:
        return self.source.lower().endswith(".kml")


def split_layer_path(path: Path) -> tuple[Path, str | None]:
    """Split a path into the file and the optional name of a layer, or of a workbook's sheet.

    >>> split_layer_path(Path("plots.gpkg#north"))[1]
    'north'
    """
    match = None if path.exists() else _LAYER_PATH.fullmatch(path.as_posix())
    return (Path(match[1]), match[2]) if match else (path, None)


def read_features(path: Path) -> Iterator[Feature]:
    """Yield the features of one layer, or of all layers of a KML file."""
    import pyogrio  # Imported lazily: it loads its own copy of GDAL.

    file, layer_name = split_layer_path(path)
    record_input(file)
    if get_format_suffix(file) in _PARQUET_SUFFIXES:
        with wrap_read_errors(file, "GeoParquet"):
            for columns, wkb, crs in read_geoparquet(file):
                yield from _build_features(columns, np.array(wkb, object), crs, file)
        return
    with wrap_read_errors(file, "a GIS file"), _translate_gdal_errors(), override_gdal_options():
        layers = [
            _Layer(source, name)
            for source in _list_sources(file)
            for name, geometry in pyogrio.list_layers(source)
            if geometry
        ]
        if not layers and get_format_suffix(file) == ".gpkg":
            raise ValueError("it contains no vector layer")
        for layer in _select_layers(file, layers, layer_name):
            yield from _read_layer(layer, file)


@contextmanager
def _translate_gdal_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, zipfile.BadZipFile) as error:
        if re.search("not recognized as|not a zip file|image is malformed", str(error)):
            raise ValueError("it is corrupt, or contains no vector layer") from None
        raise ValueError(re.sub(r"^ERROR parsing kml .* :", "bad XML: ", str(error))) from None


def _list_sources(file: Path) -> list[str]:
    """Return the paths for GDAL to open."""
    # A partial Shapefile is a zip of its files.
    if get_format_suffix(file) in _ZIP_SUFFIXES or file.name.lower().endswith(".shp.partial"):
        return _list_zip_sources(file)
    if get_format_suffix(file) == ".shp":
        with file.open("rb") as stream:
            header = stream.read(_SHAPEFILE_HEADER_BYTES)
        sibling_names = [path.name for path in file.parent.iterdir()]
        _check_shapefile(file, file.name, sibling_names, header, file.stat().st_size)
    absolute_path = str(file.absolute())
    # pyogrio would parse a path with these characters as a URL, and truncate it.
    return [f"/vsisubfile/0,{absolute_path}" if {"!", ";"} & set(absolute_path) else absolute_path]


def _list_zip_sources(file: Path) -> list[str]:
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if not get_basename(name).startswith(".")]
        members = sorted(name for name in names if name.lower().endswith(_LAYER_SUFFIXES))
        if not members or (get_format_suffix(file) == ".zip" and any(map(is_image, names))):
            raise UavcvError(f"{file}: unzip it first; only GIS layers are read from a zip")
        for name in (name for name in members if name.lower().endswith(".shp")):
            with archive.open(name) as stream:
                header = stream.read(_SHAPEFILE_HEADER_BYTES)
            _check_shapefile(file, name, names, header, archive.getinfo(name).file_size)
    return [f"/vsizip/{{{file.absolute()}}}/{name}" for name in members]


def _check_shapefile(
    file: Path, name: str, sibling_names: list[str], header: bytes, size: int
) -> None:
    """Reject a truncated or incomplete Shapefile, which GDAL reads with silent data loss."""
    if size < max(_SHAPEFILE_HEADER_BYTES, 2 * int.from_bytes(header[-4:])):
        raise ValueError("it is truncated, or is not a Shapefile")
    stem, lowercase_names = name[:-4], {sibling.lower() for sibling in sibling_names}
    if f"{stem}.shx".lower() not in lowercase_names:
        raise UavcvError(f"{file}: lacks {stem}.shx; copy all the files of the Shapefile")
    if f"{stem}.dbf".lower() not in lowercase_names:
        raise UavcvError(f"{file}: lacks {stem}.dbf; copy all the files of the Shapefile")


def _select_layers(file: Path, layers: list[_Layer], layer_name: str | None) -> list[_Layer]:
    if layer_name is None:
        if len(layers) == 1 or all(layer.is_kml for layer in layers):
            return layers
        raise UavcvError(
            f"{file}: has several layers ({format_names((layer.name for layer in layers), 30)});"
            f" name one, as in '{file}#{layers[0].name}'"
        )
    selected = [layer for layer in layers if layer.name == layer_name]
    selected = selected or [
        layer for layer in layers if layer.name.casefold() == layer_name.casefold()
    ]
    if not selected:
        names = format_names((layer.name for layer in layers), 30)
        raise UavcvError(f"{file}: has no layer '{layer_name}'; it has {names}")
    if len(selected) > 1:
        raise UavcvError(
            f"{file}: has several layers called '{layer_name}'; unzip it, and name one"
        )
    return selected


def _read_layer(layer: _Layer, file: Path) -> Iterator[Feature]:
    import pyogrio.raw

    meta, _, wkb, columns = pyogrio.raw.read(layer.source, layer.name, datetime_as_string=True)
    values = {name: column.tolist() for name, column in zip(meta["fields"], columns, strict=True)}
    if layer.is_kml:
        values = {
            name: column for name, column in values.items() if name not in _KML_BUILTIN_FIELDS
        }
    if layer.source.lower().endswith(".shp"):
        values = {_FULL_NAMES.get(name, name): column for name, column in values.items()}
    return _build_features(values, wkb, meta["crs"], file)


def _build_features(
    values: dict[str, list[Any]], wkb: Array, crs: str | None, file: Path
) -> Iterator[Feature]:
    shapes = shapely.from_wkb(wkb, on_invalid="ignore")
    if unclosed_count := np.count_nonzero(shapely.is_missing(shapes) & wkb.astype(bool)):
        warn(
            f"{file}: {unclosed_count} polygons have unclosed rings, which are closed automatically"
        )
        shapes = shapely.from_wkb(wkb, on_invalid="fix")
    for row, geometry in enumerate(to_geometries(shapes, crs)):
        properties = {
            name: orjson.loads(value) if name in _JSON_FIELDS and str(value)[:1] == "[" else value
            for name, column in values.items()
            if (value := column[row]) is not None and value == value
        }
        yield {"type": "Feature", "geometry": geometry, "properties": properties}
