"""The capture time of a photo, with its UTC offset where the metadata determines it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

_DATETIME = re.compile(r"\s*(\d{4})[:-](\d\d)[:-](\d\d)[ T](\d\d):(\d\d):(\d\d)")
_OFFSET = re.compile(r"([-+])(0\d|1[0-4]):?([0-5]\d)")
_OFFSET_STEP = timedelta(minutes=15)
_MIN_OFFSET, _MAX_OFFSET = timedelta(hours=-12), timedelta(hours=14)
# A receiver without a fix writes the Unix or the GPS epoch.
_MIN_GPS_YEAR = 2000


def parse_capture_time(tags: Mapping[str, str], gps_time: list[float]) -> str | None:
    """Return the time in ISO 8601. A GPS time overrides the camera clock, which may be unset.

    Args:
        tags: EXIF and XMP values by tag name.
        gps_time: The hours, minutes and seconds of GPSTimeStamp.
    """
    clock_time = _parse_datetime(tags.get("DateTimeOriginal", ""))
    if utc_time := _parse_utc_time(tags, gps_time, clock_time):
        offset = round(((clock_time or utc_time) - utc_time) / _OFFSET_STEP) * _OFFSET_STEP
        zone = timezone(offset) if _MIN_OFFSET <= offset <= _MAX_OFFSET else UTC
        return utc_time.replace(tzinfo=UTC).astimezone(zone).isoformat(timespec="seconds")
    if not clock_time:
        return None
    offsets = (_OFFSET.match(tags.get(name, "")) for name in ("OffsetTimeOriginal", "OffsetTime"))
    match = next(filter(None, offsets), None)
    return clock_time.isoformat() + ("{}{}:{}".format(*match.groups()) if match else "")


def _parse_utc_time(
    tags: Mapping[str, str], gps_time: list[float], clock_time: datetime | None
) -> datetime | None:
    names = ("drone-dji:UTCAtExposure", "sensefly:UTCTime")
    candidates = [_parse_datetime(tags.get(name, "")) for name in names]
    if len(gps_time) == 3 and all(0 <= value <= 60 for value in gps_time):
        time_of_day = timedelta(hours=gps_time[0], minutes=gps_time[1], seconds=gps_time[2])
        if date := _parse_datetime(f"{tags.get('GPSDateStamp', '')[:10]} 00:00:00"):
            candidates.append(date + time_of_day)
        elif clock_time and any(gps_time) and "GPSDateStamp" not in tags:
            # Without a date, the offset is known modulo 24 hours: -11 h equals +13 h.
            same_day = clock_time.replace(hour=0, minute=0, second=0) + time_of_day
            times = [same_day + timedelta(days=days) for days in (-1, 0, 1)]
            low, high = _MIN_OFFSET - _OFFSET_STEP / 2, _MAX_OFFSET + _OFFSET_STEP / 2
            times = [time for time in times if low <= clock_time - time <= high]
            candidates += times if len(times) == 1 else []
    return next((time for time in candidates if time and time.year >= _MIN_GPS_YEAR), None)


def _parse_datetime(text: str) -> datetime | None:
    if match := _DATETIME.match(text):
        year, month, day, hour, minute, second = map(int, match.groups())
        with suppress(ValueError):  # An unset clock is all zeros.
            return datetime(year, month, day, hour, minute, second) if 1 < year < 9999 else None
    return None
