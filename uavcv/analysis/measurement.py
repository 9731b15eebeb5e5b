"""Measurement of rasters under the objects of a stream."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from uavcv.analysis.raster_statistics import STATISTICS, compute_heights, compute_statistics
from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError, UsageError, format_size, warn
from uavcv.core.polygons import GeometryArray, repair_polygons
from uavcv.imagery.image import Image
from uavcv.imagery.physical import BandReader
from uavcv.labels.dataset import Sample
from uavcv.labels.projection import check_located, get_lonlat_shapes
from uavcv.labels.spool import SampleSpool

# Objects are sorted by position in batches of this many vertices.
_BATCH_VERTEX_COUNT = 1_500_000
# A stream rounds coordinates to 1 mm, which must not extend a box into the adjacent pixels.
_ROUNDING_M, _MAX_ROUNDING_PX = 0.0012, 0.2
_POINT_RADIUS_PX = 1e-3


@dataclass(frozen=True)
class _Layer:
    """A raster, and the function of shapes in its pixels that gives the properties `keys`."""

    image: Image
    name: str
    keys: tuple[str, ...]
    compute: Callable[[GeometryArray], FloatArray]

    def measure_shapes(self, shapes: GeometryArray) -> FloatArray:
        values = np.full((len(shapes), len(self.keys)), np.nan)
        rows = np.flatnonzero(~shapely.is_missing(shapes))
        values[rows] = self.compute(shapes[rows]).reshape(-1, len(self.keys))
        return values


@dataclass(frozen=True)
class Measurer:
    layers: list[_Layer]

    @classmethod
    def from_paths(cls, rasters: Mapping[str, Path], dsm: Path | None, dtm: Path | None) -> Self:
        """Open the rasters. A path that ends in `#N` selects band N."""
        if not (rasters or dsm) or (dtm and not dsm):
            raise UsageError("pass --raster NAME=FILE, or --dsm FILE with an optional --dtm FILE")
        layers = []
        for name, path in rasters.items():
            match = None if path.exists() else re.fullmatch(r"(.+)#(\d+)", str(path))
            reader = BandReader.from_file(*(Path(match[1]), [int(match[2])]) if match else (path,))
            keys = tuple(f"{name}_{statistic}" for statistic in STATISTICS)
            layers.append(
                _Layer(reader.image, str(path), keys, partial(compute_statistics, reader))
            )
        if dsm:
            surface = BandReader.from_elevation_file(dsm)
            terrain = BandReader.from_elevation_file(dtm) if dtm else None
            compute = partial(compute_heights, surface, terrain)
            name = f"{dsm} with {dtm}" if dtm else str(dsm)
            layers.append(_Layer(surface.image, name, ("height_m",), compute))
        return cls(layers)

    def run(self, parts: Iterable[Sample]) -> Iterator[Sample]:
        """Yield `parts` with the measurements, which are None where a raster has no data.

        Raises `UavcvError`, before any object is yielded, if a raster covers no object.
        """
        pending: list[tuple[SampleSpool, FloatArray]] = []
        object_count, measured_counts = 0, Counter[str]()
        for spool, shapes in self._iter_batches(parts):
            columns = list(map(_Layer.measure_shapes, self.layers, shapes, strict=True))
            pending.append((spool, np.hstack(columns)))
            object_count += len(columns[0])
            for layer, values in zip(self.layers, columns, strict=True):
                measured_counts[layer.name] += int(np.isfinite(values[:, 0]).sum())
            while pending and (all(measured_counts.values()) or not object_count):
                yield from self._add_properties(*pending.pop(0))
        for name, count in measured_counts.items():
            if object_count and not count:
                raise UavcvError(f"{name}: covers none of the objects; check the CRS of both")
            if count < object_count:
                warn(f"{name}: has no data under {object_count - count} objects, which get null")

    def _iter_batches(
        self, parts: Iterable[Sample]
    ) -> Iterator[tuple[SampleSpool, list[GeometryArray]]]:
        """Yield batches of parts, with their shapes for each layer. An image's end ends a batch."""
        spool, batch, vertex_count = SampleSpool(), list[list[GeometryArray]](), 0
        pixel_images: set[str | None] = set()
        for part in parts:
            spool.append(part)
            lonlat_shapes = get_lonlat_shapes(part)
            batch.append(
                [_to_pixel_shapes(part, lonlat_shapes, layer.image) for layer in self.layers]
            )
            for layer in self.layers:
                if len(part.objects) and not layer.image.georef:
                    pixel_images.add(part.image)
                    if len(pixel_images) > 1:
                        raise UavcvError(f"{layer.name}: has no CRS, so it fits only one image")
            vertex_count += sum(shapely.get_num_coordinates(shapes).sum() for shapes in batch[-1])
            if part.metadata or vertex_count > _BATCH_VERTEX_COUNT:
                yield spool, list(map(np.concatenate, zip(*batch, strict=True)))
                spool, batch, vertex_count = SampleSpool(), [], 0
        if batch:
            yield spool, list(map(np.concatenate, zip(*batch, strict=True)))

    def _add_properties(self, spool: SampleSpool, values: FloatArray) -> Iterator[Sample]:
        keys, stop = [key for layer in self.layers for key in layer.keys], 0
        for part in spool:
            rows = values[stop : (stop := stop + len(part.objects))]
            columns = np.where(np.isnan(rows), np.array(None), _round_significant(rows)).T.tolist()
            objects = part.objects.with_properties(**dict(zip(keys, columns, strict=True)))
            yield replace(part, objects=objects)


def _round_significant(values: FloatArray) -> FloatArray:
    """Round to 8 significant digits, which is about the precision of float32."""
    exponents = np.floor(np.log10(np.where(np.abs(values) > 1e-12, np.abs(values), 1)))
    factors = 10 ** (7 - exponents).clip(0)
    return np.rint(values * factors) / factors


def _to_pixel_shapes(part: Sample, lonlat_shapes: GeometryArray, image: Image) -> GeometryArray:
    """Return valid polygons in the pixels of `image`, or None for objects without a location."""
    objects, size = part.objects, (image.width, image.height)
    if georef := image.georef:
        check_located(part.image, objects, ~shapely.is_missing(lonlat_shapes))
        points, indices = shapely.get_coordinates(lonlat_shapes, return_index=True)
        points = np.nan_to_num(georef.to_pixels(points), nan=-1e9, posinf=1e9, neginf=-1e9)
        tolerance_px = min(_ROUNDING_M / min(georef.gsd_m), _MAX_ROUNDING_PX)
        is_off_grid = np.abs(points - points.round()).max(axis=1) > tolerance_px
        is_aligned = np.bincount(indices, is_off_grid, len(objects)) == 0
        points = np.where(is_aligned[indices, None], points.round(), points)
        shapes = shapely.transform(lonlat_shapes, lambda _: points)
    elif len(objects) and (np.isnan(objects.boxes).any() or part.size not in (None, size)):
        other_size = f", and is not of the size {format_size(part.size)}" if part.size else ""
        raise UavcvError(f"{image.path}: has no CRS{other_size}; assign one, as with a .prj file")
    else:
        shapes = objects.geometries
    shapes = repair_polygons(shapes)
    is_thin = shapely.area(shapes) == 0
    # The offset gives a point on a pixel's corner the value of that pixel alone.
    shifted = shapely.transform(shapes[is_thin], lambda xy: xy + _POINT_RADIUS_PX)
    shapes[is_thin] = shapely.buffer(shifted, _POINT_RADIUS_PX, cap_style="square")
    return shapes
