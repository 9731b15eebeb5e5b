"""Distinguishes negatives from images whose labels are lost or were never made."""
# ruff: noqa: PTH100, PTH113  # Paths are strings, as in `DatasetLayout`.

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from uavcv.core.errors import format_names
from uavcv.imagery.files import get_path_prefix
from uavcv.labels.dataset import Dataset, Defect, Sample, Severity
from uavcv.labels.layout import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    DatasetLayout,
    get_basename,
    get_directory,
    parse_split_name,
)

_NEGATIVES_DIRECTORY = re.compile(r"(?:^|/)(?:backgrounds?|negatives?|empty)/$", re.IGNORECASE)
_MIN_SUSPICIOUS_NEGATIVES = 10
_INDEXED_FORMATS = ("coco", "cvat", "geojson")
"""Formats that list every image, including the negatives."""
_FILE_HINT = "restore the label files, or add an empty one for each image without objects"


def build_unlabeled_defect(path: str, split: str | None, message: str) -> Defect:
    """Public datasets withhold the labels of `test`, so that split is only excluded."""
    if split == "test":
        return Defect(path, f"{path}: {message}, so it is excluded", split, Severity.AUDIT)
    hint = "restore its labels, move it out of the dataset, or select another split with --split"
    return Defect(path, f"{path}: {message}; {hint}", split, Severity.ERROR)


