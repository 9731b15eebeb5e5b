"""The `assess` pipeline: from a stream to a table with a row for each zone, cell or group."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from uavcv.analysis.assessment import (
    Columns,
    FruitLoss,
    Wildfire,
    compute_zone_columns,
    iter_zone_features,
)
from uavcv.analysis.group_stats import GroupStats
from uavcv.analysis.zonal_stats import Survey, ZonalStats
from uavcv.analysis.zones import Zones
from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, format_names
from uavcv.labels.dataset import Sample
from uavcv.labels.filters import ObjectFilter

if TYPE_CHECKING:
    from uavcv.analysis.correction import CountCorrection  # It loads SciPy.


@dataclass(frozen=True)
class Assessment:
    stats: ZonalStats
    columns: Columns
    image_paths: list[str]

    def iter_features(self) -> Iterator[Feature]:
        return iter_zone_features(self.stats, self.columns, not isinstance(self.stats, GroupStats))


@dataclass(frozen=True)
class Assessor:
    """The options of `uavcv assess`. Exactly one of the first three is set."""

    zones: Zones | None = None
    cell_size_m: float | None = None
    group: str | None = None
    method: FruitLoss | Wildfire | None = None
    correction: CountCorrection | None = None
    labels: tuple[str, ...] = ()
    footprint: Any = None
    """Replaces the union of the image footprints."""
    images: Path | None = None
    allow_unplaced: bool = False
    image_gsd_m: float | None = None

    def run(
        self,
        parts: Iterable[Sample],
        report_failures: Callable[[Iterable[Sample]], Iterable[Sample]],
    ) -> Assessment | None:
        """Return None if there are neither objects nor footprints to lay a grid over."""
        parts = report_failures(ObjectFilter(labels=self.labels).filter_samples(parts))
        parts = self.correction.apply_threshold(parts) if self.correction else parts
        if self.group:
            options = (self.images, self.allow_unplaced, self.image_gsd_m)
            stats = GroupStats.from_samples(parts, self.group, *options)
            return Assessment(stats, self._compute_group_columns(stats), [])
        survey = Survey.from_samples(parts, self.images, self.allow_unplaced)
        survey = replace(survey, footprint=self.footprint or survey.footprint)
        if not (self.zones or len(survey.shapes) or survey.footprint):
            return None
        zones = self.zones or Zones.from_grid(
            self.cell_size_m or 0, survey.centroids, survey.footprint
        )
        zonal_stats = ZonalStats.from_survey(survey, zones)
        return Assessment(zonal_stats, self._compute_columns(zonal_stats), survey.image_paths)

    def _compute_columns(self, stats: ZonalStats) -> Columns:
        if isinstance(self.method, FruitLoss) and not self.labels and len(stats.classes) > 1:
            raise UavcvError(
                f"--model fruit-loss: the input has the classes {format_names(stats.classes, 8)};"
                " pass --label NAME for each class of fallen fruit"
            )
        corrected = self.correction.compute_columns(stats) if self.correction else {}
        return compute_zone_columns(stats, self.method, corrected)

    def _compute_group_columns(self, stats: GroupStats) -> Columns:
        """Add each class's fraction, and drop the columns that need an unknown area."""
        if not len(stats.counts):
            return {}
        with np.errstate(invalid="ignore"):
            fractions = stats.counts / stats.counts.sum(axis=1, keepdims=True)
        columns = self._compute_columns(stats)
        for name, values in zip(stats.classes, fractions.T, strict=True):
            columns.setdefault(f"share_{name}", values)
        return {
            name: values
            for name, values in columns.items()
            if name != "flown" and (values.dtype == object or not np.isnan(values).all())
        }
