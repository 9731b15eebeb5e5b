"""Pairing of YOLO label files with their images."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from uavcv.core.errors import UavcvError, format_names
from uavcv.imagery.files import get_path_prefix, is_image
from uavcv.labels.alignment import deduplicate_raw_jpeg_pairs
from uavcv.labels.label_files import sample_first_lines
from uavcv.labels.layout import (
    DatasetLayout,
    get_basename,
    get_directory,
    get_stem,
    get_upload_key,
    make_upload_key,
)
from uavcv.labels.legend import CLASS_LIST_FILES

_UNSUPPORTED_IMAGES = (".avif", ".gif", ".heic", ".heif", ".jfif", ".jxl", ".mpo", ".pfm", ".ppm")

type LabelPair = tuple[str, str | None, str | None]
"""An image, its split and its label file."""


def pair_label_files(
    layout: DatasetLayout, listed_images: Sequence[tuple[str, str | None]], has_config: bool
) -> tuple[list[LabelPair], dict[str, str | None]]:
    """Return each image with its label file, and the split of each label file without an image.

    If `listed_images` is empty, the images are those found near the label files.
    """
    images = listed_images or [
        (path, layout.infer_split(path)) for path in _find_labeled_images(layout)
    ]
    labels = _LabelFileIndex()
    label_pairs = [
        (
            image,
            split,
            labels.find_label(image)
            or (None if listed_images else labels.find_label_in_root(image, layout)),
        )
        for image, split in images
    ]
    if not labels.used_paths:
        raise UavcvError(f"{layout.path}: no image has a YOLO label file; pass --images")
    # Another format's text files may have selected a directory.
    if not (has_config or layout.images):
        directories = {get_directory(image) for image, _, label in label_pairs if label}
        label_pairs = [pair for pair in label_pairs if get_directory(pair[0]) in directories]
    return label_pairs, _find_orphans(layout, labels, label_pairs, bool(listed_images))


def _find_orphans(
    layout: DatasetLayout,
    labels: _LabelFileIndex,
    label_pairs: list[LabelPair],
    is_listed: bool,
) -> dict[str, str | None]:
    """Return the split of each label file that has rows and no image."""
    if layout.path.suffix.lower() == ".txt":
        return {}
    split_by_directory = {get_directory(label): split for _, split, label in label_pairs if label}
    candidates = set(labels.list_unused())
    if not is_listed:
        prefix_length = len(get_path_prefix(layout.root))
        candidates.update(
            path
            for path in layout.list_files(".txt")
            if path not in labels.used_paths
            and re.match("(?!runs/)(.*/)?labels/", path[prefix_length:])
        )
    if candidates:  # A list file may select a subset of the images in a directory.
        for directory in {get_directory(image) for image, _, _ in label_pairs}:
            names = os.listdir(directory or ".") if os.path.isdir(directory or ".") else []
            for name in names:
                is_unsupported = name.lower().endswith(_UNSUPPORTED_IMAGES)
                label = (
                    labels.find_label(directory + name)
                    if is_unsupported or is_image(name)
                    else None
                )
                if is_unsupported and label in candidates:
                    raise UavcvError(
                        f"{directory}{name}: has labels, but its image format is not supported;"
                        " convert it to JPEG or PNG"
                    )
                candidates.discard(label or "")
    return {
        path: split_by_directory.get(get_directory(path)) or layout.infer_split(path)
        for path in sorted(candidates)
        if any(re.match(r"\d+[\s,;]+[-.\d]", line) for line in sample_first_lines([path]))
    }


def iterate_images_with_labels(layout: DatasetLayout) -> Iterator[str]:
    text_files = [
        path
        for path in layout.list_files(".txt")
        if get_basename(path).lower() not in CLASS_LIST_FILES
    ]
    if not text_files:  # An image directory, whose labels are in a sibling directory.
        return filter(_LabelFileIndex().find_label, layout.image_paths)
    return (image for path in text_files if (image := layout.find_image(path, path)))


def _find_labeled_images(layout: DatasetLayout) -> list[str]:
    """List, without a config, all images of each directory in which one has a label file."""
    labeled_images = set(iterate_images_with_labels(layout))
    if not layout.path.is_dir():
        return list(labeled_images)
    directories = sorted(set(map(get_directory, labeled_images)))
    paths = (
        directory + name
        for directory in directories
        for name in sorted(os.listdir(directory or "."))
    )
    return deduplicate_raw_jpeg_pairs(filter(is_image, paths))


class _LabelFileIndex:
    """A case-insensitive lookup of each image's label file, which records the files used."""

    def __init__(self) -> None:
        self.used_paths: set[str] = set()
        self._label_directories: dict[str, list[str]] = {}
        self._labels_by_directory: dict[str, dict[str, str]] = {}
        self._labels_by_upload_key: dict[str, dict[str | None, list[str]]] = {}

    def find_label(self, image: str) -> str | None:
        if (directory := get_directory(image)) not in self._label_directories:
            self._label_directories[directory] = _list_label_directories(Path(directory))
        return self._search_directories(image, self._label_directories[directory])

    def find_label_in_root(self, image: str, layout: DatasetLayout) -> str | None:
        return self._search_directories(
            image, [get_path_prefix(layout.root), get_path_prefix(layout.root / "labels")]
        )

    def _search_directories(self, image: str, directories: list[str]) -> str | None:
        for directory in directories:
            if directory not in self._labels_by_directory:
                names = (
                    sorted(os.listdir(directory or ".")) if os.path.isdir(directory or ".") else []
                )
                text_files = (
                    name for name in names if name.lower().endswith(".txt") and name[0] != "."
                )
                self._labels_by_directory[directory] = {
                    name[:-4].casefold(): directory + name for name in text_files
                }
            label = self._labels_by_directory[directory].get(get_stem(image).casefold())
            if label := label or self._find_renamed_label(image, directory):
                self.used_paths.add(label)
                return label
        return None

    def _find_renamed_label(self, image: str, directory: str) -> str | None:
        """Find a label file that is named after Label Studio's upload of `image`."""
        if directory not in self._labels_by_upload_key:
            by_key = self._labels_by_upload_key[directory] = defaultdict[str | None, list[str]](
                list
            )
            for path in self._labels_by_directory[directory].values():
                by_key[get_upload_key(path)].append(path)
        labels = self._labels_by_upload_key[directory].get(make_upload_key(image), [])
        if len(labels) > 1:
            raise UavcvError(
                f"{image}: could be the image of {format_names(labels)}; export with images"
            )
        return labels[0] if labels else None

    def list_unused(self) -> list[str]:
        return [
            path
            for directory in sorted(set(map(get_directory, self.used_paths)))
            for path in self._labels_by_directory[directory].values()
            if path not in self.used_paths and get_basename(path).lower() not in CLASS_LIST_FILES
        ]


def _list_label_directories(directory: Path) -> list[str]:
    """Return `directory` with its last `images` replaced by `labels`, then `directory` itself."""
    has_images = "images" in map(str.lower, directory.parts)
    parts = (directory if has_images else directory.absolute()).parts
    directories = [directory]
    if image_indices := [index for index, part in enumerate(parts) if part.lower() == "images"]:
        prefix, suffix = parts[: image_indices[-1]], parts[image_indices[-1] + 1 :]
        directories = [Path(*prefix, name, *suffix) for name in ("labels", "Labels")] + directories
    return list(map(get_path_prefix, directories))
