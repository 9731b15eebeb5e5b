"""Selection of the objects that a revisit flight photographs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import shapely

from uavcv.core.jobs import poll_sources
from uavcv.labels.dataset import Sample
from uavcv.labels.filters import ObjectFilter
from uavcv.labels.projection import check_located, get_lonlat_shapes
from uavcv.labels.records import to_features
from uavcv.mission.geofence import Geofence
from uavcv.mission.route import Waypoint

_POLL_INTERVAL_S = 0.2
_PROPERTY_KEYS = ("label", "score", "image", "error_m", "source")


def _extract_targets(sample: Sample) -> list[Waypoint]:
    """Return a photo waypoint over the centroid of each object that has a ground location."""
    shapes = get_lonlat_shapes(sample)
    check_located(sample.image, sample.objects, is_located := ~shapely.is_missing(shapes))
    records = to_features(replace(sample, objects=sample.objects[is_located]))
    return [
        Waypoint(
            (round(point.x, 8), round(point.y, 8)),
            takes_photo=True,
            properties={key: record["properties"].get(key) for key in _PROPERTY_KEYS},
            is_deduplicated="views" in record["properties"],
        )
        for point, record in zip(shapely.centroid(shapes[is_located]), records, strict=True)
    ]


@dataclass
class TargetFilter:
    """Selects the objects to visit, and reports those that are omitted."""

    selection: ObjectFilter
    fence: Geofence | None
    min_unfused_score: float
    """The score threshold for objects that have not been through `fuse`."""
    skip_unlocated: bool
    on_error: Callable[[str], None]
    is_complete: bool = True
    """False once an image has failed or an object has had no ground location."""
    low_score_count: int = 0

    def iter_targets(self, samples: Iterable[Sample], source_name: str) -> Iterator[list[Waypoint]]:
        """Yield the targets of each sample, as soon as it is read."""
        for sample in self.selection.filter_samples(samples):
            if sample.error:
                self.on_error(sample.error)
            yield self._select_targets(sample, source_name)

    def _select_targets(self, sample: Sample, source_name: str) -> list[Waypoint]:
        name, targets = sample.image or source_name, _extract_targets(sample)
        self.is_complete &= not sample.error
        if (unlocated_count := len(sample.objects) - len(targets)) and not self.skip_unlocated:
            self.is_complete = False
            self.on_error(
                f"{name}: {unlocated_count} objects have no ground location and cannot be visited;"
                " locate them, or pass --skip-unlocated"
            )
        confident = list(filter(self._is_confident, targets))
        self.low_score_count += len(targets) - len(confident)
        inside = [
            stop for stop in confident if not self.fence or self.fence.contains(stop.location)
        ]
        if outside_count := len(confident) - len(inside):
            self.on_error(f"{name}: {outside_count} objects outside --within are refused")
        return inside

    def _is_confident(self, target: Waypoint) -> bool:
        score = target.properties["score"]
        return bool(target.properties["source"]) or score is None or score >= self.min_unfused_score


type TargetSource = Iterator[list[Waypoint]]


def collect_targets(sources: Sequence[TargetSource]) -> list[Waypoint]:
    """Read each source to its end."""
    return list(chain.from_iterable(chain(*sources)))


def poll_targets(sources: Sequence[TargetSource]) -> Iterator[list[Waypoint]]:
    """Read `sources` concurrently, and periodically yield the targets that have arrived."""
    return (list(chain(*batches)) for batches in poll_sources(sources, _POLL_INTERVAL_S))
