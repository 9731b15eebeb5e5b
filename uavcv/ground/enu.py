"""Local east-north coordinates in meters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray

_SEMI_MAJOR_AXIS_M, _ECCENTRICITY_SQUARED = 6_378_137.0, 6.69437999014e-3


def get_utm_crs(longitude: float, latitude: float) -> str:
    return f"EPSG:{(32601 if latitude >= 0 else 32701) + int((longitude + 180) % 360 // 6)}"


@dataclass(frozen=True)
class EnuFrame:
    """The tangent plane of WGS 84, to second order: within 1 cm at 3 km from its origin.

    >>> EnuFrame(10, 60).to_meters(np.array([10.01, 60.0])).round(2).tolist()
    [558.0, 0.04]
    """

    longitude: float
    latitude: float

    @classmethod
    def from_points(cls, lonlat: FloatArray | Sequence[Sequence[float]]) -> Self:
        """Center a frame on the mean of `lonlat`, which may span the antimeridian."""
        points = np.asarray(lonlat).reshape(-1, 2)
        return cls(*(points[0] + ((points - points[0] + 180) % 360 - 180).mean(axis=0)).tolist())

    @property
    def _radii(self) -> tuple[float, float, float]:
        """Prime vertical and meridional radii of curvature, and half the parallel's curvature."""
        latitude = math.radians(self.latitude)
        w_squared = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
        normal_radius = _SEMI_MAJOR_AXIS_M / math.sqrt(w_squared)
        return (
            normal_radius,
            normal_radius * (1 - _ECCENTRICITY_SQUARED) / w_squared,
            math.tan(latitude) / normal_radius / 2,
        )

    def to_lonlat(self, meters: FloatArray) -> FloatArray:
        normal_radius, meridian_radius, curvature = self._radii
        east = meters[..., 0]
        north = meters[..., 1]
        latitude = self.latitude + np.degrees((north - curvature * east**2) / meridian_radius)
        longitude = self.longitude + np.degrees(east / normal_radius / np.cos(np.radians(latitude)))
        return np.stack([longitude, latitude], axis=-1)

    def to_meters(self, lonlat: FloatArray) -> FloatArray:
        (normal_radius, meridian_radius, curvature), latitude = self._radii, lonlat[..., 1]
        longitude_offset = (lonlat[..., 0] - self.longitude + 180) % 360 - 180
        east = np.radians(longitude_offset) * normal_radius * np.cos(np.radians(latitude))
        north = np.radians(latitude - self.latitude) * meridian_radius + curvature * east**2
        return np.stack([east, north], axis=-1)

    def project_shapes(self, shapes: Any) -> Any:
        """Project Shapely geometries from longitude and latitude to meters."""
        return shapely.transform(shapes, self.to_meters)

    def unproject_shapes(self, shapes: Any) -> Any:
        """Invert `project_shapes`, rounding to about 1 mm."""
        return shapely.transform(shapes, lambda points: self.to_lonlat(points).round(8))
