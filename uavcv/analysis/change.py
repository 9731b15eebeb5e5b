"""Changes of objects between two surveys of the same ground."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely
from scipy.spatial import KDTree

from uavcv.analysis.alignment import Positions, apply_matrix, estimate_alignment, match_positions
from uavcv.analysis.inventory import Inventory
from uavcv.core.boxes import Array, FloatArray, IndexArray
from uavcv.core.errors import UavcvError, warn
from uavcv.core.polygons import Geometry
from uavcv.ground.enu import EnuFrame
from uavcv.ground.footprints import get_footprint
from uavcv.labels.dataset import Sample
from uavcv.labels.projection import read_metadata_shape

CHANGES = np.array(["matched", "added", "removed", "unobserved"], object)
_MATCHED, _ADDED, _REMOVED, _UNOBSERVED = range(4)
# Fewer objects cannot prove a shift, and are compared at their recorded positions.
_MIN_COUNT_FOR_ALIGNMENT = 20
_MAX_SEPARATION_M, _MAX_POINT_RADIUS_M = 1000, 2.0
# The match radius, as a fraction of an object's size or of the distance to its nearest neighbor.
_SIZE_FRACTION, _SPACING_FRACTION = 0.5, 0.4
_CHANGE_KEYS = ("label_before", "area_change_m2", "height_change_m")


@dataclass(frozen=True)
class SurveyChange:
    before: Inventory
    after: Inventory
    before_changes: IndexArray
    after_changes: IndexArray
    """Indices into `CHANGES`."""
    matches: IndexArray
    """For each row of `after`, the row of `before`, or -1."""
    shift_m: FloatArray
    """The mean offset of `after` from `before`, east and north."""

    @classmethod
    def from_surveys(
        cls,
        before: Inventory,
        after: Inventory,
        max_shift_m: float,
        regions: tuple[Geometry, Geometry] = (None, None),
        images: Path | None = None,
    ) -> Self:
        """Align and match the surveys. `regions`, in degrees, replace the images' footprints."""
        before.check_located()
        after.check_located()
        source_rows, target_rows = (np.flatnonzero(item.is_located) for item in (before, after))
        lonlat = after.lonlat[target_rows] if len(target_rows) else before.lonlat[source_rows]
        enu_frame = EnuFrame.from_points(lonlat) if len(lonlat) else EnuFrame(0, 0)
        source, target = (
            _build_positions(item, region or _read_coverage(item, images), enu_frame)
            for item, region in zip((before, after), regions, strict=True)
        )
        tree = KDTree(target.points)
        matrix = _align_surveys(source, target, tree, max_shift_m, (before.name, after.name))
        points = apply_matrix(source.points, matrix)
        coverage = shapely.transform(source.coverage, lambda xy: apply_matrix(xy, matrix))
        left, right = match_positions(source, target, tree, matrix)
        before_changes, after_changes, matches = (
            np.full(len(item.labels), value)
            for item, value in ((before, _UNOBSERVED), (after, _UNOBSERVED), (after, -1))
        )
        before_changes[source_rows[shapely.intersects_xy(target.coverage, *points.T)]] = _REMOVED
        shapely.prepare(coverage)
        after_changes[target_rows[shapely.intersects_xy(coverage, *target.points.T)]] = _ADDED
        before_changes[source_rows[left]] = after_changes[target_rows[right]] = _MATCHED
        matches[target_rows[right]] = source_rows[left]
        shift_m = (points - source.points).sum(axis=0) / max(1, len(points))
        return cls(before, after, before_changes, after_changes, matches, shift_m)

    @property
    def counts(self) -> dict[str, int]:
        changes = np.append(
            self.before_changes[self.before_changes != _MATCHED], self.after_changes
        )
        return dict(zip(CHANGES, np.bincount(changes, minlength=4).tolist(), strict=True))

    def iter_samples(self) -> Iterator[Sample]:
        """Yield the unmatched objects of `before`, and then all objects of `after`."""
        before_images, after_images = self.before.images, self.after.images
        for part, rows in self.before.iter_parts():
            changes = self.before_changes[rows]
            # Of one image's two metadata records, the second would mark a repeated run.
            is_repeated = part.image in after_images and not part.error
            part = replace(part, objects=part.objects[changes != _MATCHED])
            yield _annotate_part(
                replace(part, metadata={}) if is_repeated else part,
                changes[changes != _MATCHED],
                {},
            )
        for part, rows in self.after.iter_parts():
            yield _annotate_part(part, self.after_changes[rows], self._compare_matches(rows))
        # A stream has a metadata record for every image, or for none.
        images = before_images | after_images
        if any(header.metadata for header in (*before_images.values(), *after_images.values())):
            for image, header in images.items():
                if image and not header.metadata:
                    yield Sample.from_detections(image, header.objects, None)

    def _compare_matches(self, rows: slice) -> dict[str, Array]:
        if not (matches := self.matches[rows]).max(initial=-1) >= 0:
            return {}
        columns = (
            self.before.labels[matches],
            (self.after.areas_m2[rows] - self.before.areas_m2[matches]).round(4),
            (self.after.heights_m[rows] - self.before.heights_m[matches]).round(3),
        )
        return dict(zip(_CHANGE_KEYS, columns, strict=True))


