"""Output names of the images in a new dataset. No name can escape the output directory."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from uavcv.labels.dataset import Sample
from uavcv.labels.extraction import get_embedded_root
from uavcv.labels.layout import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    get_basename,
    get_directory,
    get_stem,
    parse_split_name,
)
from uavcv.labels.sequences import parse_frame_name

_UNSAFE = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff/\\:*?"<>|]|^[.\s]|[.\s]$')


def sanitize_name(name: str) -> str:
    """Return a portable file name that is not hidden and has no path separators.

    >>> sanitize_name("../up"), sanitize_name("Tile 1")
    ('_._up', 'Tile 1')
    """
    return _UNSAFE.sub("_", name) or "_"


def assign_output_names(samples: Sequence[Sample], unique_across_splits: bool = False) -> list[str]:
    """Return paths relative to the images' common directory, without role or split directories.

    Stems that collide within a split are disambiguated by those directory names, then by the
    suffix (`a.jpg.jpg`, `a.png.png`), then by an index. With `unique_across_splits`, collisions
    between splits are resolved too.
    """
    images = [str(sample.image) for sample in samples]
    prefixes = _compute_prefixes(samples)
    names = build_short_names(samples)
    strategies = (
        lambda index: prefixes[get_directory(images[index])][1] + get_basename(names[index]),
        lambda index: names[index] + names[index][names[index].rfind(".") :],
        lambda index: f"_{index + 1}.".join(names[index].rsplit(".", 1)),
    )
    for rename in strategies:
        keys = [
            (unique_across_splits or sample.split, name.rpartition(".")[0].casefold())
            for sample, name in zip(samples, names, strict=True)
        ]
        if len(counts := Counter(keys)) == len(keys):
            break
        names = [
            rename(index) if counts[key] > 1 else names[index] for index, key in enumerate(keys)
        ]
    return names


def build_short_names(samples: Sequence[Sample]) -> list[str]:
    """Return the names of `assign_output_names` before collisions are resolved."""
    images = [str(sample.image) for sample in samples]
    prefixes = _compute_prefixes(samples)
    files = map(_make_file_name, images)
    return [
        prefixes[get_directory(image)][0] + file for image, file in zip(images, files, strict=True)
    ]


def _make_file_name(image: str) -> str:
    """Return an image's file name. A video frame becomes a JPEG.

    >>> _make_file_name("flight/a.mp4#12"), _make_file_name("flight/b")
    ('a_000012.jpg', 'b.jpg')
    """
    name = get_basename(image)
    if "#" in name and (position := parse_frame_name(name)).is_video:
        name = f"{get_stem(position.sequence)}_{position.number:06}.jpg"
    return sanitize_name(name if "." in name[1:] else f"{name}.jpg")


def _compute_prefixes(samples: Sequence[Sample]) -> dict[str, tuple[str, str]]:
    """Return the short and the long name prefix for each image directory.

    The samples of each source in a merged dataset have their own common directory.
    """
    last_samples = {get_directory(str(sample.image)): sample for sample in samples}
    paths_by_source: dict[Path | None, dict[str, str]] = defaultdict(dict)
    for directory, sample in last_samples.items():
        path = os.path.abspath(directory).removeprefix(get_embedded_root())
        paths_by_source[sample.source][directory] = path or os.sep
    common_lengths = {
        source: len(os.path.commonpath(list(paths.values())))
        for source, paths in paths_by_source.items()
    }
    prefixes = {}
    for directory, sample in last_samples.items():
        relative_path = paths_by_source[sample.source][directory][common_lengths[sample.source] :]
        parts = [sanitize_name(part) for part in relative_path.split(os.sep) if part]
        is_role = [
            part.lower() in IMAGE_DIRECTORIES + LABEL_DIRECTORIES
            or part == sample.split
            or parse_split_name(part)
            for part in parts
        ]
        short_prefix = "".join(
            f"{part}/" for part, role in zip(parts, is_role, strict=True) if not role
        )
        role_prefix = "".join(f"{part}_" for part, role in zip(parts, is_role, strict=True) if role)
        if sample.source and len(paths_by_source) > 1:
            role_prefix = f"{sanitize_name(sample.source.absolute().stem)}_{role_prefix}"
        prefixes[directory] = short_prefix, short_prefix + role_prefix
    return prefixes
