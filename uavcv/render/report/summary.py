"""The report's opening: the survey's date and area, and counts by class and by zone."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely

from uavcv.core.errors import UavcvError
from uavcv.ground.footprints import get_footprint
from uavcv.imagery.files import open_image
from uavcv.imagery.georef import compute_geodesic_areas_m2
from uavcv.labels.dataset import Sample
from uavcv.labels.layout import resolve_image_path
from uavcv.render.report.survey import SampledSurvey
from uavcv.render.report.zone_table import CountStats, ZoneTable


@dataclass(frozen=True)
class Summary:
    date: str | None
    image_count: int
    area_m2: float | None
    total: CountStats
    classes: dict[str, CountStats]

    @classmethod
    def from_survey(
        cls, source: SampledSurvey, zones: ZoneTable | None, images: Path | None, date: str | None
    ) -> Self:
        """Count `source`. Corrected counts come from `zones`, if they partition its objects."""
        survey, items = source.shown, source.label_counts.items()
        counts = [
            sum(count for label, count in items if label.casefold() == name.casefold())
            for name in survey.classes
        ]
        samples = [sample for sample in survey.samples if sample.image and not sample.error]
        sums = zones.sums if zones and zones.sums.get("count") == sum(counts) else {}
        area_m2 = _measure_area(samples, images) or sums.get("surveyed_m2")
        values: Mapping[str, Any] = sums | {"count": sum(counts), "surveyed_m2": area_m2}
        class_stats = {
            name: CountStats.from_fields({**values, f"count_{name}": count}, name)
            for name, count in zip(survey.classes, counts, strict=True)
        }
        date = date or _find_dates(samples, images)
        image_count = len({sample.image for sample in samples})
        return cls(date, image_count, area_m2, CountStats.from_fields(values), class_stats)


def _measure_area(samples: Sequence[Sample], images: Path | None) -> float | None:
    """Return the area of the union of the footprints, or None if objects lie outside of them."""
    footprints = [get_footprint(sample, images) for sample in samples]
    if any(len(s.objects) and not f for s, f in zip(samples, footprints, strict=True)):
        return None
    union = shapely.union_all(footprints)
    return compute_geodesic_areas_m2(np.array([union])).item() if union else None


def _find_dates(samples: Sequence[Sample], images: Path | None) -> str | None:
    """Return the capture date of the images, or the first and the last."""
    dates = set()
    for sample in samples:
        time = sample.metadata.get("time")
        with (
            suppress(UavcvError),
            open_image(resolve_image_path(str(sample.image), images)) as image,
        ):
            time = time or (image.camera.time if image.camera else None)
        dates |= {str(time)[:10]} if time else set()
    return " to ".join(dict.fromkeys([min(dates), max(dates)])) if dates else None
