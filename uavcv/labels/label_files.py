"""Reading the bytes of label files, whole or as samples for format detection."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from pathlib import Path

from uavcv.core.errors import wrap_read_errors
from uavcv.core.inputs import suspend_tracking

_DOCUMENT_NAME = re.compile("readme|licen[cs]e")


def group_label_files(paths: Iterable[str], excluded_names: Container[str]) -> dict[str, list[str]]:
    """Group `paths` by directory, without documents and the lowercase `excluded_names`."""
    paths_by_directory = defaultdict(list)
    for path in paths:
        start = path.rfind("/") + 1
        if (name := path[start:].lower()) not in excluded_names and not _DOCUMENT_NAME.match(name):
            paths_by_directory[path[:start]].append(path)
    return paths_by_directory


def find_file(directory: Path, name: str) -> Path | None:
    """Find a file named `name`, as it is or with the capitals that Windows users type."""
    stem, _, suffix = name.rpartition(".")
    stems, suffixes = (stem, stem.capitalize(), stem.upper()), (suffix, suffix.upper())
    return next(
        filter(Path.is_file, (directory / f"{a}.{b}" for a in stems for b in suffixes)), None
    )


def read_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


@suspend_tracking()
def read_file_head(path: str) -> bytes:
    """Read the first 4096 bytes of a file, for format detection."""
    with wrap_read_errors(path, "labels"), open(path, "rb", buffering=0) as file:
        return file.read(4096)


def sample_first_lines(paths: Iterable[str], count: int = 5) -> Iterator[str]:
    """Yield the first line of each of the first `count` text files that are not empty."""
    texts = (read_file_head(path).decode("utf-8-sig", "replace").strip() for path in paths)
    return (text.splitlines()[0] for text in islice(filter(None, texts), count))
