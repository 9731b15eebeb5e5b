"""The report's table of zones or groups, from the fields that `assess` writes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from uavcv.analysis.assessor import Assessor
from uavcv.analysis.zones import Zones
from uavcv.core.errors import UavcvError
from uavcv.core.output import get_format_suffix
from uavcv.labels.dataset import Dataset
from uavcv.labels.filters import extract_polygons
from uavcv.labels.projection import get_lonlat_shapes
from uavcv.labels.read import LabelReader
from uavcv.render.report.paths import hide_directory, shorten_paths
from uavcv.render.report.survey import SampledSurvey

MAX_ROWS = 200
_MAX_CLASS_COLUMNS, _MAX_OTHER_COLUMNS = 8, 6
_SUMMED_FIELD = re.compile(r"count(_.*)?|corrected(?!_share|_per_ha).*|surveyed_m2|loss_(kg|value)")
_DETAIL_FIELD = re.compile(
    r"(count|per_ha|hectares|cover|corrected|share|used)(_.*)?"
    r"|area_m2|surveyed_m2|zone|group|row|column|confidence|sample|fid|images?"
)
_RESULT_FIELDS = ("level", "risk", "loss_kg", "loss_t_ha", "loss_share", "loss_value")


def _get_number(fields: Mapping[str, Any], name: str) -> float | None:
    value = fields.get(name)
    return value if isinstance(value, int | float) and np.isfinite(value) else None


def _compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


@dataclass(frozen=True)
class CountStats:
    """A count and what derives from it. If it is corrected, `detected` is the raw count."""

    count: float | None
    detected: float | None
    per_ha: float | None
    share: float | None
    bounds: tuple[float | None, float | None] | None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], class_name: str | None = None) -> Self:
        suffix = f"_{class_name}" if class_name else ""
        is_corrected = _get_number(fields, f"corrected{suffix}") is not None
        prefix = "corrected" if is_corrected else "count"
        count = _get_number(fields, prefix + suffix)
        low, high = (_get_number(fields, f"corrected_{side}{suffix}") for side in ("low", "high"))
        return cls(
            count,
            _get_number(fields, f"count{suffix}"),
            _compute_ratio(count, _compute_ratio(_get_number(fields, "surveyed_m2"), 10_000)),
            _compute_ratio(count, _get_number(fields, prefix)),
            (low, high) if is_corrected else None,
        )


@dataclass(frozen=True)
class ZoneRow:
    zone_index: int | None
    name: str
    fields: dict[str, Any]

    def get_stats(self, class_name: str | None = None) -> CountStats:
        return CountStats.from_fields(self.fields, class_name)


@dataclass(frozen=True)
class ZoneTable:
    zones: Zones

    @classmethod
    def from_zones(cls, zones: Zones, survey: SampledSurvey, images: Path | None) -> Self:
        """Hide paths. Zones that `assess` did not write get its counts, if objects are located."""
        attributes = zones.attributes
        is_assessed = _are_groups(attributes) or attributes[0].keys() >= {"count", "flown"}
        if not is_assessed and _is_located(survey.shown):
            assessor = Assessor(zones, images=images, allow_unplaced=True)
            if assessment := assessor.run(survey.parts, iter):
                attributes = [feature["properties"] for feature in assessment.iter_features()]
        if _are_groups(attributes):
            names = shorten_paths(str(zone["group"]) for zone in attributes)
            attributes = [zone | {"group": names[str(zone["group"])]} for zone in attributes]
        attributes = [
            {
                k: v if k == "group" else hide_directory(v)
                for k, v in zone.items()
                if not isinstance(v, list | dict)
            }
            for zone in attributes
        ]
        return cls(replace(zones, attributes=attributes))

    @property
    def noun(self) -> str:
        return "group" if _are_groups(self.zones.attributes) else "zone"

    @cached_property
    def all_rows(self) -> list[ZoneRow]:
        # `assess` numbers every zone, which must not hide a name under another key.
        unnumbered = [
            {
                key: value
                for key, value in zone.items()
                if (key, value) != ("zone", number) and key not in _RESULT_FIELDS
            }
            for number, zone in enumerate(self.zones.attributes, 1)
        ]
        rows, names = [], replace(self.zones, attributes=unnumbered).names
        for index, (name, zone) in enumerate(zip(names, self.zones.attributes, strict=True)):
            area_m2, coverage = _get_number(zone, "area_m2"), _get_number(zone, "flown")
            is_surveyed = area_m2 and _get_number(zone, "count") is not None
            surveyed_m2 = (
                area_m2 * (1 if coverage is None else coverage) if area_m2 and is_surveyed else None
            )
            rows.append(ZoneRow(index, name or str(index + 1), zone | {"surveyed_m2": surveyed_m2}))
        return rows

    @cached_property
    def rows(self) -> list[ZoneRow]:
        """Every row in order, or the `MAX_ROWS` with the highest counts."""
        if len(self.all_rows) <= MAX_ROWS:
            return self.all_rows
        return sorted(self.all_rows, key=lambda row: -(row.get_stats().count or 0))[:MAX_ROWS]

    @cached_property
    def _field_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.all_rows for name in row.fields))

    @cached_property
    def sums(self) -> dict[str, float]:
        """The sums of the additive fields. Corrections of many small zones do not add up."""
        sums = {}
        for name in filter(_SUMMED_FIELD.fullmatch, self._field_names):
            values = [_get_number(row.fields, name) for row in self.all_rows]
            is_biased = name.startswith("corrected") and len(values) > MAX_ROWS
            if not is_biased and values.count(None) < len(values):
                sums[name] = sum(filter(None, values))
        return sums

    @property
    def total_row(self) -> ZoneRow:
        return ZoneRow(None, "Total", self.sums)

    @property
    def confidence(self) -> float | None:
        return (
            self.all_rows[0].fields.get("confidence") if "corrected" in self._field_names else None
        )

    @cached_property
    def classes(self) -> list[str]:
        """The most frequent classes in their order, unless there is only one."""
        names = [name for name in self.sums if name.startswith("count_")]
        frequent = sorted(names, key=lambda name: -self.sums[name])[:_MAX_CLASS_COLUMNS]
        return [name.removeprefix("count_") for name in names if name in frequent and names[1:]]

    @cached_property
    def other_fields(self) -> list[str]:
        """A model's results, then the user's attributes, except the one that names the zones."""
        names = [
            name
            for name in self._field_names
            if not _DETAIL_FIELD.fullmatch(name)
            and any(str(row.fields.get(name)) not in (row.name, "None") for row in self.rows)
            and (name != "flown" or any((row.fields.get(name) or 0) < 0.995 for row in self.rows))
        ]
        return sorted(names, key=lambda name: name not in _RESULT_FIELDS)[:_MAX_OTHER_COLUMNS]


def _are_groups(attributes: list[dict[str, Any]]) -> bool:
    return bool(attributes) and all(zone.keys() >= {"group", "images"} for zone in attributes)


def _is_located(survey: Dataset) -> bool:
    samples = [sample for sample in survey.samples if len(sample.objects)]
    first_objects = (replace(sample, objects=sample.objects[:1]) for sample in samples)
    return bool(samples) and all(get_lonlat_shapes(sample)[0] for sample in first_objects)


def read_zones(path: Path) -> Zones:
    """Read polygons, or the output of `assess --group`, whose rows may have no geometry."""
    if get_format_suffix(path) == ".csv":
        with path.open("rb") as file:
            if file.readline().startswith(b"group,images,"):
                raise UavcvError(f"{path}: a CSV file has no types; pass assess -o NAME.geojson")
    dataset = Dataset(str(path), list(LabelReader().read_parts(path)))
    attributes = [dict(record["properties"]) for record in dataset.objects.records if record]
    if not _are_groups(attributes):
        return Zones(*extract_polygons(dataset))
    return Zones(np.concatenate(list(map(get_lonlat_shapes, dataset.samples))), attributes)
