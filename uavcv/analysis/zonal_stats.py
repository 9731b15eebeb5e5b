"""Zonal statistics: counts and covered area per class, over the surveyed ground."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely

from uavcv.analysis.clipping import ZoneClipper, clip_shapes
from uavcv.analysis.covered_area import choose_scanline_count, compute_covered_area
from uavcv.analysis.zones import Zones
from uavcv.core.boxes import BoolArray, FloatArray, IndexArray
from uavcv.core.class_names import deduplicate_names
from uavcv.core.errors import UavcvError, warn
from uavcv.core.forks import imap_forked
from uavcv.core.jobs import count_usable_cores, map_ordered
from uavcv.core.polygons import GeometryArray
from uavcv.core.shape_array import ShapeArray
from uavcv.ground.enu import EnuFrame
from uavcv.ground.footprints import get_footprint
from uavcv.ground.geolocation import BEYOND_HORIZON
from uavcv.ground.overlap import LocatedPart, has_repeated_views, merge_views
from uavcv.labels.dataset import Sample
from uavcv.labels.tracks import collapse_streamed_tracks

# Minimum surveyed fraction of a zone: to report a count of 0, and as the density denominator.
_MIN_SURVEYED_FOR_EMPTY, _MIN_SURVEYED_FOR_DENSITY = 0.1, 0.01
_BATCH_SIZE = 4000


@dataclass(frozen=True)
class Survey:
    """The objects and footprint of a stream, in longitude and latitude."""

    classes: list[str]
    shapes: ShapeArray
    class_ids: IndexArray
    footprint: Any
    """Union of the image footprints; None if none is known."""
    image_paths: list[str]

    @classmethod
    def from_samples(
        cls, parts: Iterable[Sample], image_directory: Path | None, allow_unplaced: bool = False
    ) -> Self:
        """Collect a stream. Objects that several images show are merged as by `dedupe`."""
        parts = collapse_streamed_tracks(parts)
        located = imap_forked(LocatedPart.from_sample, parts, lambda part: len(part.objects))
        return cls.from_parts(list(located), image_directory, allow_unplaced, [])

    @classmethod
    def from_parts(
        cls,
        located: list[LocatedPart],
        image_directory: Path | None,
        allow_unplaced: bool,
        names: list[str],
    ) -> Self:
        """As `from_samples`. The classes start with `names`."""
        _check_unlocated(located, allow_unplaced)
        if has_repeated_views(located):
            located = list(map(LocatedPart.from_sample, merge_views(located, image_directory)))
        class_ids = [np.empty(0, np.intp)]
        samples_by_image: dict[str | None, Sample] = {}
        for part in located:
            sample = part.sample
            declared_names = sample.metadata.get("classes", ())
            names = deduplicate_names(
                [*names, *declared_names, *dict.fromkeys(sample.objects.labels)]
            )
            class_ids.append(sample.objects.get_class_ids(names))
            samples_by_image[sample.image] = Sample(sample.image, metadata=sample.metadata)
        footprints = [get_footprint(item, image_directory) for item in samples_by_image.values()]
        footprint = shapely.union_all([item for item in footprints if item])
        objects = ShapeArray.concatenate([p.shapes for p in located]), np.concatenate(class_ids)
        return cls(names, *objects, footprint or None, list(filter(None, samples_by_image)))

    @property
    def centroids(self) -> FloatArray:
        batches = (self.shapes[rows].centroids for rows in _split_rows(len(self.shapes)))
        return np.concatenate(list(batches))


@dataclass(frozen=True)
class ZonalStats:
    """Statistics with one row per zone and one column per class."""

    zones: Zones
    classes: list[str]
    areas_m2: FloatArray
    footprint_m2: FloatArray
    counts: IndexArray
    cover_m2: FloatArray
    """Has an additional last column for all classes combined."""

    @property
    def is_surveyed(self) -> BoolArray:
        return self.counts.any(axis=1) | (
            self.footprint_m2 >= _MIN_SURVEYED_FOR_EMPTY * self.areas_m2
        )

    @property
    def surveyed_m2(self) -> FloatArray:
        """The denominator of densities; NaN for zones that were not surveyed."""
        return np.where(
            self.is_surveyed,
            self.footprint_m2.clip(_MIN_SURVEYED_FOR_DENSITY * self.areas_m2),
            np.nan,
        )

    @classmethod
    def from_survey(cls, survey: Survey, zones: Zones) -> Self:
        enu_frame = EnuFrame.from_points(shapely.get_coordinates(zones.shapes))
        surveyed_shapes = zone_shapes = enu_frame.project_shapes(zones.shapes)
        if survey.footprint:
            footprint = shapely.make_valid(enu_frame.project_shapes(survey.footprint))
            surveyed_shapes = clip_shapes(zone_shapes, np.full(len(zone_shapes), footprint))
        counts, pairs = _count_objects(survey, zone_shapes, enu_frame)
        cover_m2 = _compute_cover(survey, surveyed_shapes, enu_frame, *pairs)
        zone_areas = shapely.area(zone_shapes)
        footprint_m2 = shapely.area(surveyed_shapes)
        has_objects = counts.any(axis=1)
        if survey.footprint is None and len(survey.shapes):
            warn(
                "the surveyed area is unknown, so zones without objects are null;"
                " pass the stream, or --flown"
            )
        footprint_m2 = footprint_m2 if survey.footprint else footprint_m2 * has_objects
        if len(survey.shapes) and not (footprint_m2.any() or has_objects.any()):
            raise UavcvError("--zones: no zone intersects the surveyed area; check their CRS")
        return cls(zones, survey.classes, zone_areas, footprint_m2, counts, cover_m2)


def _split_rows(count: int) -> Iterator[IndexArray]:
    """Yield at least one batch of consecutive indices."""
    for start in range(0, max(count, 1), _BATCH_SIZE):
        yield np.arange(start, min(start + _BATCH_SIZE, count))


def _count_objects(
    survey: Survey, zone_shapes: GeometryArray, enu_frame: EnuFrame
) -> tuple[IndexArray, IndexArray]:
    """Return the counts, and the (2, N) objects and zones whose bounds intersect, by zone."""
    tree, clipper = shapely.STRtree(zone_shapes), ZoneClipper(zone_shapes)
    counts, pair_batches = np.zeros((len(zone_shapes), len(survey.classes)), np.intp), []

    def find_pairs(batch: IndexArray) -> tuple[IndexArray, IndexArray, FloatArray]:
        shapes = survey.shapes[batch].transform(enu_frame.to_meters)
        rows, zones = tree.query(shapely.linestrings(shapes.bounds.reshape(-1, 2, 2)))
        # Offset the centroids, so that one on a shared border falls in exactly one zone.
        return batch[rows], zones, shapes.centroids[rows] + np.array([1e-6, 1.3e-6])

    batches = _split_rows(len(survey.shapes))
    for objects, zones, centers in map_ordered(find_pairs, batches, count_usable_cores()):
        is_inside = clipper.contains_points(centers, zones)  # Prepared zones are not thread-safe.
        np.add.at(counts, (zones[is_inside], survey.class_ids[objects[is_inside]]), 1)
        pair_batches.append(np.array([objects, zones], np.int32))
    pairs: Any = np.hstack(pair_batches)
    return counts, pairs[:, np.argsort(pairs[1], kind="stable")]


def _compute_cover(
    survey: Survey,
    zone_shapes: GeometryArray,
    enu_frame: EnuFrame,
    object_indices: IndexArray,
    zone_indices: IndexArray,
) -> FloatArray:
    """Compute `ZonalStats.cover_m2` for batches of whole zones, which bounds memory use."""
    clipper, class_count = ZoneClipper(zone_shapes), len(survey.classes)
    cover = np.zeros((len(zone_shapes), class_count + 1))
    scanline_count = choose_scanline_count(len(object_indices))
    starts = np.searchsorted(zone_indices, np.unique(zone_indices[::_BATCH_SIZE]))

    def fill_cover(span: tuple[int, int]) -> None:
        objects, zones = object_indices[slice(*span)], zone_indices[slice(*span)]
        edges = [
            clipper.clip(survey.shapes[objects[r]].transform(enu_frame.to_meters), zones[r], r)
            for r in _split_rows(len(zones))
        ]
        groups = (zones - zones[0]).astype(np.intp)
        rows = cover[zones[0] : zones[-1] + 1]
        rows[:] = compute_covered_area(edges, groups, len(rows), scanline_count)[:, None]
        if class_count > 1:
            groups = groups * class_count + survey.class_ids[objects]
            areas = compute_covered_area(edges, groups, len(rows) * class_count, scanline_count)
            rows[:, :-1] = areas.reshape(-1, class_count)

    # Each zone is in one batch, so no two threads share a prepared geometry.
    list(map_ordered(fill_cover, pairwise([*starts, len(zone_indices)]), count_usable_cores()))
    return cover


def _check_unlocated(parts: list[LocatedPart], allow_unplaced: bool) -> None:
    """Reject unlocated objects, except those beyond the horizon: no footprint contains them."""
    reasons = [(part.sample.image, reason) for part in parts for reason in part.unlocated_reasons]
    missing = [(image, reason) for image, reason in reasons if reason != BEYOND_HORIZON]
    if missing and not allow_unplaced:
        raise UavcvError(
            f"{missing[0][0]}: has objects without a location ({missing[0][1]}), so counts would"
            f" lack {len(missing)} in all; run uavcv locate again, or pass --allow-unplaced"
        )
    if reasons:
        warn(f"{len(reasons)} objects have no location, and are not counted")
