"""Image lineage parsed from file names: augmented copies and tiles of a larger image."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from uavcv.labels.alignment import ROBOFLOW_SUFFIX_PATTERN
from uavcv.labels.dataset import Sample
from uavcv.labels.output_names import build_short_names

_COPY_SUFFIX = re.compile(
    rf"(?:{ROBOFLOW_SUFFIX_PATTERN}"
    r"|_aug\d+_[a-z]+"  # uavcv's
    r"|[_.-](?:aug(?:mented)?|[hv]?flip(?:ped)?|rot(?:ated?)?|blur(?:red)?|nois[ey]|hsv)[_-]?\d*"
    r"| - copy|[ _]copy)+$"
)
_TILE_SUFFIX = re.compile(r"_x(\d+)_y(\d+)$")
_SAHI_TILE_SUFFIX = re.compile(r"_(\d+)_(\d+)_(\d+)_(\d+)$")


class Lineage(NamedTuple):
    original: str
    """The stem without augmentation suffixes."""
    parent: str
    """The image that `offset` refers to: `original`, unless that is a tile."""
    offset: tuple[int, int]
    root: str
    """The earliest ancestor, without any tile or augmentation suffix."""


def parse_lineage(stem: str, size: tuple[int, int] | None = None) -> Lineage:
    """Parse a file stem. `size` distinguishes a SAHI tile from any name ending in four numbers.

    >>> parse_lineage("ortho_x0512_y0000_aug1_rotate")
    Lineage(original='ortho_x0512_y0000', parent='ortho', offset=(512, 0), root='ortho')
    """
    original = parent = _COPY_SUFFIX.sub("", stem) or stem
    x = y = 0
    while match := _TILE_SUFFIX.search(parent) or _match_sahi_tile(parent, size):
        parent = parent[: match.start()]
        x = x + int(match[1])
        y = y + int(match[2])
        size = None
    # A tile of a copy has an unknown offset.
    if parent != original and _COPY_SUFFIX.search(parent):
        return parse_lineage(parent)._replace(parent=stem, offset=(0, 0))
    return Lineage(original, parent, (x, y), parent)


def _match_sahi_tile(stem: str, size: tuple[int, int] | None) -> re.Match[str] | None:
    if match := _SAHI_TILE_SUFFIX.search(stem):
        x0, y0, x1, y1 = map(int, match.groups())
        return match if (x1 - x0, y1 - y0) == size else None
    return None


def _find_copied_parent(name: str, copied: set[str]) -> str:
    """Return the ancestor of tile `name` that is in `copied`, or `name` if there is none."""
    parent = name
    while copied and parent not in copied and (match := _TILE_SUFFIX.search(parent)):
        parent = parent[: match.start()]
    return parent if parent in copied else name


def parse_lineages(samples: Sequence[Sample]) -> list[Lineage]:
    stems = [name.rpartition(".")[0].casefold() for name in build_short_names(samples)]
    parsed = [parse_lineage(stem, sample.size) for stem, sample in zip(stems, samples, strict=True)]
    copied = {
        lineage.original
        for stem, lineage in zip(stems, parsed, strict=True)
        if lineage.parent == stem != lineage.root
    }
    parsed = [
        lineage._replace(original=_find_copied_parent(lineage.original, copied))
        for lineage in parsed
    ]
    # Numbering often restarts in each split, so a repeated name without a suffix implies no link.
    root_counts = Counter(
        lineage.root for stem, lineage in zip(stems, parsed, strict=True) if stem == lineage.root
    )
    return [
        Lineage(path := f"/{sample.image}", path, (0, 0), path)
        if stem == lineage.root and root_counts[stem] > 1
        else lineage
        for sample, stem, lineage in zip(samples, stems, parsed, strict=True)
    ]
