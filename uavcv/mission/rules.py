"""Alert rules: which detections alert, with what priority, and to which recipients."""

import hashlib
import math
import os
import re
import time
import tomllib
from collections import Counter
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import shapely
import shapely.affinity

from uavcv.analysis.zones import Zones
from uavcv.core.class_names import find_missing_names, fold_names, has_similar_name
from uavcv.core.detections import Detections, Feature
from uavcv.core.errors import UavcvError, format_names, warn, wrap_read_errors
from uavcv.labels.dataset import Sample
from uavcv.labels.filters import AreaLimit, ObjectFilter
from uavcv.labels.layout import to_portable_path
from uavcv.labels.projection import get_lonlat_shapes
from uavcv.labels.records import to_features

_DURATION = re.compile(r"\d+(\.\d+)? ?[smhd]")
_NonNegative = Annotated[float, msgspec.Meta(ge=0)]
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
DEGREE_M = 110_500
"""A lower bound on the length of one degree of latitude."""
_LIST_KEYS = ("labels", "notify")
_VARIABLE = re.compile(r"\$\{(\w+)\}|^\$(\w+)$")


class Rule(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    name: str
    notify: tuple[str, ...] = ()
    """Apprise URLs, which may name environment variables."""
    labels: tuple[str, ...] = ()
    min_score: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    min_area_m2: _NonNegative | None = None
    max_area_m2: _NonNegative | None = None
    within: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    """A GIS file of zones, relative to the rules file."""
    max_age: str | None = None
    priority: float = 0
    merge_distance_m: _NonNegative | None = msgspec.field(default=None, name="apart_m")
    """Maximum distance between views of one object. Default: twice error_m, at most 15 m."""
    forget_after: str = "24h"
    max_alerts: Annotated[int, msgspec.Meta(ge=1)] = msgspec.field(default=100, name="most")
    """The maximum number of alerts per batch. The excess is stored for the next batch."""

    def __post_init__(self) -> None:
        for key, duration in (("max_age", self.max_age), ("forget_after", self.forget_after)):
            if duration is not None and not _DURATION.fullmatch(duration):
                raise ValueError(
                    f"{key}: expected a duration such as 90s, 30m, 2h or 1d, got '{duration}'"
                )
        if self.max_area_m2 is not None and self.max_area_m2 < (self.min_area_m2 or 0):
            raise ValueError("max_area_m2 is less than min_area_m2")


def _read_rules(path: Path) -> list[Rule]:
    with wrap_read_errors(path, "rules"):
        match tomllib.loads(path.read_text("utf-8-sig")):
            case {"rule": [dict(), *_] as tables, **others} if not others:
                pass
            case _:
                raise ValueError("each rule must start with a [[rule]] line, followed by its keys")
    rules: dict[str, Rule] = {}
    for rule_number, table in enumerate(tables, 1):
        with wrap_read_errors(f"{path}: rule {rule_number}", "a rule"):
            wrapped_scalars = {
                key: [table[key]] for key in _LIST_KEYS if isinstance(table.get(key), str)
            }
            rule = msgspec.convert(table | wrapped_scalars, Rule)
            if rules.setdefault(rule.name, rule) is not rule:
                raise ValueError("two rules have the same name")
    return list(rules.values())


def parse_duration(duration: str) -> float:
    return float(duration[:-1]) * _SECONDS_PER_UNIT[duration[-1]]


@dataclass(frozen=True)
class Recipient:
    key: str
    """Identifier in the state database."""
    name: str
    """Display name, which contains no secret."""
    url: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class RuleMatch:
    rule: Rule
    feature: Feature
    location: tuple[float, float] | None
    capture_time: datetime | None
    """Naive if the camera recorded no UTC offset."""
    sample: Sample
    zone: str = ""
    """A phrase for the title, such as `in Park`."""

    @property
    def time(self) -> float | None:
        """`capture_time` as a POSIX timestamp. A naive time is read in the host's time zone."""
        return self.capture_time.timestamp() if self.capture_time else None

    @property
    def properties(self) -> dict[str, Any]:
        return self.feature["properties"]

    @property
    def sort_key(self) -> tuple[float, ...]:
        score = self.properties.get("score")
        return self.rule.priority, 1 if score is None else score, self.time or 0


class RuleSet:
    def __init__(self, path: Path) -> None:
        self.rules, self._path = _read_rules(path), path
        self._zones = {
            rule.name: Zones.from_file(path.parent / to_portable_path(rule.within))
            for rule in self.rules
            if rule.within
        }
        self.expired_counts = Counter[str]()
        """For each rule's name, the number of matching objects that were older than `max_age`."""
        urls = {url for rule in self.rules for url in rule.notify}
        self._key_counts = Counter(map(_hash_url, urls))

    def resolve_recipients(self, rule: Rule, must_exist: bool = True) -> list[Recipient]:
        def expand_variable(variable_match: re.Match[str]) -> str:
            if (
                not (text := os.environ.get(name := variable_match[1] or variable_match[2], ""))
                and must_exist
            ):
                raise UavcvError(
                    f"{self._path}: rule '{rule.name}' needs the variable {name}; set it"
                )
            return text

        return [
            Recipient(
                self._get_recipient_key(url_template, rule, recipient_number),
                f"recipient {recipient_number} of rule '{rule.name}'",
                _VARIABLE.sub(expand_variable, url_template),
            )
            for recipient_number, url_template in enumerate(rule.notify, 1)
        ]

    def _get_recipient_key(self, url: str, rule: Rule, recipient_number: int) -> str:
        """Return a key that no different URL has, and that reveals no password."""
        key = _hash_url(url)
        return key if self._key_counts[key] == 1 else f"{key} {recipient_number} {rule.name}"

    def iter_matches(self, sample: Sample) -> Iterator[RuleMatch]:
        """Yield one match for each pair of an object and a rule that it satisfies."""
        capture_time = get_capture_time(sample)
        # Without a UTC offset the age is unknown, so `max_age` does not apply.
        age_s = 0.0
        if capture_time and capture_time.tzinfo:
            age_s = time.time() - capture_time.timestamp()
        # Drop the objects, or each match would keep all of them in memory.
        empty_sample = replace(sample, objects=Detections.from_arrays())
        for rule in self.rules:
            for feature, location, zone in self._match_objects(rule, sample):
                if rule.max_age and age_s > parse_duration(rule.max_age):
                    self.expired_counts[rule.name] += 1
                    continue
                if not location:
                    warn(f"{sample.image}: has objects with no location, which alert without one")
                yield RuleMatch(rule, feature, location, capture_time, empty_sample, zone)

    def _match_objects(
        self, rule: Rule, sample: Sample
    ) -> Iterator[tuple[Feature, tuple[float, float] | None, str]]:
        """Yield each match's feature, location and zone. A test that lacks its data passes."""
        sample = ObjectFilter(rule.min_score, labels=rule.labels)(sample)
        shapes = get_lonlat_shapes(sample)
        is_located = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
        has_area = is_located & (
            (shapely.get_dimensions(shapes) == 2)
            | ~np.isnan(sample.objects.get_numeric_property("area_m2"))
        )
        min_area, max_area = (
            None if area_m2 is None else AreaLimit(area_m2, "m2")
            for area_m2 in (rule.min_area_m2, rule.max_area_m2)
        )
        with_area, without_area, unlocated = (
            replace(sample, objects=sample.objects[mask])
            for mask in (has_area, is_located & ~has_area, ~is_located)
        )
        zones = self._zones.get(rule.name)
        for subset in (ObjectFilter(None, min_area, max_area)(with_area), without_area):
            centroids = shapely.centroid(get_lonlat_shapes(subset))
            for feature, centroid in zip(to_features(subset), centroids, strict=True):
                error_m = feature["properties"].get("error_m") or 0
                zone = _describe_zone(zones, centroid, error_m) if zones else ""
                if zone is not None:
                    yield feature, (centroid.x, centroid.y), zone
        yield from ((feature, None, "") for feature in to_features(unlocated))

    def check_labels(self, classes: Set[str]) -> Iterator[str]:
        """Compare the rules' labels with the input's `classes`, and yield error messages.

        An absent label is an error if it resembles a class or if no rule can match. Otherwise it
        is a warning, because one rules file may serve several models.
        """
        can_match = any(
            not rule.labels or fold_names(rule.labels) & fold_names(classes) for rule in self.rules
        )
        for rule in self.rules if classes else ():
            if unknown := find_missing_names(rule.labels, classes):
                message = (
                    f"{self._path}: rule '{rule.name}': no class is called {format_names(unknown)};"
                    f" the input has {format_names(sorted(classes), 8)}"
                )
                unmatched = find_missing_names(classes, rule.labels)
                if not can_match or has_similar_name(unknown, unmatched):
                    yield f"{message}; correct its labels"
                else:
                    warn(message)


def _hash_url(url: str) -> str:
    return hashlib.sha256(re.sub(r":[^:/@]*@", "@", url).encode()).hexdigest()[:16]


def _describe_zone(zones: Zones, point: shapely.Point, error_m: float) -> str | None:
    """Name the zone that contains `point` or is within `error_m` of it. None if there is none."""
    if len(indices := np.flatnonzero(shapely.intersects(zones.shapes, point))):
        return f"in {zones.names[indices[0]]}"
    if error_m > 0:
        circle = point.buffer(error_m / DEGREE_M)
        ellipse = shapely.affinity.scale(circle, xfact=1 / math.cos(math.radians(point.y)))
        if len(indices := np.flatnonzero(shapely.intersects(zones.shapes, ellipse))):
            return f"near {zones.names[indices[0]]}"
    return None


def get_capture_time(sample: Sample) -> datetime | None:
    """The file's mtime is no substitute: on a memory card it is the camera's local time."""
    with suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
        capture_time = datetime.fromisoformat(sample.metadata["pose"]["time"])
        capture_time.timestamp()  # Raises if the platform cannot represent it.
        return capture_time
    return None
