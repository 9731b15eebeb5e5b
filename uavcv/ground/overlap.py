"""Detect input in which several images may show one object, and merge those views."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray
from uavcv.core.shape_array import ShapeArray
from uavcv.imagery.camera import METERS_PER_DEGREE
from uavcv.labels.dataset import Dataset, Sample, merge_sample_parts
from uavcv.labels.projection import check_located, get_lonlat_shapes
from uavcv.labels.record_lines import parse_quadrilaterals
from uavcv.labels.tracks import collapse_tracks
from uavcv.labels.vector import to_geometries

_MERGE_FIELDS = ("error_m", "views")


@dataclass(frozen=True)
class LocatedPart:
    """The located objects of one streamed sample, without their records, to save memory."""

    sample: Sample
    shapes: ShapeArray
    """In longitude and latitude."""
    fields: dict[str, FloatArray]
    """The properties that merging reads; NaN where absent."""
    unlocated_reasons: list[str]

    @classmethod
    def from_sample(cls, part: Sample, require_located: bool = True) -> Self:
        if part.objects.ignore.any():
            part = replace(part, objects=part.objects[~part.objects.ignore])
        objects, reasons = part.objects, []
        fields, rings = parse_quadrilaterals(objects.record_lines, _MERGE_FIELDS) or ({}, None)
        if rings is not None and (rings[:, 0] == rings[:, -1]).all():
            shapes = ShapeArray.from_corners(rings[:, :-1])
        else:
            geometries = get_lonlat_shapes(part)
            is_located = ~shapely.is_missing(geometries) & ~shapely.is_empty(geometries)
            if require_located:
                check_located(part.image, objects, is_located)
                reasons = [r["properties"]["unplaced"] for r in objects[~is_located].records]
            objects, shapes = objects[is_located], ShapeArray.from_shapes(geometries[is_located])
            fields = {name: objects.get_numeric_property(name) for name in _MERGE_FIELDS}
        names = {label: sys.intern(str(label)) for label in set(objects.labels.tolist())}
        labels = np.fromiter(map(names.get, objects.labels.tolist()), object, len(objects))
        empty = np.broadcast_to(np.array(None), len(objects))
        points = np.broadcast_to(np.nan, objects.points.shape)
        objects = replace(objects, labels=labels, records=empty, polygons=empty, points=points)
        return cls(replace(part, objects=objects), shapes, fields, reasons)

    def to_sample(self) -> Sample:
        records = (
            {"geometry": geometry, "properties": {}}
            for geometry in to_geometries(self.shapes.to_shapes(), None)
        )
        columns = {name: values.tolist() for name, values in self.fields.items()}
        objects = self.sample.objects.with_records(records).with_properties(**columns)
        return replace(self.sample, objects=objects)


def has_repeated_views(parts: Sequence[LocatedPart]) -> bool:
    """Return whether objects that are not yet merged lie where another image has objects."""
    parts = [part for part in parts if len(part.shapes) and part.sample.image]
    if not any(np.isnan(part.fields["views"]).any() for part in parts):
        return False
    run_counts = Counter(part.sample.image for part in parts if part.sample.metadata)
    if any(count > 1 for count in run_counts.values()):
        return True
    image_indices = np.unique([str(part.sample.image) for part in parts], return_inverse=True)[1]
    if not image_indices.any():
        return False
    extents = [_compute_extent(part) for part in parts]
    first, second = image_indices[shapely.STRtree(extents).query(extents)]
    return bool((first != second).any())


def _compute_extent(part: LocatedPart) -> shapely.Polygon:
    """Return a box that contains each object's true position, whatever its error_m."""
    corners = part.shapes.bounds.reshape(-1, 2)
    bounds = np.concatenate([corners.min(axis=0), corners.max(axis=0)])
    margin = 2 * np.nan_to_num(part.fields["error_m"]).max() / METERS_PER_DEGREE
    margins = margin / np.array([np.cos(np.radians(bounds[1])), 1])
    return shapely.box(*(bounds[:2] - margins), *(bounds[2:] + margins))


def merge_views(parts: Sequence[LocatedPart], image_directory: Path | None) -> Iterator[Sample]:
    samples = list(merge_sample_parts(part.to_sample() for part in parts))
    return _run_deduplication(Dataset("the input", samples), image_directory, 1)


def deduplicate_overlaps(dataset: Dataset, image_directory: Path | None, jobs: int) -> Dataset:
    """Return `dataset` with each located object once."""
    dataset = collapse_tracks(dataset)
    if len(dataset.samples) < 2 or not has_repeated_views(
        [LocatedPart.from_sample(sample, require_located=False) for sample in dataset.samples]
    ):
        return dataset
    return replace(dataset, samples=list(_run_deduplication(dataset, image_directory, jobs)))


def _run_deduplication(
    dataset: Dataset, image_directory: Path | None, jobs: int
) -> Iterator[Sample]:
    from uavcv.ground.deduplication import (
        Deduplicator,  # Deferred: other input does not need SciPy.
    )

    return Deduplicator(image_directory, jobs=jobs).run(dataset)
