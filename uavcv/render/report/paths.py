"""Removal of local directory names, which a page for a client must not reveal."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

_SEPARATOR = re.compile(r"[/\\]")
_ROOT = r"(?:file:)?(?:[A-Za-z]:|~|\.\.?)?[/\\]"
# In a message, a path ends at a colon or a quote.
_DIRECTORY_IN_TEXT = re.compile(rf"(?<![^\s'\"(]){_ROOT}(?:[^:'\"\n]*[/\\])?")
_PATH = re.compile(rf"{_ROOT}.*[/\\].*|(?!\w+://).*[/\\].*\.[A-Za-z]\w{{1,7}}(?:[#|].*)?")


def shorten_paths(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to its file name, with as many directories as make it unique.

    >>> list(shorten_paths(["/home/ann/may/1.jpg", "/home/ann/june/1.jpg", "2.jpg"]).values())
    ['may/1.jpg', 'june/1.jpg', '2.jpg']
    """
    remaining, names = {path: _SEPARATOR.split(path) for path in paths}, dict[str, str]()
    order, depth = list(remaining), 0
    while remaining:
        depth += 1
        tails = {path: "/".join(parts[-depth:]) for path, parts in remaining.items()}
        counts = Counter(tails.values())
        for path, tail in tails.items():
            if counts[tail] == 1 or depth >= len(remaining[path]):
                names[path] = tail
                del remaining[path]
    return {path: names[path] for path in order}


def hide_directory(value: Any) -> Any:
    r"""Reduce a property that is a file path to the file name.

    >>> [hide_directory(value) for value in ("C:\\jobs\\plots.shp", "pine/larch", 3)]
    ['plots.shp', 'pine/larch', 3]
    """
    is_path = isinstance(value, str) and len(value) < 4096 and _PATH.fullmatch(value)
    return _SEPARATOR.split(value)[-1] if is_path else value


def hide_directories_in_message(message: str, image: str | None, image_name: str) -> str:
    return _DIRECTORY_IN_TEXT.sub("", message.replace(image, image_name) if image else message)
