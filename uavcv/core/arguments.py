"""Validation of the arguments of the public functions."""

import math
import os
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import NoReturn

from uavcv.core.errors import UsageError

type StrPath = str | os.PathLike[str]


def check_range(
    name: str, value: object, minimum: float, maximum: float, kind: type = Real
) -> None:
    number = float(value) if isinstance(value, Real) and isinstance(value, kind) else math.nan
    if value is not None and not (math.isfinite(number) and minimum <= number <= maximum):
        noun = "an integer" if kind is Integral else "a finite number"
        reject_argument(name, value, f"{noun} from {minimum:g} to {maximum:g}")


def validate_bands(bands: Sequence[int] | None) -> tuple[int, ...] | None:
    if bands is not None and (len(bands) not in (1, 3) or min(bands) < 1):
        reject_argument("bands", bands, "three band numbers from 1, or one for grayscale")
    return None if bands is None else tuple(bands)


def validate_path(name: str, path: StrPath | None) -> Path | None:
    if path is not None and not Path(path).exists():
        reject_argument(name, os.fspath(path), "an existing path")
    return Path(path) if path else None


def check_choice(name: str, value: str | None, choices: Collection[str | None]) -> None:
    if value not in choices:
        reject_argument(name, value, f"one of {', '.join(map(repr, choices))}")


def reject_argument(name: str, value: object, expected: str) -> NoReturn:
    raise UsageError(f"{name}: expected {expected}, got {value!r}")