def _annotate_part(part: Sample, changes: IndexArray, columns: dict[str, Array]) -> Sample:
    """Add `change` to each record, and the known values of `columns` to those that matched."""
    values = zip(changes.tolist(), *(column.tolist() for column in columns.values()), strict=True)
    records = []
    for record, (change, *row) in zip(part.objects.records, values, strict=True):
        properties: dict[str, Any] = dict(record["properties"] if record else {})
        for key in _CHANGE_KEYS:  # From an earlier comparison.
            properties.pop(key, None)
        properties["change"] = CHANGES[change]
        # With `views`, later commands do not merge the objects of the two dates.
        properties.setdefault("views", 1)
        if change == _MATCHED:
            properties |= {key: v for key, v in zip(columns, row, strict=True) if v == v}
        records.append((record or {}) | {"properties": properties})
    return replace(part, objects=part.objects.with_records(records))


def _read_coverage(inventory: Inventory, images: Path | None) -> Geometry:
    """Return the union of the footprints in degrees, or None if no image has one."""
    footprints = []
    for header in inventory.images.values():
        footprint = get_footprint(header, images)
        # Two dates often have rasters of the same name, so the file may be the other date's.
        if footprint and (recorded := read_metadata_shape(header, "footprint")):
            is_same = shapely.contains(recorded.buffer(recorded.length / 1e4), footprint)
            footprint = footprint if is_same else recorded
        footprints.append(footprint)
    return shapely.union_all(footprints) if any(footprints) else None


def _build_positions(inventory: Inventory, coverage: Geometry, enu_frame: EnuFrame) -> Positions:
    points = enu_frame.to_meters(inventory.lonlat[inventory.is_located])
    sizes = np.sqrt(inventory.areas_m2[inventory.is_located])
    sample = points[:: max(1, len(points) // 10_000)]
    spacing = np.median(KDTree(points).query(sample, [2])[0]) if len(points) else math.inf
    # Points and small objects are located less precisely than their size.
    min_radius = np.clip(_SPACING_FRACTION * spacing, 0.01, _MAX_POINT_RADIUS_M)
    radii = np.where(sizes > 0, np.maximum(_SIZE_FRACTION * sizes, min_radius / 2), min_radius)
    if coverage:
        coverage = shapely.make_valid(enu_frame.project_shapes(coverage))
    else:
        warn(
            f"{inventory.name}: has no footprints, so only the convex hull of its objects counts as"
            " observed; pass the .geojsonl stream, --flown-before or --flown-after"
        )
        hull = shapely.convex_hull(shapely.linestrings(points) if len(points) > 1 else None)
        coverage = hull.buffer(np.median(radii) / 10) if hull else shapely.Polygon()
    shapely.prepare(coverage)
    return Positions(points, radii, coverage)


def _align_surveys(
    source: Positions, target: Positions, tree: KDTree, max_shift_m: float, names: tuple[str, str]
) -> FloatArray:
    if (distance_m := shapely.distance(source.coverage, target.coverage)) > _MAX_SEPARATION_M:
        raise UavcvError(
            f"{names[1]}: is {distance_m / 1000:,.0f} km from {names[0]}, so they share no ground;"
            " check the CRS of both"
        )
    if not (max_shift_m and tree.n):
        return np.eye(3, 2)
    if (matrix := estimate_alignment(source, target, tree, max_shift_m)) is not None:
        return matrix
    common_count = min(
        shapely.contains_xy(first.coverage, *second.points.T).sum()
        for first, second in ((source, target), (target, source))
    )
    if common_count >= _MIN_COUNT_FOR_ALIGNMENT:
        raise UavcvError(
            f"{names[1]}: no shift of up to {max_shift_m:g} m aligns it with {names[0]}; pass a"
            " larger --max-shift, or 0 to compare the positions as recorded"
        )
    return np.eye(3, 2)