def validate_negatives(
    dataset: Dataset,
    implicit_indices: Collection[int],
    unmatched_labels: Mapping[str, str | None],
    requires_label_file: bool = False,
) -> Dataset:
    """Replace the images that cannot be trusted as negatives with defects.

    Args:
        implicit_indices: The indices in `dataset.samples` of the images without a label file.
        unmatched_labels: The split of each label file whose image was not found.
        requires_label_file: If True, the format has a label file for negatives too.
    """
    if not implicit_indices:
        return dataset
    groups: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for index, sample in enumerate(dataset.samples):
        groups[get_directory(str(sample.image)), sample.split].append(index)
    unmatched_by_split = defaultdict(list)
    for path, split in unmatched_labels.items():
        unmatched_by_split[split].append(get_basename(path))
    defects, excluded_indices = [], set[int]()
    for (directory, split), indices in groups.items():
        candidates = [index for index in indices if index in implicit_indices]
        if not candidates or _NEGATIVES_DIRECTORY.search(directory):
            continue
        path = directory.rstrip("/") or "."
        names = format_names(
            get_basename(str(dataset.samples[index].image)) for index in candidates
        )
        summary = f"{path}: {len(candidates)} of {len(indices)} images have no labels ({names})"
        is_majority = len(candidates) >= max(_MIN_SUSPICIOUS_NEGATIVES, len(indices) // 2 + 1)
        unmatched = format_names(unmatched_by_split[split]) if split in unmatched_by_split else None
        if len(candidates) == len(indices):
            message = f"no image{f' of {split}' if split else ''} has a label file"
            defects.append(build_unlabeled_defect(path, split, message))
        elif requires_label_file:
            defects.append(Defect(path, f"{summary}; {_FILE_HINT}", split, Severity.ERROR))
        elif unmatched and is_majority:
            message = f"{summary}; the directory is partly labeled, so they are excluded"
            defects.append(Defect(path, message, split, Severity.AUDIT))
        elif unmatched:
            message = (
                f"{summary}, and the labels of {unmatched} have no image;"
                " make the names match, or restore the missing images"
            )
            defects.append(Defect(path, message, split, Severity.ERROR))
        else:
            if is_majority:
                message = f"{summary} and are read as negatives; {_FILE_HINT}"
                defects.append(Defect(path, message, split, Severity.AUDIT))
            continue
        excluded_indices.update(candidates)
    samples = [
        sample for index, sample in enumerate(dataset.samples) if index not in excluded_indices
    ]
    return replace(dataset, samples=samples, defects=(*dataset.defects, *defects))


def find_omitted_images(
    dataset: Dataset,
    layout: DatasetLayout,
    mask_paths: Iterable[str] = (),
    is_format_forced: bool = False,
) -> Iterator[Defect]:
    """Report each directory of `layout` that has images which `dataset` does not contain.

    Args:
        mask_paths: Label files that are images themselves.
        is_format_forced: If True, `--from` was given, so other directories may be other datasets.
    """
    read_paths = {str(sample.image) for sample in dataset.samples}
    omitted = defaultdict(list)
    for path in sorted(set(layout.image_paths).difference(read_paths, mask_paths)):
        omitted[get_directory(path)].append(path)
    if not omitted or layout.images:
        return
    read_directories = {os.path.abspath(path) for path in set(map(get_directory, read_paths))}
    directories = set(map(get_directory, layout.image_paths))
    covered = {path for path in directories if os.path.abspath(path) in read_directories}
    if not covered:
        return
    prefix_length = len(get_path_prefix(layout.root))
    peer_patterns = {
        pattern for path in covered for pattern in _list_peer_patterns(path[prefix_length:])
    }
    has_role_directories = any(
        _is_role_directory(get_basename(path.rstrip("/"))) for path in covered
    )
    reported = {os.path.abspath(defect.path) for defect in dataset.defects}
    known_splits = {*dataset.splits, *(defect.split for defect in dataset.defects)}
    image_index = ImageIndex(dataset.samples)
    for directory, paths in omitted.items():
        images = [path for path in paths if image_index.find_sample(path) is None]
        if not images or os.path.abspath(directory) in reported:
            continue
        path, split = directory.rstrip("/") or ".", layout.infer_split(images[0])
        parts = directory[prefix_length:].lower().split("/")[:-1]
        message = f"{len(images)} images have no labels ({format_names(map(get_basename, images))})"
        patterns = peer_patterns.intersection(_list_peer_patterns(directory[prefix_length:]))
        is_indexed = dataset.format in _INDEXED_FORMATS
        if directory in covered:
            severity = Severity.AUDIT if is_indexed else None
        elif parts[:1] == ["runs"]:  # Ultralytics' plots, in runs/detect/train and so on.
            severity = None
        elif split not in known_splits and any(map(parse_split_name, parts[:2])):
            severity = Severity.ERROR
        elif any(pattern[-1] != "*" for pattern in patterns):  # north/images and south/images.
            severity = Severity.AUDIT if is_format_forced else Severity.ERROR
        elif patterns and parts[-2:-1] and parts[-2] in IMAGE_DIRECTORIES:
            severity = Severity.AUDIT if is_format_forced or is_indexed else Severity.ERROR
        elif patterns and not has_role_directories and not _is_role_directory(parts[-1]):
            severity = Severity.AUDIT
        else:
            severity = Severity.NOTE
        if severity is Severity.ERROR:
            yield build_unlabeled_defect(path, split, message)
        elif severity is not None:
            yield Defect(path, f"{path}: {message}, so they are excluded", split, severity)


def _list_peer_patterns(directory: str) -> list[tuple[str, ...]]:
    """Two directories share a pattern if their paths differ in one component.

    >>> _list_peer_patterns("north/images/")
    [('*', 'images'), ('north', '*')]
    """
    parts = directory.split("/")[:-1]
    return [(*parts[:index], "*", *parts[index + 1 :]) for index in range(len(parts))]


def _is_role_directory(name: str) -> bool:
    return name.lower() in IMAGE_DIRECTORIES + LABEL_DIRECTORIES or bool(parse_split_name(name))


class ImageIndex:
    """Finds the sample of an image by its path, or of a copy by its name and content."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples_by_path = {os.path.abspath(str(sample.image)): sample for sample in samples}
        self._paths_by_name = defaultdict(list)
        for path in self._samples_by_path:
            self._paths_by_name[get_basename(path)].append(path)

    def find_sample(self, image: str) -> Sample | None:
        if sample := self._samples_by_path.get(os.path.abspath(image)):
            return sample
        for path in self._paths_by_name.get(get_basename(image), ()):
            if os.path.isfile(path) and os.path.isfile(image) and filecmp.cmp(path, image):
                return self._samples_by_path[path]
        return None
