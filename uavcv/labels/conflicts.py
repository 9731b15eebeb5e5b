"""Images that are labeled more than once: in two files, two splits or two formats."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from uavcv.core.detections import Detections
from uavcv.core.errors import warn
from uavcv.labels.coverage import ImageIndex
from uavcv.labels.dataset import Dataset, Sample


def are_objects_equal(first: Detections, second: Detections) -> bool:
    """Compare classes and boxes to a tenth of a pixel, in any order."""

    def sort_rows(objects: Detections) -> list[tuple[str, list[float]]]:
        return sorted(zip(objects.labels, objects.boxes.round(1).tolist(), strict=True))

    return sort_rows(first) == sort_rows(second)


def separate_train_and_val(dataset: Dataset) -> Dataset:
    """Keep each image that both `train` and `val` list in only one of them."""
    train_paths, val_paths = (
        {sample.image for sample in dataset.samples if sample.split == split}
        for split in ("train", "val")
    )
    if dataset.format != "yolo" or not (shared_paths := train_paths & val_paths):
        return dataset
    if shared_paths == train_paths:
        warn(f"{dataset.name}: val lists the images of train, so they are read once, as train")
        redundant_split = "val"
        dataset = replace(dataset, is_val_train=val_paths == train_paths)
    else:
        warn(f"{dataset.name}: {len(shared_paths)} images of val are excluded from train")
        redundant_split = "train"
    samples = [
        sample
        for sample in dataset.samples
        if sample.split != redundant_split or sample.image not in shared_paths
    ]
    return replace(dataset, samples=samples)


def find_omitted_labels(dataset: Dataset, other: Dataset) -> Sample | None:
    """Return a sample of `other` that has more labels than `dataset` has for its image.

    Objects with a score are predictions, and do not count. Masks merge and split objects, and
    object files may be derived from predictions, so those count only where `dataset` has none.
    """
    index = ImageIndex(dataset.samples)
    compares_counts = other.format is not None and "masks" not in (dataset.format, other.format)
    has_images = any(Path(str(sample.image)).is_file() for sample in dataset.samples)
    for sample in other.samples:
        objects = sample.objects
        label_count = np.count_nonzero(np.isnan(objects.scores) & ~objects.ignore)
        if not sample.image or not (label_count or sample.label_errors or sample.mask):
            continue
        if (counterpart := index.find_sample(sample.image)) is None:
            if not has_images or Path(sample.image).is_file():
                return sample
        elif not (counterpart.error or counterpart.mask or counterpart.label_errors):
            object_count = len(counterpart.objects)
            if not object_count or (compares_counts and label_count > object_count):
                return sample
    return None
