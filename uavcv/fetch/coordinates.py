"""Parsing of the points and bounding boxes to fetch."""

import re
from collections.abc import Callable, Iterable, Iterator

from uavcv.core.errors import UsageError, wrap_read_errors
from uavcv.fetch.mosaic import FetchArea

_MAX_LATITUDE = 85.0511
_COORDINATE_PATTERN = re.compile(r"^\W*\d|\d[.,]\d")
_LONGITUDE_FIRST = re.compile(r"\W*(lon|lng|x\b|east)", re.IGNORECASE)


def parse_areas(
    points: Iterable[str], size: int, bbox: str | None, read_stdin: Callable[[], bytes]
) -> list[FetchArea]:
    """Return a `size` px square per LAT,LON in `points`, then `bbox`. A point "-" reads stdin."""
    areas = []
    for text in points:
        is_stdin = text == "-"
        pairs = (
            _read_points(read_stdin) if is_stdin else [_parse_coordinates(text, 2, f"--at {text}")]
        )
        areas += [FetchArea(lon, lat, lon, lat, size) for lat, lon in pairs]
    return [*areas, FetchArea(*_parse_bbox(bbox))] if bbox else areas


def _parse_coordinates(
    text: str, count: int, context: str, is_swapped: bool = False
) -> list[float]:
    """Parse LAT,LON (`count` 2) or W,S,E,N (`count` 4). `context` prefixes error messages."""
    text = re.sub('["°]', "", text).replace("\u2212", "-").strip().rstrip(",;")
    # A comma can be a decimal separator only if another character separates the fields.
    if len(fields := re.split(r"\s*[;\t]\s*", text)) != count:
        fields = re.split(r"\s*[,;]\s*|\s+", text)
    if len(fields) != count or not all(re.fullmatch(r"[-+]?\d+[.,]?\d*", f) for f in fields):
        raise UsageError(f"{context}: expected {count} numbers in decimal degrees")
    coordinates = [float(field.replace(",", ".")) for field in fields][:: -1 if is_swapped else 1]
    latitudes, longitudes = (
        (coordinates[:1], coordinates[1:]) if count == 2 else (coordinates[1::2], coordinates[::2])
    )
    if max(map(abs, latitudes)) > _MAX_LATITUDE or max(map(abs, longitudes)) > 180:
        raise UsageError(
            f"{context}: is out of range; --at starts with a latitude, --bbox with a longitude"
        )
    return coordinates


def _read_points(read_stdin: Callable[[], bytes]) -> Iterator[list[float]]:
    """Yield the points on stdin, after any title and header. A header may put longitude first."""
    with wrap_read_errors("stdin", "coordinates"):
        lines = read_stdin().decode("utf-8-sig").splitlines()
    numbered_lines = [(n, line) for n, line in enumerate(lines, 1) if re.search(r"\w", line)]
    is_swapped = False
    while numbered_lines and not _COORDINATE_PATTERN.search(numbered_lines[0][1]):
        is_swapped = bool(_LONGITUDE_FIRST.match(numbered_lines.pop(0)[1]))
    for line_number, line in numbered_lines:
        yield _parse_coordinates(line, 2, f"stdin: line {line_number}", is_swapped)


def _parse_bbox(text: str) -> tuple[float, float, float, float]:
    west, south, east, north = _parse_coordinates(text, 4, f"--bbox {text}")
    if south >= north or (west >= east and west - east < 180):
        raise UsageError(f"--bbox {text}: expected west, south, east and north, in that order")
    return west, south, east, north
