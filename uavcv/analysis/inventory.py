"""The positions and sizes of a survey's objects as arrays, with the records kept on disk."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from uavcv.core.boxes import Array, BoolArray, FloatArray
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, wrap_read_errors
from uavcv.core.shape_array import ShapeArray
from uavcv.ground.geolocation import BEYOND_HORIZON
from uavcv.ground.overlap import LocatedPart, deduplicate_overlaps, has_repeated_views
from uavcv.imagery.georef import compute_geodesic_areas_m2
from uavcv.labels.dataset import Dataset, Sample, merge_sample_parts
from uavcv.labels.projection import get_lonlat_shapes
from uavcv.labels.spool import SampleSpool
from uavcv.labels.vector import check_degrees


@dataclass(frozen=True)
class Inventory:
    """One row per object of a stream. Numbers are NaN where they are unknown."""

    name: str
    parts: SampleSpool
    headers: list[Sample]
    """Each part without its objects."""
    counts: list[int]
    """The number of objects in each part."""
    lonlat: FloatArray
    """(N, 2) centroids."""
    areas_m2: FloatArray
    heights_m: FloatArray
    boxes: FloatArray
    labels: Array
    ignore: BoolArray

    @classmethod
    def from_samples(cls, parts: Iterable[Sample], name: str, images: Path | None = None) -> Self:
        """Collect a stream. Objects that several images show are merged as by `dedupe`."""
        inventory, extents = cls._collect(parts, name)
        if not has_repeated_views(extents):
            return inventory
        dataset = Dataset(name, list(merge_sample_parts(inventory.parts)))
        return cls._collect(deduplicate_overlaps(dataset, images, 1).samples, name)[0]

    @classmethod
    def _collect(cls, parts: Iterable[Sample], name: str) -> tuple[Self, list[LocatedPart]]:
        spool, headers, counts, extents = SampleSpool(), [], [], []
        no_objects = Detections.from_arrays()
        labels: dict[str, str] = {}  # Interns the labels.
        columns = [_extract_columns(Sample(None), np.empty(0, object), labels)]
        for part in parts:
            spool.append(part)
            shapes = get_lonlat_shapes(part)
            shapes[shapely.is_empty(shapes)] = None
            with wrap_read_errors(name, "objects"):
                check_degrees(shapes)
            columns.append(_extract_columns(part, shapes, labels))
            headers.append(replace(part, objects=no_objects))
            counts.append(len(shapes))
            if not shapely.is_missing(shapes).all():
                extent = ShapeArray.from_shapes(shapely.box(*shapely.total_bounds(shapes)[:, None]))
                fields = {
                    "views": part.objects.get_numeric_property("views").min(keepdims=True),
                    "error_m": np.fmax.reduce(part.objects.get_numeric_property("error_m"))[None],
                }
                extents.append(LocatedPart(headers[-1], extent, fields, []))
        arrays = map(np.concatenate, zip(*columns, strict=True))
        return cls(name, spool, headers, counts, *arrays), extents

    @cached_property
    def is_located(self) -> BoolArray:
        return ~np.isnan(self.lonlat[:, 0])

    def check_located(self) -> None:
        """Raise if an object has no location, unless it is beyond the horizon of its photo."""
        for part, rows in () if self.is_located.all() else self.iter_parts():
            for record in part.objects.records[~self.is_located[rows]]:
                if (reason := record and record["properties"].get("unplaced")) != BEYOND_HORIZON:
                    raise UavcvError(
                        f"{self.name}: has objects with no location"
                        f"{f' ({reason})' if reason else ''}; run uavcv locate"
                    )

    @property
    def images(self) -> dict[str | None, Sample]:
        """The last header of each image, which has its metadata."""
        return {header.image: header for header in self.headers}

    def iter_parts(self) -> Iterator[tuple[Sample, slice]]:
        """Yield each part with the rows of its objects."""
        stop = 0
        for part, count in zip(self.parts, self.counts, strict=True):
            yield part, slice(stop, stop := stop + count)


def _extract_columns(part: Sample, shapes: Array, labels: dict[str, str]) -> tuple[Array, ...]:
    objects, centroids = part.objects, shapely.centroid(shapes)
    areas_m2 = objects.get_numeric_property("area_m2")
    if (is_unknown := np.isnan(areas_m2)).any():
        areas_m2[is_unknown] = compute_geodesic_areas_m2(shapes[is_unknown])
    return (
        np.column_stack([shapely.get_x(centroids), shapely.get_y(centroids)]),
        areas_m2,
        objects.get_numeric_property("height_m"),
        objects.boxes,
        np.array([labels.setdefault(label, label) for label in objects.labels], object),
        objects.ignore,
    )
