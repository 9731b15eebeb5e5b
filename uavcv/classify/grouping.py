"""Cross-validation groups for the examples of a classifier."""

from dataclasses import replace

import numpy as np

from uavcv.classify.features import FeatureSet
from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.datasets.blocks import DROPPED
from uavcv.datasets.folds import SampleRegions, find_leaks, group_samples
from uavcv.datasets.grouping import Link, SampleGroups
from uavcv.imagery.files import read_image_size
from uavcv.labels.dataset import Sample

FOLD_COUNT = 5


def group_examples(
    examples: FeatureSet, pattern: str | None = None, match: bool = True, jobs: int = 1
) -> FeatureSet:
    """Return `examples` with leak-free `groups`, assigned within each split.

    `leaks` marks the held-out examples that share ground with a training example. Examples that
    already share a non-negative group, as in a file from version 0.3.0, stay together.
    `pattern` and `match` are passed to `SampleGroups`.
    """
    _, first_rows, image_indices = np.unique(
        examples.images, return_index=True, return_inverse=True
    )
    images, sizes = _read_image_sizes(examples, first_rows, image_indices)
    links = _link_stored_groups(examples.groups, image_indices)
    sample_groups = SampleGroups.from_samples(images, pattern, match, jobs, known_links=links)
    class_ids = np.unique(np.strings.lower(examples.labels), return_inverse=True)[1]
    samples = SampleRegions.from_pixel_boxes(image_indices, examples.boxes, sizes, class_ids)
    is_train = examples.is_train
    groups = np.full(len(is_train), DROPPED)
    for mask in (is_train, *(examples.splits == name for name in set(examples.splits[~is_train]))):
        if mask.any():
            groups[mask] = group_samples(sample_groups, samples[mask], FOLD_COUNT)
    leaks = ~is_train if is_train.all() else find_leaks(sample_groups, samples, is_train)
    return replace(examples, groups=groups, leaks=leaks, is_grouped=True)


def _read_image_sizes(
    examples: FeatureSet, first_rows: IndexArray, image_indices: IndexArray
) -> tuple[list[Sample], FloatArray]:
    """An image that cannot be opened takes the extent of its boxes as its size."""
    sizes = np.ones((len(first_rows), 2))
    np.maximum.at(sizes, image_indices, examples.boxes[:, 2:])
    images, missing_paths = [], []
    for index, row in enumerate(first_rows):
        path, split = str(examples.images[row]), str(examples.splits[row]) or None
        try:
            sizes[index] = read_image_size(path)
        except UavcvError:
            missing_paths.append(path)
        width, height = map(int, sizes[index])
        images.append(
            Sample.from_detections(path, Detections.from_arrays(), (width, height), split=split)
        )
    if missing_paths:
        warn(
            f"{examples.name}: cannot open {format_names(missing_paths, 1)}, so folds use only"
            " image names and stored groups; run uavcv features again to include overlaps"
        )
    return images, sizes


def _link_stored_groups(groups: IndexArray, image_indices: IndexArray) -> list[Link]:
    first_images: dict[int, int] = {}
    return [
        Link(first_images[group], image, "group")
        for group, image in zip(groups.tolist(), image_indices.tolist(), strict=True)
        if group >= 0 and first_images.setdefault(group, image) != image
    ]
