"""Per-zone metrics: counts, fruit loss and wildfire risk level.

The papers give no formulas for the last two. These are uavcv's own, and are not validated.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from uavcv.analysis.zonal_stats import ZonalStats
from uavcv.core.boxes import FloatArray
from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, UsageError, format_names
from uavcv.labels.features import PART_SIZE
from uavcv.labels.vector import to_geometries

Columns = dict[str, Any]
"""Arrays with one row per zone. NaN means unknown."""
RISK_LEVELS = ("low", "moderate", "high", "extreme")
_HECTARE_M2 = 10_000
# In matching order: the paper's "Beetle Fire Tree" must match as infested, not as a live tree.
_CONDITION_PATTERNS = {
    "alive": r"\b(?:non|not|un) ?(?:infest|beetle|dead)",
    "infested": r"\b(?:infest\w*|beetles?)\b",
    "dead": r"\b(?:dead(?:wood)?|snags?)\b",
    "debris": r"\bdebris\b",
}
_ALIVE_PATTERN = r"(?<!not )(?<!non )\b(?:alive|live|living|healthy)\b|^trees?$"
_MAX_DBF_NAME_LENGTH = 10  # Shapefiles truncate field names to this length.


def compute_zone_columns(
    stats: ZonalStats, method: Callable[[ZonalStats, Columns], Columns] | None, corrected: Columns
) -> Columns:
    """Return the columns for all classes combined, for `method`, for each class, and `corrected`.

    Density and cover are relative to the surveyed part of each zone.
    """
    surveyed_m2 = stats.surveyed_m2
    counts = np.column_stack([stats.counts, stats.counts.sum(axis=1)])
    counts = np.where(stats.is_surveyed[:, None], counts, np.nan)
    cover_m2 = np.where(stats.is_surveyed[:, None], stats.cover_m2, np.nan)

    def get_class_columns(class_id: int, suffix: str) -> Columns:
        return {
            f"count{suffix}": counts[:, class_id],
            f"per_ha{suffix}": counts[:, class_id] / surveyed_m2 * _HECTARE_M2,
            f"hectares{suffix}": cover_m2[:, class_id] / _HECTARE_M2,
            f"cover{suffix}": np.minimum(1, cover_m2[:, class_id] / surveyed_m2),
        }

    columns = {"area_m2": stats.areas_m2.round(2), "flown": stats.footprint_m2 / stats.areas_m2}
    columns |= get_class_columns(-1, "") | (method(stats, corrected) if method else {})
    for class_id, name in enumerate(stats.classes):
        columns |= get_class_columns(class_id, f"_{name}")
    return columns | corrected


@dataclass(frozen=True)
class FruitLoss:
    """Fruit loss model. A zone attribute with a field's name overrides it for that zone."""

    fruit_kg: float | None = None
    yield_t_ha: float | None = None
    price_kg: float | None = None
    found_share: float = 1.0
    """Ratio of detected objects to fruit on the ground."""

    def __post_init__(self) -> None:
        if invalid_keys := [
            k for k, v in vars(self).items() if v is not None and not 0 < v < math.inf
        ]:
            raise UsageError(f"--set {invalid_keys[0]}: expected a positive number")

    def __call__(self, stats: ZonalStats, corrected: Columns) -> Columns:
        parameters = {
            key: _resolve_zone_parameter(stats, key, value) for key, value in vars(self).items()
        }
        if np.isnan(parameters["fruit_kg"]).all():
            raise UsageError("--model fruit-loss: requires the mass of one fruit; pass --fruit-kg")
        detected_count = np.where(stats.is_surveyed, stats.counts.sum(axis=1), np.nan)
        fruit_count = corrected.get("corrected", detected_count) / parameters["found_share"]
        mass_kg = fruit_count * parameters["fruit_kg"]
        hectares = stats.surveyed_m2 / _HECTARE_M2
        return {
            "loss_kg": mass_kg,
            "loss_t_ha": mass_kg / 1000 / hectares,
            "loss_share": mass_kg / 1000 / hectares / parameters["yield_t_ha"],
            "loss_value": (mass_kg * parameters["price_kg"]).round(2),
            **{f"used_{key}": values for key, values in parameters.items()},
        }


def _resolve_zone_parameter(stats: ZonalStats, key: str, default: float | None) -> FloatArray:
    values, names = [], (key, key[:_MAX_DBF_NAME_LENGTH])
    for zone_number, attributes in enumerate(stats.zones.attributes, 1):
        value = next(
            (v for k, v in attributes.items() if k.lower() in names and v not in (None, "")),
            default,
        )
        try:
            values.append(math.nan if value is None else float(str(value).replace(",", ".")))
            if values[-1] <= 0:
                raise ValueError
        except ValueError:
            raise UavcvError(
                f"--zones: {key} of zone {zone_number} is '{value}', expected a positive number"
            ) from None
    return np.array(values)


