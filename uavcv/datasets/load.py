"""Loading of labels in any format as one sample per image, with a resolved path and size."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from uavcv.core.class_names import fold_names
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, format_names, format_size, warn
from uavcv.imagery.files import get_container_path, is_image, is_raw, read_image_size, walk_files
from uavcv.labels.alignment import compute_raw_transform, strip_roboflow_suffix
from uavcv.labels.class_map import polygonize_mask
from uavcv.labels.coverage import validate_negatives
from uavcv.labels.dataset import Dataset, LabelError, Sample
from uavcv.labels.layout import resolve_image_path
from uavcv.labels.output_names import sanitize_name
from uavcv.labels.pairing import ImagePathIndex
from uavcv.labels.projection import needs_projection, project_dataset, read_georef
from uavcv.labels.read import LabelReader, LabelSource, resolve_source
from uavcv.labels.records import DEFAULT_LABEL, HAS_SUCCESSOR

_OBJECT_FORMATS = (None, "geojson", "csv")
UNSPLIT = "unsplit"
"""The split name for samples that have none, in a dataset where others do."""


def load_dataset(reader: LabelReader, source: LabelSource, keep_metadata: bool = False) -> Dataset:
    """Read labels. `keep_metadata` retains a stream's camera poses and score thresholds."""
    dataset = reader.read_dataset(source := resolve_source(source))
    if not reader.lenient:
        dataset.raise_for_defects()
    if dataset.format in _OBJECT_FORMATS:
        dataset = replace(dataset, samples=list(map(polygonize_mask, dataset.samples)))
        needs_adjacent_rasters = (
            not reader.images
            and isinstance(source, Path)
            and any(map(needs_projection, dataset.samples))
        )
        rasters = (
            _find_adjacent_rasters(Path(dataset.name), reader.skip)
            if needs_adjacent_rasters
            else None
        )
        dataset = _attach_images(dataset, reader.images, rasters, keep_metadata)
    if dataset.format in _OBJECT_FORMATS and isinstance(source, Path) and source.is_dir():
        dataset = _add_negatives(dataset) if dataset.format == "csv" else dataset
        dataset = reader.check_coverage(dataset, source)
    class_names = fold_names((*dataset.classes, *set(dataset.objects.labels)))
    if unused := [old for old, new in reader.rename.items() if new.casefold() not in class_names]:
        warn(
            f"--rename {format_names(unused)}: there is no such class;"
            f" it has {format_names(dataset.classes, 9)}"
        )
    return _normalize_dataset(dataset)


def _add_negatives(dataset: Dataset) -> Dataset:
    """Add unlisted images from the same directories, since a CSV has no row for a negative."""
    images = {Path(str(sample.image)): sample.split for sample in dataset.samples}
    splits = {image.parent: split for image, split in images.items() if image.is_file()}
    unlisted = (
        path for directory in splits for path in sorted(directory.iterdir()) if path not in images
    )
    negative_paths = [path for path in unlisted if is_image(path) and not is_raw(path.name)]
    negatives = [
        _merge_samples(path.as_posix(), [Sample(None, split=splits[path.parent])])
        for path in negative_paths
    ]
    samples = dataset.samples + negatives
    unmatched = {str(image): split for image, split in images.items() if not image.is_file()}
    implicit_indices = range(len(dataset.samples), len(samples))
    return validate_negatives(replace(dataset, samples=samples), implicit_indices, unmatched)


def load_labels_for_images(images: list[str], reader: LabelReader, labels: Path) -> Dataset:
    """Pair `images` with the labels at another path."""
    directory = Path(os.path.commonpath([os.path.abspath(image) for image in images] or ["."]))  # noqa: PTH100
    dataset = _try_load_with_images(reader, labels) or replace(
        reader, images=directory
    ).read_dataset(labels)
    single_image = Path(images[0]) if len(images) == 1 else None
    rasters = Dataset("", [Sample(image) for image in images])
    dataset = (
        _attach_images(dataset, single_image, rasters)
        if dataset.format in _OBJECT_FORMATS
        else dataset
    )
    names = {sample.image: sample.image or str(labels) for sample in dataset.samples}
    if any(map(is_raw, images)):
        _check_no_augmented_copies(
            names := {image: strip_roboflow_suffix(name) for image, name in names.items()}
        )
    samples_by_name = {names[sample.image]: sample for sample in dataset.samples}
    index, samples = ImagePathIndex(list(samples_by_name)), []
    matches = {image: index.find(image) for image in images}
    if None in names and (error := dataset.samples[-1].error):
        raise UavcvError(error)
    # The image may have been renamed.
    if single_image and len(samples_by_name) == 1 and not matches[images[0]]:
        from uavcv.imagery.similarity import are_different_scenes  # Deferred: it imports OpenCV.

        matches = {images[0]: (original := next(iter(samples_by_name)))}
        if is_image(original) and are_different_scenes(single_image, Path(original)):
            raise UavcvError(f"{labels}: is for {original}, which differs from {single_image}")
        warn(
            f"{labels}: is for {format_names(samples_by_name)}, but is applied to {single_image};"
            " check it with uavcv draw"
        )
    if samples_by_name and not any(matches.values()):
        raise UavcvError(
            f"{labels}: is for {format_names(samples_by_name)}, and not for {format_names(images)}"
        )
    _check_unlabeled_images(dataset, matches, labels)
    for image, match in matches.items():
        samples.append(_merge_samples(image, [samples_by_name[match] if match else Sample(image)]))
    return _normalize_dataset(replace(dataset, samples=samples, declared_classes=dataset.classes))


