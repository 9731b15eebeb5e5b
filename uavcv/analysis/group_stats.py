"""Statistics for each group of images, such as a stand or a flight, which need no location."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely

from uavcv.analysis.zonal_stats import Survey, ZonalStats
from uavcv.analysis.zones import Zones
from uavcv.core.boxes import BoolArray, FloatArray
from uavcv.core.class_names import deduplicate_names
from uavcv.core.errors import UavcvError, warn
from uavcv.ground.footprints import get_footprint
from uavcv.ground.overlap import LocatedPart
from uavcv.imagery.georef import compute_geodesic_areas_m2
from uavcv.labels.dataset import Sample
from uavcv.labels.path_groups import require_group_key
from uavcv.labels.tracks import collapse_streamed_tracks

_MAX_OVERLAP_RATIO = 1.05
_OBJECTS_PER_CELL = 10_000


@dataclass
class _Group:
    sizes: dict[str | None, tuple[int, int] | None] = field(default_factory=dict)
    located_parts: list[LocatedPart] = field(default_factory=list)
    unlocated_labels: Counter[str] = field(default_factory=Counter)

    def add_part(self, part: Sample) -> None:
        self.sizes[part.image] = part.size
        objects = part.objects[~part.objects.ignore]
        first = next(iter(objects[:1].records), None) or {"properties": {}}
        if part.georef or first.get("geometry") or "unplaced" in first["properties"] or not objects:
            self.located_parts.append(LocatedPart.from_sample(part))
        else:
            self.unlocated_labels.update(map(str.casefold, objects.labels))


@dataclass(frozen=True)
class GroupStats(ZonalStats):
    """A zone for each group: its footprint, or None. Areas are NaN where they are unknown."""

    @property
    def is_surveyed(self) -> BoolArray:
        return np.ones(len(self.counts), bool)

    @classmethod
    def from_samples(
        cls,
        parts: Iterable[Sample],
        pattern: str,
        image_directory: Path | None,
        allow_unplaced: bool = False,
        image_gsd_m: float | None = None,
    ) -> Self:
        """Count a stream. Within a group, located objects are merged as by `dedupe`."""
        groups, classes = defaultdict[str, _Group](_Group), list[str]()
        for part in collapse_streamed_tracks(parts):
            if not part.error and (part.image or len(part.objects)):
                groups[require_group_key(part.image, pattern)].add_part(part)
                labels = dict.fromkeys(part.objects.labels[~part.objects.ignore])
                classes = deduplicate_names([*classes, *part.metadata.get("classes", ()), *labels])
        names, keys = sorted(groups), [name.casefold() for name in classes]
        shapes, areas_m2 = np.full(len(names), None), np.full(len(names), np.nan)
        counts = np.zeros((len(names), len(classes)), np.intp)
        cover_m2 = np.full((len(names), len(classes) + 1), np.nan)
        for row, name in enumerate(names):
            group = groups[name]
            survey = _build_survey(name, group, classes, image_directory, allow_unplaced)
            counts[row] = [group.unlocated_labels[key] for key in keys]
            if survey:
                counts[row] = np.bincount(survey.class_ids, minlength=len(classes))
            if survey and survey.footprint:
                shapes[row] = survey.footprint
                areas_m2[row] = compute_geodesic_areas_m2(shapes[[row]])[0]
                cover_m2[row] = _compute_cover(survey, areas_m2[row])
            elif image_gsd_m:
                sizes: list[Any] = [size or (np.nan, np.nan) for size in group.sizes.values()]
                areas_m2[row] = np.prod(sizes, axis=1).sum() * image_gsd_m**2
        attributes = [{"group": name, "images": len(groups[name].sizes)} for name in names]
        return cls(Zones(shapes, attributes), classes, areas_m2, areas_m2, counts, cover_m2)


def _compute_cover(survey: Survey, area_m2: float) -> FloatArray:
    """Return the covered area by class. A large group is summed over cells, to bound memory."""
    zones = Zones(np.array([survey.footprint]), [{}])
    if (count := len(survey.shapes)) > _OBJECTS_PER_CELL:
        cell_size_m = math.sqrt(area_m2 * _OBJECTS_PER_CELL / count)
        zones = Zones.from_grid(cell_size_m, survey.centroids, survey.footprint)
    return ZonalStats.from_survey(survey, zones).cover_m2.sum(axis=0)


def _build_survey(
    name: str, group: _Group, classes: list[str], image_directory: Path | None, allow_unplaced: bool
) -> Survey | None:
    """Return the group's located objects, or None if its objects have no locations."""
    if not group.unlocated_labels:
        return Survey.from_parts(group.located_parts, image_directory, allow_unplaced, classes)
    if any(len(part.shapes) for part in group.located_parts):
        raise UavcvError(
            f"group {name}: only some of its objects have a location; run uavcv locate"
        )
    footprints = [get_footprint(Sample(image), image_directory) for image in group.sizes]
    union = shapely.union_all(footprints)
    if np.nansum(shapely.area(footprints)) > _MAX_OVERLAP_RATIO * union.area:
        warn(f"group {name}: its photos overlap; to count each object once, run uavcv locate")
    return None
