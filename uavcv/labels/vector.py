"""Conversion between GeoJSON geometries and shapes, and GDAL's options for vector files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import orjson
import shapely

from uavcv.core.detections import Feature
from uavcv.core.polygons import GeometryArray
from uavcv.core.runtime import share_across_threads
from uavcv.imagery.georef import get_transformer
from uavcv.labels import geopackage


def to_shapes(geometries: Iterable[Any]) -> GeometryArray:
    geometry_list = list(geometries)
    with suppress(TypeError, KeyError, ValueError):  # Fast path for boxes: ten times faster.
        rings = np.array(
            [
                geometry["coordinates"]
                for geometry in geometry_list
                if geometry["type"] == "Polygon"
            ],
            float,
        )
        if rings.shape == (len(geometry_list), 1, 5, 2) and np.isfinite(rings).all():
            return shapely.polygons(rings[:, 0])
    texts = [orjson.dumps(geometry) if geometry else None for geometry in geometry_list]
    try:
        return shapely.from_geojson(np.array(texts, object))
    except shapely.errors.GEOSException as error:
        is_open = "closed" in str(error)
        reason = "polygon ring is not closed" if is_open else "geometry is not GeoJSON"
        raise ValueError(f"a {reason}") from None


def to_geometries(shapes: GeometryArray, crs: str | None) -> list[Any]:
    """Convert shapes in `crs` to GeoJSON geometries in WGS 84."""
    if crs:
        shapes = shapely.transform(
            shapes, get_transformer(crs, "OGC:CRS84").transform, interleaved=False
        )
    check_degrees(shapes)
    return [text and orjson.loads(text) for text in shapely.to_geojson(shapes)]


def check_degrees(shapes: GeometryArray) -> None:
    if (np.abs(shapely.bounds(shapes)) > [360, 90, 360, 90]).any():
        raise ValueError(
            "its coordinates are not longitude and latitude, and it names no other CRS"
        )


def reproject_to_wgs84(features: list[Feature], crs_member: Any) -> list[Feature]:
    """Reproject features from the CRS in a GeoJSON `crs` member, which QGIS writes."""
    crs = _parse_crs_member(crs_member)
    source_geometries = (
        feature.get("geometry") if isinstance(feature, dict) else None for feature in features
    )
    if not crs or crs.endswith(("CRS84", ":4326")):
        to_geometries(
            to_shapes(islice(filter(None, source_geometries), 1)), None
        )  # Validation only.
        return features
    geometries = to_geometries(to_shapes(source_geometries), crs)
    return [f | {"geometry": geometry} for f, geometry in zip(features, geometries, strict=True)]


def _parse_crs_member(crs_member: Any) -> str | None:
    match crs_member:
        case {"properties": {"name": str(name)}} | str(name):
            return name
        case {"properties": {"code": code}}:
            return f"EPSG:{code}"
    return None


def serialize_collection(features: Iterable[Feature], **members: Any) -> Iterator[bytes]:
    """Yield a FeatureCollection as chunks of JSON."""
    yield orjson.dumps({"type": "FeatureCollection", **members})[:-1] + b',"features":['
    for index, feature in enumerate(features):
        yield (b",\n" if index else b"\n") + orjson.dumps(feature)
    yield b"\n]}\n"


@share_across_threads
def override_gdal_options() -> Iterator[None]:
    """Make GeoPackages reproducible, and keep a KML ground overlay from being read as a polygon."""
    import pyogrio

    options = {"OGR_CURRENT_DATE": geopackage.LAST_CHANGE, "LIBKML_READ_GROUND_OVERLAY": False}
    options["OGR_SQLITE_SYNCHRONOUS"] = False  # The writer syncs the file once, not each batch.
    options["OGR_SQLITE_CACHE"] = 32  # In MB. A large spatial index would thrash the default of 2.
    options["OGR_SQLITE_PRAGMA"] = "page_size=16384"  # Inserts take a tenth less time.
    previous_options = {name: pyogrio.get_gdal_config_option(name) for name in options}
    pyogrio.set_gdal_config_options(options)
    yield
    pyogrio.set_gdal_config_options(previous_options)
