"""Identity of a result's source image, so that another of the same name cannot overwrite it."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import orjson

_SAMPLE_BYTES = 2**16
_EXIF_TIME = re.compile(rb"[12]\d{3}:\d\d:\d\d \d\d:\d\d:\d\d")
# The date in a TIFF is usually that of its export, which changes when it is made again.
_UNDATED_SUFFIXES = (".tif", ".tiff")


def identify_source(path: Path) -> dict[str, str]:
    """Return `source_digest` and any `capture_time` of a file, or nothing if it cannot be read.

    The digest covers the size and three samples, so the cost is the same for any size.
    """
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            header = file.read(_SAMPLE_BYTES)
            checksum = hashlib.sha256(b"%d:%b" % (size, header))
            for offset in (size // 2, max(0, size - _SAMPLE_BYTES)):
                file.seek(offset)
                checksum.update(file.read(_SAMPLE_BYTES))
    except OSError:
        return {}
    identity = {"source_digest": checksum.hexdigest()[:32]}
    if path.suffix.lower() not in _UNDATED_SUFFIXES and (times := _EXIF_TIME.findall(header)):
        identity["capture_time"] = min(times).decode()  # Any later one is the time of an edit.
    return identity


def is_other_source(previous: Mapping[str, str], current: Mapping[str, str]) -> bool:
    """Return whether two entries are of different images, not of one that was moved or edited.

    >>> may = {"source": "card/a.jpg", "source_digest": "1", "capture_time": "2025:05:01 09:00:00"}
    >>> is_other_source(may, may | {"source": "archive/a.jpg"})
    False
    >>> is_other_source(may, may | {"source_digest": "2"})
    False
    >>> is_other_source(may, may | {"source_digest": "2", "capture_time": "2025:06:01 09:00:00"})
    True
    """

    def is_different(key: str) -> bool:
        return key in previous and key in current and previous[key] != current[key]

    is_same_content = "source_digest" in previous and not is_different("source_digest")
    return not is_same_content and (is_different("source") or is_different("capture_time"))


def read_stream_image(path: Path) -> str | None:
    """Return the `image` of a stream's first record, for a manifest entry that has no `source`."""
    with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        return orjson.loads(file.readline())["properties"]["image"]
    return None
