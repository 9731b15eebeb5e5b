"""The directory layout of a dataset: the split of each file and the image of each label file."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, takewhile
from operator import eq
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import unquote

from uavcv.core.errors import UavcvError, format_names, wrap_read_errors
from uavcv.core.inputs import suspend_tracking
from uavcv.core.output_directory import MANIFEST_NAME
from uavcv.imagery.files import get_container_path, get_path_prefix, is_image, walk_file_names
from uavcv.labels.alignment import deduplicate_raw_jpeg_pairs

_SPLIT = re.compile(
    r"(?:^|[\W_])(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)\d*"
    r"(?:[\W_]?(?:set|data|dev|images|labels|annotations))?(?:\.coco)?(?:\.[a-z]{3,8})?$"
)
LABELS_ONLY_MARKER = "labels alone, by uavcv"
"""Identifies a file that `convert` wrote without its images. It occurs in the first 120 bytes."""
_MAX_PROBED_FILES = 50
# Label Studio prefixes an upload with HEX-, and a download with HEX__. A date is no such prefix.
_UPLOAD_PREFIX = re.compile(r"(?:(?!(?:19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(?:-|__))+")
_SUBDATASET_NAME = re.compile(r"fold-\d+|srgb|linear|d?log|xyz|lms")
IMAGE_DIRECTORIES = ("images", "jpegimages", "imgs", "rgb")
LABEL_DIRECTORIES = ("labels", "annotations", "xmls", "masks", "labeltxt", "annfiles")


def parse_split_name(name: str) -> str | None:
    """Return the split that a directory or file name denotes.

    >>> [parse_split_name(name) for name in ("Valid", "instances_train2017", "valley", "test_plot")]
    ['val', 'train', None, None]
    """
    match = _SPLIT.search(name.lower())
    return match and next(split for split in ("train", "val", "test") if match[1][:3] in split)


def to_portable_path(name: str) -> Path:
    """Parse a path that may have Windows separators."""
    return Path(PurePosixPath(name.strip().replace("\\", "/")))


def count_common_suffix(a: Path, b: Path) -> int:
    """Count the common trailing components of two paths, ignoring extensions and case."""
    parts_a, parts_b = ([part.casefold() for part in (*p.parts[:-1], p.stem)] for p in (a, b))
    return _count_common_prefix(parts_a[::-1], parts_b[::-1])


def _count_common_prefix(a: Sequence[str], b: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(eq, a, b, strict=False))))


@dataclass(frozen=True)
class DatasetLayout:
    """The files of a dataset, given as a directory or one label file, and the read options.

    File paths are strings, because pathlib would take longer than parsing the labels.
    """

    path: Path
    images: Path | None = None
    legend: Path | None = None
    skip: Path | None = None
    lenient: bool = False
    """If True, skip invalid rows instead of failing the image, and do not clip boxes."""
    read_georef: bool = True
    """If True, read each image's georeference as well as its size."""
    jobs: int = 1
    polygonize_masks: bool = True
    """If True, convert masks to objects; otherwise leave them to be read by window."""
    excluded_prefixes: tuple[str, ...] = ()
    """Paths with one of these prefixes are excluded from the dataset."""

    def copy_for_probing(self, sidecar_suffix: str | None) -> Self:
        """Return a lenient copy that shares the directory listing.

        Args:
            sidecar_suffix: Files with this suffix and an image's stem are omitted from the copy.
        """
        layout = replace(self, lenient=True, read_georef=False, polygonize_masks=False)
        vars(layout).update(vars(self) | vars(layout))
        if sidecar_suffix:
            paths = [
                path
                for path in self.list_files(sidecar_suffix)
                if _make_stem_key(path) not in self._images_by_stem
            ]
            vars(layout)["_files_by_suffix"] = self._files_by_suffix | {sidecar_suffix: paths}
        return layout

    @cached_property
    def root(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def _files(self) -> list[str]:
        return self.list_directory(self.path) if self.path.is_dir() else [self.path.as_posix()]

    @cached_property
    def _files_by_suffix(self) -> dict[str, list[str]]:
        grouped = defaultdict(list)
        for path in self._files:
            grouped[path[path.rfind(".") :].lower()].append(path)
        return grouped

    def list_directory(self, directory: Path) -> list[str]:
        return [
            path
            for path in walk_file_names(directory, self.skip)
            if not path.startswith(self.excluded_prefixes)
        ]

    @cached_property
    def derived_outputs(self) -> tuple[str, ...]:
        """The directories and label files in the dataset that are outputs of uavcv."""
        start = len(get_path_prefix(self.root))
        directories = set(map(get_directory, self._files))
        ancestors = {
            f[: end + 1] for f in directories for end in range(start, len(f)) if f[end] == "/"
        }
        output_directories = [
            directory for directory in ancestors if os.path.exists(directory + MANIFEST_NAME)
        ]
        json_paths = self.list_files(".json", ".geojson")
        return (
            *output_directories,
            *(
                filter(_is_labels_only_file, json_paths)
                if len(json_paths) < _MAX_PROBED_FILES
                else ()
            ),
        )

    @property
    def subdatasets(self) -> list[str]:
        """The names of the subdatasets that uavcv wrote here: folds or color spaces."""
        if not (self.path / MANIFEST_NAME).exists():
            return []
        return sorted(f.name for f in self.path.glob("*/") if _SUBDATASET_NAME.fullmatch(f.name))

    def list_files(self, *suffixes: str) -> list[str]:
        return [path for suffix in suffixes for path in self._files_by_suffix.get(suffix, ())]

    @cached_property
    def image_paths(self) -> list[str]:
        """The images inside the dataset directory."""
        return deduplicate_raw_jpeg_pairs(filter(is_image, self._files))

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        """Image paths by stem, from `images`, else the dataset, else a sibling directory."""
        if self.images:
            candidates = (
                self.list_directory(self.images)
                if self.images.is_dir()
                else [self.images.as_posix()]
            )
        elif self.path.is_dir():
            candidates = self.image_paths
        else:
            candidates = [path.as_posix() for path in sorted(self.root.iterdir())]
        if not self.images and not any(map(is_image, candidates)):
            candidates = [
                path
                for directory in self._find_image_directories()
                for path in self.list_directory(directory)
            ]
        by_stem = defaultdict(list)
        for path in deduplicate_raw_jpeg_pairs(filter(is_image, candidates)):
            by_stem[_make_stem_key(path)].append(path)
        return by_stem

    @cached_property
    def _images_by_path_key(self) -> dict[str, list[str]]:
        """The images whose stem is not unique, by their path without role directories."""
        by_path_key = defaultdict(list)
        for paths in self._images_by_stem.values():
            for path in paths if len(paths) > 1 else ():
                by_path_key[_make_path_key(path)].append(path)
        return by_path_key

    def _find_image_directories(self) -> list[Path]:
        """Find image directories in the dataset, and next to a `labels` or `labels/val` root."""
        names = [
            directory.name.lower() for directory in Path(self.root.absolute(), "_").parents[:2]
        ]
        depths = [0, *(depth for depth, name in enumerate(names, 1) if name in LABEL_DIRECTORIES)]
        parents = [Path(os.path.normpath(self.root.joinpath(*[".."] * depth))) for depth in depths]
        return [
            directory
            for parent in parents
            for directory in sorted(parent.glob("*/"))
            if directory.name.lower() in IMAGE_DIRECTORIES or parse_split_name(directory.name)
        ]

    def find_image(
        self, label_path: str, name: str, allowed_paths: Container[str] | None = None
    ) -> str | None:
        """Find the image that a label file calls `name`, by path similarity, then proximity."""
        candidates = self._images_by_stem.get(_make_stem_key(name), [])
        candidates = candidates or self._find_uploaded_images(name)
        path_matches = (
            self._images_by_path_key.get(_make_path_key(name), []) if len(candidates) > 1 else []
        )
        if allowed_paths is not None:
            candidates, path_matches = (
                [path for path in paths if path in allowed_paths]
                for paths in (candidates, path_matches)
            )
        candidates = path_matches or candidates
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        ranks = {
            path: _score_path_match(Path(path), Path(label_path), Path(name)) for path in candidates
        }
        best_paths = [path for path, rank in ranks.items() if rank == max(ranks.values())]
        if len(best_paths) > 1:
            raise UavcvError(
                f"{label_path}: could describe {format_names(best_paths)}; pass --images"
            )
        return best_paths[0]

    def _find_uploaded_images(self, name: str) -> list[str]:
        """Find the originals of an image that Label Studio renamed."""
        if (key := get_upload_key(name)) is None:
            return []
        return self._images_by_upload_key.get(key, [])

    @cached_property
    def _images_by_upload_key(self) -> dict[str, list[str]]:
        by_upload_key = defaultdict(list)
        for path in chain.from_iterable(self._images_by_stem.values()):
            by_upload_key[make_upload_key(path)].append(path)
        return by_upload_key

    def resolve_image(self, label_path: str, name: str) -> str:
        """Resolve an image path from a label file, or find its best match. It may not exist."""
        name = name.strip().replace("\\", "/")
        name = unquote(name.partition("?")[0]) if "://" in name else name
        sibling_path = os.path.normpath(os.path.join(get_directory(label_path), name))
        if not self.images and os.path.isfile(sibling_path):
            return sibling_path
        return self.find_image(label_path, name) or sibling_path

    def infer_split(self, path: str, by_file_name: bool = False) -> str | None:
        """Infer the split from `path`. A top-level sibling of standard splits is a custom split."""
        cache_key = path if by_file_name else f"{get_directory(path)}_"
        if cache_key not in self._split_cache:
            is_inside = Path(cache_key).is_relative_to(self.root)
            parts = Path(cache_key).relative_to(self.root).parts if is_inside else ()
            is_custom_split = len(parts) > 1 and any(
                parse_split_name(f.name) for f in self.root.glob("*/")
            )
            self._split_cache[cache_key] = _find_split_name(parts) or (
                parts[0] if is_custom_split else None
            )
        return self._split_cache[cache_key]

    @cached_property
    def _split_cache(self) -> dict[str, str | None]:
        return {}


@suspend_tracking()
def _is_labels_only_file(path: str) -> bool:
    with wrap_read_errors(path, "labels"), open(path, "rb") as file:
        return LABELS_ONLY_MARKER.encode() in file.read(120)


def get_directory(path: str) -> str:
    """Return the directory with a trailing slash, or "" for the working directory."""
    return path[: path.rfind("/") + 1]


def get_basename(path: str) -> str:
    return path[path.rfind("/") + 1 :]


def get_stem(path: str) -> str:
    name = get_basename(path)
    return name.rpartition(".")[0] or name


def _make_stem_key(path: str) -> str:
    """Return the stem case-folded and in NFC, since macOS may store decomposed accents."""
    return unicodedata.normalize("NFC", get_stem(path)).casefold()


def make_upload_key(path: str) -> str:
    """Return the stem without the characters that Label Studio replaces in an upload's name."""
    return re.sub(r"[^-\w.]", "", _make_stem_key(path).replace(" ", "_"))


def get_upload_key(path: str) -> str | None:
    """Return the `make_upload_key` of a file before Label Studio renamed it, or else None.

    >>> get_upload_key("labels/3f9a1c07-north%20(1).txt"), get_upload_key("20260504-north.txt")
    ('north_1', None)
    """
    name = get_basename(path)
    if not (prefix := _UPLOAD_PREFIX.match(name)) and "%" not in name:
        return None
    return make_upload_key(unquote(name[prefix.end() if prefix else 0 :]).replace("\\", "/"))


def _make_path_key(path: str) -> str:
    directories = get_directory(path).casefold().split("/")
    parts = [name for name in directories if name not in IMAGE_DIRECTORIES + LABEL_DIRECTORIES]
    return "/".join(parts) + _make_stem_key(path)


def _score_path_match(
    path: Path, label_path: Path, name: Path
) -> tuple[int, int, bool, bool, bool]:
    common_depth = _count_common_prefix(path.parts[:-1], label_path.parts[:-1])
    return (
        count_common_suffix(path, name),
        common_depth,
        _find_split_name(path.parts[common_depth:-1])
        == _find_split_name(label_path.parts[common_depth:]),
        path.parent.name.lower() in IMAGE_DIRECTORIES,
        path.suffix.lower() == name.suffix.lower(),
    )


def _find_split_name(parts: tuple[str, ...]) -> str | None:
    return next(filter(None, map(parse_split_name, parts)), None)


def require_image_path(image: str, images: Path | None) -> Path:
    if not get_container_path(path := resolve_image_path(image, images)).exists():
        raise UavcvError(f"{image}: not found; pass its directory with --images")
    return path


def resolve_image_path(image: str, images: Path | None) -> Path:
    """Resolve a record's image by its longest path suffix that exists in `images`, if given."""
    if images is None:
        return Path(image)
    if images.is_file():
        return images
    path = to_portable_path(image)
    candidates = (
        images.joinpath(*path.parts[start:]) for start in range(bool(path.anchor), len(path.parts))
    )
    return next(
        (candidate for candidate in candidates if get_container_path(candidate).is_file()),
        Path(image),
    )
