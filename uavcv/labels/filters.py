"""Filtering of objects by score, area, class and location."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from uavcv.core.boxes import BoolArray, FloatArray
from uavcv.core.class_names import find_missing_names, has_similar_name
from uavcv.core.errors import UavcvError, format_names, warn, wrap_read_errors
from uavcv.core.polygons import GeometryArray, repair_polygons
from uavcv.imagery.georef import compute_geodesic_areas_m2
from uavcv.labels.conditions import Condition, check_properties
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.projection import (
    attach_georef,
    check_located,
    get_lonlat_shapes,
    read_metadata_shape,
)
from uavcv.labels.read import LabelReader
from uavcv.labels.vector import check_degrees

_MIN_PARTIAL_LABEL_COUNT = 20


@dataclass(frozen=True)
class AreaLimit:
    size: float
    unit: str
    """px or m2."""


@dataclass(frozen=True)
class ObjectFilter:
    """A filter that keeps the objects that pass every criterion set. Limits are inclusive."""

    min_score: float | None = None
    min_area: AreaLimit | None = None
    max_area: AreaLimit | None = None
    labels: tuple[str, ...] = ()
    within: Any = None
    """A shapely geometry in longitude and latitude that must contain the object's centroid."""
    max_score: float | None = None
    allow_unplaced: bool = True
    """If False, an image fails when a test needs the location of an object that has none."""
    conditions: tuple[Condition, ...] = ()

    def filter_samples(self, parts: Iterable[Sample]) -> Iterator[Sample]:
        """Filter a stream. An image that cannot be tested is yielded as a failed sample."""
        classes: set[str] = set()
        declared_classes: set[str] = set()
        failed_images: set[str | None] = set()
        unlocated_count = 0
        parts = check_properties(parts, [condition.name for condition in self.conditions])
        for part in (part for part in parts if part.image not in failed_images):
            classes.update(part.objects.labels.tolist(), part.metadata.get("classes", ()))
            declared_classes.update(part.metadata.get("classes", ()))
            try:
                unlocated_count += self._count_unlocated(part)
                yield self(part)
            except UavcvError as error:
                failed_images.add(part.image)
                yield Sample.from_error(part.image, error)
        if unlocated_count:
            warn(f"{unlocated_count} objects have no location, and are omitted")
        if classes and (unknown := find_missing_names(self.labels, classes)):
            message = (
                f"no class is called {format_names(unknown)};"
                f" the input has {format_names(sorted(classes), 8)}"
            )
            is_misspelled = has_similar_name(unknown, classes)
            # Only a list of classes proves that the label is wrong, and not merely absent.
            if declared_classes and (is_misspelled or len(unknown) == len(self.labels)):
                raise UavcvError(f"--label: {message}")
            warn(message)

    def _count_unlocated(self, sample: Sample) -> int:
        """Count the objects that are dropped only because they lack a location."""
        limits = filter(None, (self.min_area, self.max_area))
        if self.within is None and all(limit.unit == "px" for limit in limits):
            return 0
        candidates = replace(self, min_area=None, max_area=None, within=None)(sample).objects
        reasons = [
            str(record["properties"]["unplaced"])
            for record in candidates.records
            if record and "unplaced" in record["properties"] and not record.get("geometry")
        ]
        on_ground = [reason for reason in reasons if "horizon" not in reason]
        if on_ground and not self.allow_unplaced:
            raise UavcvError(
                f"{sample.image}: {len(on_ground)} objects have no location to test"
                f" ({on_ground[0]}); run uavcv locate again, or pass --allow-unplaced to drop them"
            )
        return len(reasons)

    def __call__(self, sample: Sample) -> Sample:
        objects = sample.objects
        keep: BoolArray = np.ones(len(objects), bool)
        if self.labels:
            keep &= objects.get_class_ids(self.labels) >= 0
        if self.min_score is not None:
            keep &= ~(objects.scores < self.min_score)  # Keeps labels, whose score is NaN.
            if "cutoff" in sample.metadata:
                sample = sample.with_metadata(cutoff=max(sample.metadata["cutoff"], self.min_score))
        if self.max_score is not None:
            keep &= objects.scores <= self.max_score
        for condition in self.conditions:
            keep &= condition.evaluate(objects)
        if self.min_area:
            keep &= _compute_areas(sample, self.min_area.unit) >= self.min_area.size
        if self.max_area:
            keep &= _compute_areas(sample, self.max_area.unit) <= self.max_area.size
        if self.within is not None:
            keep &= shapely.intersects(self.within, shapely.centroid(_get_located_shapes(sample)))
            sample = _record_kept_area(sample, self.within)
        return sample if keep.all() else replace(sample, objects=objects[keep])


