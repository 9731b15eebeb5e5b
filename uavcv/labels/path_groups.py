"""The `--group` option, which derives a group name, such as a stand or a flight, from a path."""

import re
from collections.abc import Sequence
from pathlib import Path

from uavcv.core.errors import UavcvError, UsageError
from uavcv.labels.dataset import Sample


def find_group_key(image: str | None, pattern: str) -> str | None:
    """Return what `pattern` matches in the shortest possible tail of the path `image`, or None.

    >>> [find_group_key("may/B01_7.jpg", pattern) for pattern in ("^(B..)_", "folder", "image")]
    ['B01', 'may', 'may/B01_7.jpg']
    """
    path = Path(str(image))
    if pattern in ("folder", "image"):
        return str(path.parent if pattern == "folder" else path)
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"--group {pattern}: {error}") from error
    suffixes = ("/".join(path.parts[start:]) for start in reversed(range(len(path.parts))))
    match = next(filter(None, map(expression.search, suffixes)), None)
    return match and match[1 if expression.groups else 0]


def find_group_keys(samples: Sequence[Sample], pattern: str) -> list[str | None]:
    """Return the key of each sample. At least one must match."""
    if not any(keys := [find_group_key(sample.image, pattern) for sample in samples]):
        raise UsageError(f"--group {pattern}: matches no image path, such as {samples[0].image}")
    return keys


def require_group_key(image: str | None, pattern: str) -> str:
    """Return the key of an image that a table by group must not omit."""
    if image is None:
        raise UavcvError("--group: the input has objects that name no image")
    if not (key := find_group_key(image, pattern)):
        raise UsageError(f"--group {pattern}: does not match the image path {image}")
    return key
