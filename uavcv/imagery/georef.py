"""Georeferencing of raster pixels, with true ground distances and areas in any CRS."""

from abc import ABC, abstractmethod
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray
from uavcv.core.polygons import GeometryArray
from uavcv.imagery.cubic_mapping import CubicMapping

if TYPE_CHECKING:
    from affine import Affine

_MIN_FITTED_PX = 2**22
_FIT_TOLERANCE_DEG = 1e-11  # A micrometer, where coordinates are written to a millimeter.


@cache
def get_wgs84_geod() -> Any:
    import pyproj  # Deferred: plain photos need not wait for it.

    return pyproj.Geod(ellps="WGS84")


@cache
def get_transformer(source: str, target: str) -> Any:
    """Return a transformer with easting or longitude first, regardless of the CRS's axis order."""
    import pyproj

    pyproj.network.set_network_enabled(False)  # type: ignore[attr-defined]
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def to_geojson_polygon(ring: FloatArray) -> dict[str, Any]:
    """Convert a closed longitude, latitude ring to GeoJSON, rounded to about a millimeter."""
    return {"type": "Polygon", "coordinates": [ring.round(8).tolist()]}


def compute_ring_areas_m2(rings: FloatArray) -> FloatArray:
    """Compute signed areas of small closed longitude, latitude rings; counterclockwise is > 0."""
    lon, lat = rings.T.copy()  # NumPy is several times as fast with the long axis last.
    latitude = np.radians(lat[:-1].mean(axis=0))
    lon, lat = lon - lon[0], lat - lat[0]
    lon -= 360 * np.rint(lon / 360)
    planar_areas = (lon[:-1] * lat[1:] - lon[1:] * lat[:-1]).sum(axis=0) * np.radians(1) ** 2 / 2
    # The ellipsoid's area element: the product of its two radii of curvature, times cos(latitude).
    geod = get_wgs84_geod()
    element = geod.a**2 * (1 - geod.es) / (1 - geod.es * np.sin(latitude) ** 2) ** 2
    return planar_areas * element * np.cos(latitude)


def compute_geodesic_areas_m2(geometries: GeometryArray) -> FloatArray:
    """Compute areas of longitude, latitude geometries in the cylindrical equal-area projection."""
    points, geometry_indices = shapely.get_coordinates(geometries, return_index=True)
    east = np.radians(
        (points[:, 0] - points[np.searchsorted(geometry_indices, geometry_indices), 0] + 180) % 360
        - 180
    )
    geod, sine = get_wgs84_geod(), np.sin(np.radians(points[:, 1]))
    north = sine / (1 - geod.es * sine**2) + np.arctanh(geod.es**0.5 * sine) / geod.es**0.5
    projected = shapely.transform(geometries, lambda _: np.column_stack([east, north]))
    return shapely.area(projected) * geod.b**2 / 2


class PixelLocator(ABC):
    """A mapping from image pixels to longitude and latitude."""

    @abstractmethod
    def to_lonlat(self, pixels: FloatArray) -> FloatArray:
        """Convert (..., 2) pixel x, y to longitude, latitude; NaN where there is no solution."""

    def project_boxes(self, boxes: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return (N, 5, 2) counterclockwise longitude, latitude rings and their areas in m2."""
        rings = self.to_lonlat(boxes[:, [[0, 1], [0, 3], [2, 3], [2, 1]]])[:, [0, 1, 2, 3, 0]]
        signed_areas = compute_ring_areas_m2(rings)
        return np.where(signed_areas[:, None, None] < 0, rings[:, ::-1], rings), np.abs(
            signed_areas
        )


class Georef(PixelLocator):
    """A geotransform and its CRS. Pixel coordinates address corners: (0, 0) is the top left."""

    def __init__(self, transform: Affine, crs: str, width: int, height: int) -> None:
        self.transform, self.crs = transform, crs
        self.bounds = np.array([[0.0, 0, width, height]])

    def apply_affine(self, matrix: Any, width: int, height: int) -> Georef:
        """Return the georeference of this raster after the 2 x 3 affine `matrix` is applied."""
        pixel_transform = type(self.transform)(*np.ravel(matrix).tolist())
        return Georef(self.transform @ ~pixel_transform, self.crs, width, height)

    def to_lonlat(self, pixels: FloatArray) -> FloatArray:
        if self._cubic and (lonlat := self._cubic.evaluate(pixels)) is not None:
            return lonlat
        return self._transform_exactly(pixels)

    def _transform_exactly(self, pixels: FloatArray) -> FloatArray:
        east, north = _apply_transform(self.transform, pixels[..., 0], pixels[..., 1])
        return np.stack(get_transformer(self.crs, "OGC:CRS84").transform(east, north), axis=-1)

    @cached_property
    def _cubic(self) -> CubicMapping | None:
        """A substitute for PROJ that is several times as fast, if the raster amortizes its fit."""
        if (size := self.bounds[0, 2:]).prod() < _MIN_FITTED_PX:
            return None
        return CubicMapping.fit(self._transform_exactly, size, _FIT_TOLERANCE_DEG)

    def to_pixels(self, lonlat: FloatArray) -> FloatArray:
        east, north = get_transformer("OGC:CRS84", self.crs).transform(
            lonlat[..., 0], lonlat[..., 1]
        )
        with np.errstate(invalid="ignore"):  # Locations far outside a projection are infinite.
            return np.stack(_apply_transform(~self.transform, east, north), axis=-1)

    @cached_property
    def footprint(self) -> FloatArray:
        return self.project_boxes(self.bounds)[0][0]

    @cached_property
    def gsd_m(self) -> tuple[float, float]:
        """The ground size of a pixel along x and along y, at the raster's center."""
        center, right, below = self.to_lonlat(self.bounds[0, 2:] / 2 + [[0, 0], [1, 0], [0, 1]])
        return get_wgs84_geod().inv(*center, *right)[2], get_wgs84_geod().inv(*center, *below)[2]


def _apply_transform(
    transform: Affine, x: FloatArray, y: FloatArray
) -> tuple[FloatArray, FloatArray]:
    a, b, c, d, e, f = tuple(transform)[:6]
    return a * x + b * y + c, d * x + e * y + f
