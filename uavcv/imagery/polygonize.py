"""Conversion between rasters and polygons. Polygonizing and then rasterizing is lossless."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely

from uavcv.core.boxes import Array, IndexArray
from uavcv.core.polygons import Geometry, GeometryArray, from_parts
from uavcv.imagery.ring_tracing import trace_polygons
from uavcv.imagery.windows import Window


class Regions(NamedTuple):
    polygons: GeometryArray
    values: IndexArray


def polygonize(values: Array, left: int = 0, top: int = 0) -> Regions:
    """Return a polygon along the pixel edges of each connected region of one nonzero value."""
    return Regions(*trace_polygons(values, left, top))


def polygonize_mask(mask: Array, left: int = 0, top: int = 0) -> Geometry:
    """Return the nonzero pixels of `mask` as one Polygon or MultiPolygon."""
    return from_parts(
        polygonize((mask != 0).view(np.uint8), left, top).polygons if mask.size else []
    )


def rasterize(
    polygons: GeometryArray | Sequence[Geometry], values: Any, window: Window, dtype: Any = "u1"
) -> Array:
    """Give each pixel in `window` the value of the last polygon that contains its center, or 0."""
    from rasterio import Affine, features  # Deferred: boxes need not wait for GDAL to load.

    raster = np.zeros((window.height, window.width), dtype)
    polygons = np.fromiter(polygons, object, len(polygons))
    # GDAL receives each vertex as a Python tuple, so complex polygons are clipped first.
    is_complex = shapely.get_num_coordinates(polygons) > 1000
    polygons[is_complex] = shapely.clip_by_rect(
        polygons[is_complex], *np.add(window, (-1, -1, 1, 1))
    )
    pairs = [
        (polygon, int(value))
        for polygon, value in zip(polygons, values, strict=True)
        if not polygon.is_empty
    ]
    if pairs and raster.size:
        features.rasterize(pairs, out=raster, transform=Affine.translation(window.x0, window.y0))
    return raster


def get_covering_window(polygon: Geometry, extent: Window) -> Window:
    """Return the smallest window that covers `polygon`, clipped to `extent`."""
    bounds = np.clip(polygon.bounds, extent[:2] * 2, extent[2:] * 2)
    return Window(
        *np.floor(bounds[:2]).astype(int).tolist(), *np.ceil(bounds[2:]).astype(int).tolist()
    )