def _check_unlabeled_images(
    dataset: Dataset, matches: Mapping[str, str | None], labels: Path
) -> None:
    """Fail unless each image without a match in `dataset` can be trusted as a negative."""
    if not (unlabeled := [image for image, match in matches.items() if not match]):
        return
    dataset.raise_for_defects()
    has_implicit_negatives = dataset.format in (None, "csv") or (
        labels.is_dir() and dataset.format in ("yolo", "voc", "labelme")
    )
    directories = {Path(image).parent for image, match in matches.items() if match}
    if has_implicit_negatives:
        unlabeled = [image for image in unlabeled if Path(image).parent not in directories]
    if unlabeled and dataset.samples:
        raise UavcvError(
            f"{labels}: has no labels for {format_names(unlabeled)}; pass only labeled images"
        )


def _try_load_with_images(reader: LabelReader, labels: Path) -> Dataset | None:
    """Load the labels with the images that they reference, or return None if none is found."""
    if reader.images:
        return reader.read_dataset(labels)
    with suppress(UavcvError):
        dataset = reader.read_dataset(labels)
        images = (Path(sample.image) for sample in dataset.samples if sample.image)
        return (
            dataset
            if not dataset.format or any(map(is_image, filter(Path.is_file, images)))
            else None
        )
    return None


def replace_with_raw_files(dataset: Dataset, directory: Path | None) -> Dataset:
    """Replace each image with the RAW file of the same stem, next to it or under `directory`."""
    readable = [sample for sample in dataset.samples if not sample.error]
    list_siblings = cache(lambda parent: _group_raw_by_stem(parent.glob("*")))
    in_directory = _group_raw_by_stem(
        walk_files(directory) if directory and directory.is_dir() else ()
    )
    raw_paths: dict[str | None, Path] = {}
    for sample in readable:
        path = Path(strip_roboflow_suffix(str(sample.image)))
        candidates = list_siblings(path.parent).get(path.stem.casefold()) or in_directory.get(
            path.stem.casefold(), []
        )
        # Cameras reuse file names, so prefer the candidate with the longest common path.
        prefix_lengths = [
            len(os.path.commonpath([path.absolute(), sample.absolute()])) for sample in candidates
        ]
        if prefix_lengths.count(max(prefix_lengths, default=0)) > 1:
            raise UavcvError(
                f"{sample.image}: matches several RAW files: {format_names(candidates)};"
                " pass --images"
            )
        raw_paths |= (
            {sample.image: candidates[prefix_lengths.index(max(prefix_lengths))]}
            if candidates
            else {}
        )
    _check_no_augmented_copies(raw_paths)
    if raw_paths and (
        unpaired := [sample.image for sample in readable if sample.image not in raw_paths]
    ):
        warn(
            f"{len(raw_paths)} images are read from RAW; these have no RAW file:"
            f" {format_names(unpaired)}"
        )
    samples = [
        _merge_samples(raw_paths[sample.image].as_posix(), [sample])
        if sample.image in raw_paths
        else sample
        for sample in dataset.samples
    ]
    return replace(dataset, samples=samples, declared_classes=dataset.classes)


def _group_raw_by_stem(paths: Iterable[Path]) -> dict[str, list[Path]]:
    by_stem = defaultdict(list)
    for path in sorted(path for path in paths if is_raw(path.name)):
        by_stem[path.stem.casefold()].append(path)
    return by_stem


