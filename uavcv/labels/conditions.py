"""Conditions on the properties of objects, for `filter --where`."""

import operator
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from uavcv.core.boxes import BoolArray
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, UsageError, format_names
from uavcv.labels.dataset import Sample
from uavcv.labels.records import to_features

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SYNTAX = re.compile(r"\s*([^<>=!]*[^<>=!\s])\s*(<=|>=|!=|==?|<|>)\s*([^<>=\s].*?)\s*")


@dataclass(frozen=True)
class Condition:
    """A test of one property. An absent or null property equals only `null`.

    >>> Condition.from_text("change = Added, removed")
    Condition(name='change', operator='=', values=('added', 'removed'))
    """

    name: str
    operator: str
    values: tuple[float | str, ...]
    """The limit of a comparison, or the alternatives of `=` and `!=`."""

    @classmethod
    def from_text(cls, text: str) -> Self:
        if match := _SYNTAX.fullmatch(text):
            values = tuple(
                _normalize_value(item.strip().strip("'\"")) for item in match[3].split(",")
            )
            if match[2] not in _COMPARISONS or [type(value) for value in values] == [float]:
                return cls(match[1], match[2], values)
        raise UsageError(
            f"--where {text}: expected a condition such as 'height_m>=2' or change=added"
        )

    def evaluate(self, objects: Detections) -> BoolArray:
        compare = _COMPARISONS.get(self.operator)
        if compare and objects.record_lines and self.name != "label":  # Lines stay unparsed.
            numbers = objects.get_numeric_property(self.name)
            if not np.isnan(numbers).any():
                return compare(numbers, self.values[0])
        features = to_features(Sample(None, objects))
        values = [_normalize_value(feature["properties"].get(self.name)) for feature in features]
        if compare:
            numbers = np.array([value if isinstance(value, float) else np.nan for value in values])
            return compare(numbers, self.values[0])
        return np.array([value in self.values for value in values], bool) != (self.operator == "!=")


def _normalize_value(value: Any) -> float | str:
    """Return a number, also from text, or else case-folded text."""
    if not isinstance(value, bool):
        with suppress(TypeError, ValueError):
            return float(value)
    return "null" if value is None else str(value).casefold()


def check_properties(parts: Iterable[Sample], names: Collection[str]) -> Iterator[Sample]:
    """Yield `parts`, and then raise if they have objects, but none with one of `names`."""
    missing, available = set(names), set[str]()
    for part in parts:
        for feature in to_features(part) if missing else ():
            available.update(feature["properties"])
            if not (missing := missing - available):
                break
        yield part
    if missing and available:
        raise UavcvError(
            f"--where: no object has {format_names(sorted(missing))};"
            f" the input has {format_names(sorted(available), 20)}"
        )