def _record_kept_area(sample: Sample, region: Any) -> Sample:
    """Record the footprint's part in `region`, so that the rest does not count as empty ground."""
    area = read_metadata_shape(sample, "within" if "within" in sample.metadata else "footprint")
    if area is None or region.covers(area):
        return sample
    parts = shapely.get_parts(area.intersection(region))
    kept_area = shapely.MultiPolygon(list(parts[shapely.area(parts) > 0]))
    return sample.with_metadata(within=shapely.geometry.mapping(kept_area))


def extract_polygons(zones: Dataset) -> tuple[GeometryArray, list[dict[str, Any]]]:
    """Return the valid 2D polygons of `zones`, and the attributes of each."""
    for sample in zones.samples:
        if sample.error:
            raise UavcvError(sample.error)
    named_samples = (replace(sample, image=zones.name) for sample in zones.samples)
    shapes = np.concatenate([np.empty(0, object), *map(get_lonlat_shapes, named_samples)])
    with wrap_read_errors(zones.name, "polygons"):
        check_degrees(shapes)
    is_area = shapely.area(shapely.envelope(shapes)) * (shapely.get_dimensions(shapes) == 2) > 0
    if closed_count := np.count_nonzero(shapely.is_closed(shapes) & ~is_area):
        raise UavcvError(
            f"{zones.name}: {closed_count} features are closed lines, expected polygons;"
            " convert them to polygons, or remove them if they are not boundaries"
        )
    if not is_area.any():
        raise UavcvError(f"{zones.name}: has no polygon in map coordinates")
    if non_polygon_count := np.count_nonzero(~is_area):
        warn(f"{zones.name}: {non_polygon_count} features are not polygons, and are omitted")
    attributes = [dict(r["properties"]) if r else {} for r in zones.objects.records[is_area]]
    return repair_polygons(shapely.force_2d(shapes[is_area])), attributes


def read_region(path: Path) -> Any:
    """Read the union of all polygons in a file."""
    merged = shapely.union_all(extract_polygons(LabelReader().read_dataset(path))[0])
    shapely.prepare(merged)
    return merged


def _compute_areas(sample: Sample, unit: str) -> FloatArray:
    if unit == "px":
        if np.isnan(areas := sample.objects.areas_px).any():
            raise UavcvError(f"{sample.image or 'the input'}: has no pixel areas; give it in m2")
        return areas
    areas = sample.objects.get_numeric_property("area_m2")
    if (unknown := np.isnan(areas)).any():
        areas[unknown] = compute_geodesic_areas_m2(_get_located_shapes(sample)[unknown])
    return areas


def _get_located_shapes(sample: Sample) -> GeometryArray:
    """Return the map shapes, with None for `unplaced` objects, which then fail every test."""
    shapes = get_lonlat_shapes(sample)
    check_located(sample.image, sample.objects, ~shapely.is_missing(shapes))
    return shapes


def find_partially_labeled(dataset: Dataset) -> Iterator[str | None]:
    """Yield each orthomosaic whose labels span under a third of it: the rest may be unlabeled."""
    for sample in dataset.samples:
        if len(boxes := sample.objects.boxes) >= _MIN_PARTIAL_LABEL_COUNT and sample.size:
            extent_area = (boxes[:, 2:].max(axis=0) - boxes[:, :2].min(axis=0)).prod()
            if extent_area < np.prod(sample.size) / 3 and attach_georef(sample).georef:
                yield sample.image
