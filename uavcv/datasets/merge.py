"""Merging of datasets by class name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from uavcv.core.class_names import deduplicate_names
from uavcv.core.detections import Detections
from uavcv.core.errors import format_names, warn
from uavcv.labels.coverage import ImageIndex
from uavcv.labels.dataset import Dataset, Sample


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Merge `datasets`. Classes are in order of first appearance, with their first spelling.

    If only some have splits, an image of the others joins the split that has a copy of it, or
    else `train`. If several label one image file, the last labels of each class are kept.
    """
    if len(datasets) == 1:
        return datasets[0]
    classes = deduplicate_names(name for dataset in datasets for name in dataset.classes)
    spellings = {name.casefold(): name for name in classes}
    unnamed = [d.name for d in datasets if d.classes and all(map(str.isdecimal, d.classes))]
    if unnamed and not all(map(str.isdecimal, classes)):
        warn(f"{format_names(unnamed)}: has class ids without names; pass --rename ID=CLASS")
    parts = _assign_missing_splits([dataset.rename_classes(spellings) for dataset in datasets])
    return replace(
        Dataset.concatenate(parts),
        samples=_collect_samples(parts),
        format=parts[0].format,
        category_ids=parts[0].category_ids,
        orphan_labels=tuple(path for part in parts for path in part.orphan_labels),
        defects=tuple(defect for part in parts for defect in part.defects),
    )


def _assign_missing_splits(datasets: list[Dataset]) -> list[Dataset]:
    if not (assigned := [s for dataset in datasets for s in dataset.samples if s.split]):
        return datasets
    index = ImageIndex(assigned)

    def assign_split(sample: Sample) -> Sample:
        original = index.find_sample(str(sample.image))
        return replace(sample, split=original.split if original else "train")

    if unsplit := [dataset.name for dataset in datasets if not dataset.splits]:
        warn(f"{format_names(unsplit)}: has no splits, so its new images are added to train")
    return [
        d if d.splits else replace(d, samples=list(map(assign_split, d.samples))) for d in datasets
    ]


def _collect_samples(datasets: list[Dataset]) -> list[Sample]:
    """Concatenate the samples, with one for an image file that several datasets label."""
    samples: list[Sample] = []
    indices: dict[tuple[Path, str | None], int] = {}
    for dataset in datasets:
        earlier_count, replaced_images = len(samples), []
        for sample in dataset.samples:
            path = Path(str(sample.image)).resolve()
            index = indices.setdefault((path, sample.split), len(samples))
            # Labels without their image may be for different files of one name.
            if index >= earlier_count or sample.error or not path.is_file():
                samples.append(replace(sample, source=sample.source or Path(dataset.name)))
                continue
            earlier = samples[index].objects
            kept = earlier[earlier.get_class_ids(dataset.classes) < 0]
            objects = Detections.concatenate([kept, sample.objects])
            samples[index] = replace(samples[index], objects=objects)
            replaced_images += [sample.image] if len(kept) < len(earlier) else []
        if replaced_images:
            warn(f"{dataset.name}: replaces earlier labels of {format_names(replaced_images)}")
    return samples