def _check_no_augmented_copies(originals: Mapping[Any, object]) -> None:
    """Reject augmented copies, whose labels may be mirrored or rotated relative to the RAW file."""
    first_images: dict[object, str] = {}
    for image, original in originals.items():
        if (first := first_images.setdefault(original, image)) != image:
            raise UavcvError(
                f"{original}: is labeled as both {first} and {image};"
                " export the dataset without augmentation"
            )


def _normalize_dataset(dataset: Dataset) -> Dataset:
    splits = {sample.split for sample in dataset.samples}
    directories = (
        {split: sanitize_name(split or UNSPLIT) for split in splits} if any(splits) else {}
    )
    # Split names become directory names.
    if any(split != directory for split, directory in directories.items()):
        samples = [replace(sample, split=directories[sample.split]) for sample in dataset.samples]
        dataset = replace(dataset, samples=samples)
    if invalid_names := [
        name for name in dataset.classes if not name.strip() or _has_control_characters(name)
    ]:
        raise UavcvError(
            f"{dataset.name}: '{invalid_names[0]}' is not a valid class name; rename it"
        )
    return dataset


def _has_control_characters(name: str) -> bool:
    return len(name.splitlines()) > 1 or min(name) < " "


def _attach_images(
    dataset: Dataset, images: Path | None, rasters: Dataset | None, keep_metadata: bool = False
) -> Dataset:
    """Resolve the images of an object file, which refers to them by name or only by location."""
    dataset = project_dataset(dataset, images, rasters, warn_outside=True)
    parts = defaultdict(list)
    for part in dataset.samples:
        # A single raster is substituted only if the labels refer to a single image.
        search_path = images if images and (images.is_dir() or len(dataset.samples) == 1) else None
        parts[
            part.image and resolve_image_path(part.image, search_path).as_posix(), part.split
        ].append(part)
    samples = [_merge_samples(image, group) for (image, _), group in parts.items()]
    for index, group in enumerate(parts.values() if keep_metadata else ()):
        metadata: Any = {**group[-1].metadata, **samples[index].metadata}
        metadata.pop(HAS_SUCCESSOR, None)
        samples[index] = replace(samples[index], metadata=metadata)
    if 0 < (unnamed := int((dataset.objects.labels == DEFAULT_LABEL).sum())) < len(dataset.objects):
        warn(f"{dataset.name}: {unnamed} objects have no class, and are labeled '{DEFAULT_LABEL}'")
    elif unnamed:
        fields = {
            name: 0 for attributes in dataset.objects[:100].attributes for name in attributes or ()
        }
        if fields:
            hint = f"--label-field takes one of {format_names(fields, 9)}"
            warn(
                f"{dataset.name}: has no class names, so every object is '{DEFAULT_LABEL}'; {hint}"
            )
    return replace(dataset, samples=samples, declared_classes=dataset.classes)


def _find_adjacent_rasters(source: Path, skip: Path | None) -> Dataset | None:
    """Find georeferenced rasters in the directory `source`, or next to it with the same stem."""
    paths = walk_files(source, skip) if source.is_dir() else sorted(source.parent.iterdir())
    candidates = (path for path in paths if source.is_dir() or path.stem == source.stem)
    rasters = [Sample(str(path)) for path in candidates if is_image(path) and read_georef(path)]
    return Dataset(str(source), rasters) if rasters else None


def _merge_samples(image: str | None, parts: list[Sample]) -> Sample:
    if failed := next((part for part in parts if part.error), None):
        return failed
    last = parts[-1]
    detections = Detections.concatenate([part.objects for part in parts])
    if image is None:
        return Sample.from_error(None, "the input has a metadata record without an image path")
    try:
        is_unsized_frame = not last.size and get_container_path(Path(image)).is_file()
        size = read_image_size(image) if is_unsized_frame or Path(image).is_file() else last.size
        if size and last.size not in (None, size) and is_raw(image):
            detections = detections.apply_affine(
                compute_raw_transform(last.size or size, size, image)
            )
            last = replace(last, metadata={})
    except UavcvError as error:
        return Sample.from_error(image, error)
    faults = tuple(fault for part in parts for fault in part.label_errors)
    if last.size not in (None, size):
        actual_size, labeled_size = map(format_size, (size, last.size))
        message = f"is {actual_size}, but its objects were found in {labeled_size}"
        failure = Sample.from_error(image, f"{image}: {message}")
        return replace(failure, label_errors=(LabelError(image, message, "unrecognized"),))
    return replace(
        Sample.from_detections(image, detections, size, last.georef, last.split),
        label_errors=faults,
    )
