"""Parsing of a DJI video's flight log, which is an SRT subtitle sidecar."""

import math
import re
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Self

from uavcv.core.errors import wrap_read_errors
from uavcv.imagery.camera import (
    METERS_PER_DEGREE,
    Camera,
    compute_focal_px,
    replace_placeholder_angles,
)

_NUMBER = r"[-+]?\d+(?:\.\d+)?"
_TIME = r"(\d+):(\d\d):(\d\d)[,.](\d+)"
_CUE = re.compile(rf"{_TIME}\s*-->\s*{_TIME}")
_NEXT_NUMBER = re.compile(r"\n\d+\n[\d:,. >-]*\Z")
_GPS = re.compile(
    rf"(?:GPS|RTK)\s*\(\s*({_NUMBER})\s*,\s*({_NUMBER})\s*(?:,\s*(?:{_NUMBER}|n/a)\s*(M)?)?"
)
_DECIMAL_COMMA = re.compile(r"(?:GPS|RTK|latitude)[\s(:]*[-+]?\d+,\d{4}")
_GIMBAL = re.compile(rf"G\.PRY\s*\(\s*({_NUMBER})[^,]*,\s*({_NUMBER})[^,]*,\s*({_NUMBER})")
_AIRCRAFT = re.compile(rf"F\.PRY\s*\([^,]*,[^,]*,\s*({_NUMBER})")
_FIELD = re.compile(rf"(?<![\w.])(\w+)\s*[: ]\s*({_NUMBER})")
_DATE = re.compile(r"(\d{4})[.-](\d\d?)[.-](\d\d?) (\d\d?):(\d\d):(\d\d)")
_IN_FEET = re.compile(rf"\b(?:H|BAROMETER|Hb)[: ]+{_NUMBER} ?ft", re.IGNORECASE)
_FOOT_M = 0.3048
_INTERPOLATED_FIELDS = (
    "latitude",
    "longitude",
    "altitude_m",
    "height_m",
    "yaw",
    "pitch",
    "roll",
    "flight_yaw",
)
# Cues further than this from a frame's time are not used for its pose.
_MAX_GAP_S = 1.5
_COURSE_WINDOW_S, _MIN_TRAVEL_M = 2, 2


@dataclass(frozen=True)
class FlightLog:
    start_times: list[float]
    cameras: list[Camera]

    @classmethod
    def from_file(cls, path: Path, size: tuple[int, int]) -> Self:
        with wrap_read_errors(path, "a flight log"):
            cues = _parse_cues(path.read_text("utf-8-sig", errors="replace"))
            return cls([time for time, _ in cues], [parse_camera(text, size) for _, text in cues])

    def get_camera(self, seconds: float) -> Camera | None:
        if not (camera := self._interpolate_camera(seconds)):
            return None
        endpoints = (
            self._interpolate_camera(seconds + step) or camera
            for step in (-_COURSE_WINDOW_S, _COURSE_WINDOW_S)
        )
        return replace(camera, course=_compute_course(*endpoints))

    def _interpolate_camera(self, seconds: float) -> Camera | None:
        """Interpolate between the two adjacent cues, which may be a second apart."""
        next_index = bisect_right(self.start_times, seconds)
        neighbors = [
            index for index in (next_index - 1, next_index) if 0 <= index < len(self.start_times)
        ]
        neighbors = [
            index for index in neighbors if abs(self.start_times[index] - seconds) <= _MAX_GAP_S
        ]
        if len(neighbors) < 2:
            return self.cameras[neighbors[0]] if neighbors else None
        fraction = (seconds - self.start_times[next_index - 1]) / (
            self.start_times[next_index] - self.start_times[next_index - 1]
        )
        first, second = (vars(self.cameras[index]) for index in neighbors)
        interpolated = dict(first)
        for key in (key for key in _INTERPOLATED_FIELDS if None not in (first[key], second[key])):
            step = second[key] - first[key]
            interpolated[key] += fraction * (
                step if key.endswith("_m") else (step + 180) % 360 - 180
            )
        return Camera(**interpolated)


