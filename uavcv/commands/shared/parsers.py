"""Parsers for option values."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from typer import BadParameter

from uavcv.core.errors import UsageError, wrap_read_errors


def _parse_float(text: str, is_allowed: Callable[[float], bool], expected: str) -> float:
    with suppress(ValueError):
        if is_allowed(value := float(text)):
            return value
    raise BadParameter(f"expected {expected}, got {text!r}")


def parse_number(text: str) -> float:
    return _parse_float(text, math.isfinite, "a number")


def parse_positive(text: str) -> float:
    return _parse_float(text, lambda value: 0 < value < math.inf, "a positive number")


def parse_fraction(text: str) -> float:
    return _parse_float(text, lambda value: 0 <= value <= 1, "a number from 0 to 1")


def parse_lat_lon(text: str) -> tuple[float, float]:
    """Parse LAT,LON in degrees."""
    parts = list(map(parse_number, text.split(",")))
    if len(parts) != 2 or abs(parts[0]) > 90 or abs(parts[1]) > 180:
        raise UsageError(f"{text}: expected LAT,LON in degrees, such as 46.84,-91.99")
    return parts[0], parts[1]


def parse_frame_step(text: str | None, flag: str = "--every") -> tuple[float, bool] | None:
    """Return the interval of `flag`, and whether its unit is frames rather than seconds."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"([\d.]+) ?(?:s|sec|seconds?|(f|frames?))?", text.lower())):
        raise UsageError(f"{flag} {text}: expected seconds, such as 0.5s, or frames, such as 30f")
    return parse_positive(match[1]), bool(match[2])


def parse_gsd(text: str | None) -> float | Literal["native"] | None:
    if text is None:
        return None
    return "native" if text == "native" else parse_positive(text)


def parse_bands(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    numbers = tuple(int(part) if part.strip().isdecimal() else 0 for part in text.split(","))
    if len(numbers) not in (1, 3) or 0 in numbers:
        raise UsageError(
            f"--bands {text}: expected three band numbers, such as 3,2,1, or one for grayscale"
        )
    return numbers


def parse_class_names(text: str | None) -> tuple[str, ...]:
    """Parse comma-separated names, or the path of a file with one name on each line."""
    if text is None:
        return ()
    if (path := Path(text)).suffix.lower() in (".txt", ".names", ".labels"):
        with wrap_read_errors(path, "a class list"):
            names = path.read_text("utf-8-sig").strip().splitlines()
    else:
        names = text.split(",")
    if not names or not all(map(str.strip, names)):
        raise UsageError(f"--classes {text}: expected a name for each class, such as car,truck")
    return tuple(map(str.strip, names))


def parse_area(text: str) -> tuple[float, str]:
    if not (match := re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?) ?(px|m2|m²)", text.lower())):
        raise UsageError(f"{text}: expected an area with a unit, such as 15000px or 2m2")
    return float(match[1]), match[2].replace("²", "2")


def parse_distance(text: str) -> tuple[float, str]:
    if not (match := re.fullmatch(r"(\d*\.?\d+) ?(px|m)", text.lower())):
        raise UsageError(f"{text}: expected a distance with a unit, such as 15px or 2m")
    return float(match[1]), match[2]


def parse_choices(flag: str, text: str, allowed: tuple[str, ...]) -> tuple[str, ...]:
    selected = tuple(choice.strip() for choice in text.lower().split(","))
    if unknown := [choice for choice in selected if choice not in allowed]:
        raise UsageError(f"{flag} {unknown[0]}: choose from {', '.join(allowed)}")
    return selected


def parse_steps(text: str | None, weights: str | None) -> tuple[str, ...]:
    selected = () if text is None else parse_choices("--steps", text, ("esrgan", "clahe", "wb"))
    if len(set(selected)) < len(selected) or (weights and "esrgan" not in selected):
        raise UsageError("--steps: each step may appear once, and --weights requires esrgan")
    return selected


def parse_pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    parts = [text.partition("=") for text in texts or ()]
    if invalid := [
        key + separator + value for key, separator, value in parts if not (key and value)
    ]:
        raise UsageError(f"{flag} {invalid[0]}: expected KEY=VALUE")
    return {key: value for key, _, value in parts}
