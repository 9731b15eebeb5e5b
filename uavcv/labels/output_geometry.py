"""The CRS and the geometry type of GIS output.

An array of geometries is either shapes or, several times as fast, (N, 5, 2) rings of boxes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import shapely

from uavcv.core.boxes import Array, FloatArray
from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, UsageError
from uavcv.imagery.georef import get_transformer
from uavcv.labels.vector import to_shapes

WGS84, LOCAL_UTM = "EPSG:4326", "utm"
_CRS_SUFFIXES = (".gpkg", ".shp", ".fgb", ".parquet", ".geojson", ".csv")
# Little-endian WKB of a polygon with one ring of five points.
_RING_HEADER = np.frombuffer(bytes.fromhex("01 03000000 01000000 05000000"), np.uint8)


@dataclass
class OutputGeometry:
    crs: str = WGS84
    """Any definition that PROJ reads. `utm` is replaced by the zone of the first geometry."""
    centroids: bool = False

    @classmethod
    def from_options(cls, crs: str | int | None, centroids: bool, suffix: str) -> OutputGeometry:
        """Validate the options for a file with `suffix`, which is empty for a stream."""
        if crs is None:
            return cls(WGS84, centroids)
        definition = LOCAL_UTM if str(crs).lower() == LOCAL_UTM else _parse_crs(crs, suffix)
        if definition != WGS84 and suffix not in _CRS_SUFFIXES:
            raise UsageError(
                f"--crs {crs}: this output is always in WGS 84; pass -o with a file name that ends"
                f" in one of {' '.join(_CRS_SUFFIXES)}"
            )
        return cls(definition, centroids)

    @property
    def resolved_crs(self) -> str:
        """The CRS of the geometries that have been converted so far."""
        return WGS84 if self.crs == LOCAL_UTM else self.crs

    @property
    def is_resolved(self) -> bool:
        """False while converting a geometry may still choose the UTM zone."""
        return self.crs != LOCAL_UTM

    def convert(self, geometries: Array) -> Array:
        """Convert longitude, latitude geometries."""
        if self.centroids:
            points = compute_centroids(geometries)
            geometries = shapely.points(points)
            geometries[np.isnan(points[:, 0])] = None
        if self.crs == WGS84:
            return geometries
        if geometries.ndim == 1:
            return shapely.transform(geometries, self.project)
        return self.project(geometries.reshape(-1, 2)).reshape(geometries.shape)

    def convert_features(self, features: list[Feature]) -> list[Feature]:
        texts = shapely.to_geojson(self.convert(to_shapes(f["geometry"] for f in features)))
        return [
            feature | {"geometry": text and orjson.loads(text)}
            for feature, text in zip(features, texts, strict=True)
        ]

    def project(self, lonlat: FloatArray) -> FloatArray:
        """Convert (N, 2) longitude, latitude to easting, northing. NaN is preserved."""
        if not (is_known := ~np.isnan(lonlat[:, 0])).any():
            return lonlat
        if self.crs == LOCAL_UTM:
            longitude, latitude = lonlat[is_known.argmax()]
            zone = int((longitude + 180) % 360 // 6) + 1
            self.crs = f"EPSG:{(32600 if latitude >= 0 else 32700) + zone}"
        points = np.column_stack(get_transformer("OGC:CRS84", self.crs).transform(*lonlat.T))
        if (is_outside := is_known & ~np.isfinite(points).all(axis=1)).any():
            longitude, latitude = lonlat[is_outside.argmax()]
            raise UavcvError(f"--crs: cannot represent the location {latitude:g}, {longitude:g}")
        return np.where(is_known[:, None], points, np.nan)


def _parse_crs(text: str | int, suffix: str) -> str:
    """Return the CRS's authority code, or else its WKT."""
    import pyproj

    try:
        crs = pyproj.CRS.from_user_input(text).to_2d()
        get_transformer("OGC:CRS84", crs.to_wkt())
    except pyproj.exceptions.ProjError:
        crs = None
    if crs is None or not (crs.is_projected or crs.is_geographic):
        raise UsageError(f"--crs {text}: expected a map CRS, such as EPSG:32617, or utm")
    if crs.equals(WGS84, ignore_axis_order=True):
        return WGS84
    if not (authority := crs.to_authority(min_confidence=90)) and suffix == ".geojson":
        raise UsageError(f"--crs {text}: has no EPSG code, which GeoJSON needs; write .gpkg")
    return ":".join(authority) if authority else crs.to_wkt()


def compute_centroids(geometries: Array) -> FloatArray:
    """Return (N, 2) centroids, rounded to about a millimeter, with NaN for a missing geometry."""
    if geometries.ndim == 1:
        return shapely.bounds(shapely.centroid(geometries))[:, :2].round(8)
    start, end = geometries[:, :-1] - geometries[:, :1], geometries[:, 1:] - geometries[:, :1]
    cross = start[..., :1] * end[..., 1:] - start[..., 1:] * end[..., :1]
    moments, areas = ((start + end) * cross).sum(axis=1), 3 * cross.sum(axis=1)
    offsets = np.divide(moments, areas, out=start.mean(axis=1), where=areas != 0)
    return (geometries[:, 0] + offsets).round(8)


def to_wkb(geometries: Array) -> list[Any]:
    """Return two-dimensional little-endian WKB, with None for a missing geometry."""
    if geometries.ndim == 1:
        return shapely.to_wkb(geometries, output_dimension=2, byte_order=1).tolist()
    coordinates = geometries.astype("<f8").reshape(len(geometries), -1).view(np.uint8)
    rows = np.hstack([np.tile(_RING_HEADER, (len(geometries), 1)), coordinates])
    return rows.view(f"V{rows.shape[1]}").ravel().tolist()