def _parse_cues(text: str) -> list[tuple[float, str]]:
    """Return the start time in seconds and the text of each cue."""
    text = text.rstrip("\0")  # A power loss may leave the end of the file zero-filled.
    parts, cues = _CUE.split(text)[1:], []
    for start in range(0, len(parts), 9):
        hours, minutes, seconds, fraction = parts[start : start + 4]
        time = 3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}")
        cues.append((time, _NEXT_NUMBER.sub("", parts[start + 8])))
    if text.strip() and not cues:
        raise ValueError("it has no subtitles in UTF-8")
    for (previous_time, _), (time, _) in pairwise(cues):
        if time < previous_time - _MAX_GAP_S:
            raise ValueError(
                f"its times start again after {previous_time:g} s; give each video its log"
            )
    sizes = [len(cue_text.strip()) for _, cue_text in cues[-2:]]
    if len(sizes) == 2 and sizes[1] < sizes[0] and not text.endswith("\n"):
        cues.pop()  # It may be truncated inside a number.
    return sorted(cues, key=lambda cue: cue[0])


def parse_camera(text: str, size: tuple[int, int]) -> Camera:
    """Parse the text of one cue, for a video of `size`."""
    fields = {name.lower(): value for name, value in _FIELD.findall(text)}

    def get_field(*names: str) -> float | None:
        return next((float(fields[name]) for name in names if name in fields), None)

    gimbal = [get_field(f"gb_{name}") for name in ("pitch", "roll", "yaw")]
    pitch, roll, yaw = map(float, match.groups()) if (match := _GIMBAL.search(text)) else gimbal
    focal_mm = get_field("focal_len")
    if focal_mm and "." not in fields["focal_len"] and focal_mm >= 100:  # In tenths.
        focal_mm /= 10
    zoom = get_field("dzoom_ratio") or 1
    focal_mm = focal_mm and focal_mm * (zoom / 10_000 if zoom >= 1000 else zoom)
    latitude, longitude, accuracy_m = _parse_position(text, fields)
    height_m = get_field("rel_alt", "h", "barometer", "hb")
    camera = Camera(
        latitude=latitude,
        longitude=longitude,
        accuracy_m=accuracy_m,
        altitude_m=get_field("abs_alt", "altitude"),
        height_m=height_m and height_m * (_FOOT_M if _IN_FEET.search(text) else 1),
        yaw=yaw,
        pitch=pitch,
        roll=roll,
        flight_yaw=float(match[1]) if (match := _AIRCRAFT.search(text)) else None,
        focal_px=compute_focal_px(focal_mm, size) if focal_mm else None,
    )
    camera = replace_placeholder_angles(camera, is_suspect=True)
    if match := _DATE.search(text):
        with suppress(ValueError):
            year, month, day, hour, minute, second = map(int, match.groups())
            return replace(
                camera, time=datetime(year, month, day, hour, minute, second).isoformat()
            )
    return camera


def _parse_position(text: str, fields: dict[str, str]) -> tuple[float | None, ...]:
    """Return latitude, longitude, and the accuracy in meters if rounding limits it."""
    if _DECIMAL_COMMA.search(text):
        raise ValueError("its positions have decimal commas; change them to points")
    if match := _GPS.search(text):  # Only the Matrice, which ends in an M, has latitude first.
        texts = (match[1], match[2]) if match[3] else (match[2], match[1])
        unit = 1.0
    else:
        texts = fields.get("latitude", ""), fields.get("longitude", fields.get("longtitude", ""))
        if not all(texts):
            return None, None, None
        # Some Air 2 logs are in radians. As degrees, those numbers would all lie in the Atlantic.
        is_small = abs(float(texts[0])) <= math.pi / 2 and abs(float(texts[1])) <= math.pi
        unit = math.degrees(1) if is_small else 1.0
    latitude, longitude = (unit * float(coordinate) for coordinate in texts)
    if not (latitude or longitude) or abs(latitude) > 90 or abs(longitude) > 180:
        return None, None, None
    step_m = (
        unit
        * METERS_PER_DEGREE
        / 10 ** max(len(coordinate.partition(".")[2]) for coordinate in texts)
    )
    return latitude, longitude, round(step_m / 2, 1) if step_m > 6 else None


def _compute_course(start: Camera, end: Camera) -> float | None:
    if start.latitude is None or end.latitude is None:
        return None
    north = (end.latitude - start.latitude) * METERS_PER_DEGREE
    east = ((end.longitude or 0) - (start.longitude or 0) + 180) % 360 - 180
    east *= METERS_PER_DEGREE * math.cos(math.radians(start.latitude))
    has_moved = math.hypot(east, north) > max(_MIN_TRAVEL_M, 3 * (start.accuracy_m or 0))
    return math.degrees(math.atan2(east, north)) if has_moved else None