@dataclass(frozen=True)
class Wildfire:
    dead: float = 1.0
    infested: float = 1.0
    debris: float = 1.0
    """`dead`, `infested` and `debris` weight the fraction of objects in that condition."""
    levels: tuple[float, ...] = (0.1, 0.25, 0.5)
    """Risk thresholds for the moderate, high and extreme levels."""

    def __post_init__(self) -> None:
        if not all(0 <= weight < math.inf for weight in (self.dead, self.infested, self.debris)):
            raise UsageError("--set: the weights dead, infested and debris must not be negative")
        if len(self.levels) != 3 or not self.levels[0] < self.levels[1] < self.levels[2]:
            raise UsageError("--set levels: expected three increasing numbers, e.g. 0.1,0.25,0.5")

    def __call__(self, stats: ZonalStats, corrected: Columns) -> Columns:
        conditions = _classify_names(stats.classes)
        if stats.classes and not set(conditions) - {None, "alive"}:
            raise UavcvError(
                f"--model wildfire: none of {format_names(stats.classes)} is dead,"
                " infested or debris;"
                " pass --rename OLD=dead"
            )
        columns = zip(stats.classes, conditions, stats.counts.any(axis=0), strict=True)
        if unknown := [
            name for name, condition, is_present in columns if is_present and not condition
        ]:
            raise UavcvError(
                f"--model wildfire: cannot tell whether {format_names(unknown)} is alive, dead,"
                " infested or"
                " debris; pass --rename OLD=alive (or another of these), or select with --label"
            )
        counts = {condition: np.zeros(len(stats.counts)) for condition in _CONDITION_PATTERNS}
        for name, condition, count in zip(stats.classes, conditions, stats.counts.T, strict=True):
            if condition:
                counts[condition] += corrected.get(f"corrected_{name}", count)
        total = np.where(stats.is_surveyed, np.sum(list(counts.values()), axis=0).clip(1), np.nan)
        fractions = {
            condition: counts[condition] / total for condition in ("dead", "infested", "debris")
        }
        risk = np.sum(
            [getattr(self, condition) * fraction for condition, fraction in fractions.items()],
            axis=0,
        )
        levels = np.array(RISK_LEVELS, object)[np.digitize(risk.round(9), self.levels)]
        fraction_columns = {
            f"share_{condition}": fraction for condition, fraction in fractions.items()
        }
        return fraction_columns | {
            "risk": risk,
            "level": np.where(stats.is_surveyed, levels, np.array(None)),
        }


def _classify_names(names: list[str]) -> list[str | None]:
    """Return each class's condition. A species is alive if another class is that species dead.

    >>> _classify_names(["Pine", "dead_pine_tree", "oak", "burnt pine"])
    ['alive', 'dead', None, None]
    """
    condition_pattern = "|".join(
        (_CONDITION_PATTERNS["dead"], _CONDITION_PATTERNS["infested"], r"\btrees?\b")
    )
    species = [
        re.sub(condition_pattern, "", " ".join(_split_words(name))).split() for name in names
    ]
    pairs = list(zip(map(_match_condition, names), species, strict=True))
    known_species = [
        words for condition, words in pairs if words and condition in ("dead", "infested")
    ]
    return [
        condition or ("alive" if words in known_species else None) for condition, words in pairs
    ]


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def _match_condition(name: str) -> str | None:
    """Return the condition that whole words of the class name indicate, or None.

    >>> names = ("BeetleFireTree", "dead_tree", "non-infested", "Unhealthy", "olive")
    >>> list(map(_match_condition, names))
    ['infested', 'dead', 'alive', None, None]
    """
    words = " ".join(_split_words(name))
    patterns = (*_CONDITION_PATTERNS.items(), ("alive", _ALIVE_PATTERN))
    return next((condition for condition, pattern in patterns if re.search(pattern, words)), None)


def iter_zone_features(stats: ZonalStats, columns: Columns, is_numbered: bool) -> Iterator[Feature]:
    """Yield a feature per zone. An attribute that clashes with a column becomes `zone_NAME`."""
    for start in range(0, len(stats.zones.shapes), PART_SIZE):
        batch = slice(start, start + PART_SIZE)
        geometries = to_geometries(shapely.orient_polygons(stats.zones.shapes[batch]), None)
        values = (_to_json_values(name, column[batch]) for name, column in columns.items())
        rows = zip(geometries, stats.zones.attributes[batch], *values, strict=True)
        for number, (geometry, attributes, *metrics) in enumerate(rows, start + 1):
            properties = {
                f"zone_{key}" if key.lower() in columns else key: value
                for key, value in attributes.items()
            }
            if is_numbered and "zone" not in map(str.lower, properties):
                properties = {"zone": number} | properties
            properties.update(zip(columns, metrics, strict=True))
            yield {"type": "Feature", "geometry": geometry, "properties": properties}


def _to_json_values(name: str, values: Any) -> list[Any]:
    if values.dtype == object:
        return values.tolist()
    value_type = int if re.match("count|corrected(?!_share|_per_ha)", name) else float
    return [None if math.isnan(value) else value_type(value) for value in values.round(6).tolist()]
