"""Selection and validation of the training and validation samples."""

from dataclasses import replace
from pathlib import Path

from uavcv.core.class_names import deduplicate_names, find_missing_names
from uavcv.core.errors import UavcvError, format_names
from uavcv.datasets.merge import merge_datasets
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.layout import parse_split_name
from uavcv.labels.points import drop_points
from uavcv.labels.projection import project_dataset
from uavcv.labels.read import LabelReader


def load_train_val_sets(reader: LabelReader, paths: list[Path]) -> tuple[Dataset, list[Sample]]:
    """Read and merge the datasets at `paths`, and return the train set and the val samples."""
    parts = [project_dataset(reader.read_dataset(path), reader.images) for path in paths]
    if not reader.split:
        for part, path in zip(parts, paths, strict=True):
            check_splits_not_empty(part, path)
    return get_train_val_sets(merge_datasets(parts))


def get_train_val_sets(dataset: Dataset) -> tuple[Dataset, list[Sample]]:
    """Return the training set and the `val` samples, which are empty if `val` has no objects.

    Other splits contribute no classes.
    """
    dataset = drop_points(dataset, "add outlines with uavcv segment")
    train_set = dataset.select_train_split().samples
    val_set = (
        [sample for sample in dataset.samples if sample.split == "val"]
        if len(dataset.splits) > 1
        else []
    )
    for sample in (*train_set, *val_set):
        if sample.error:
            raise UavcvError(sample.error)
    train_labels, val_labels = _collect_labels(train_set), _collect_labels(val_set)
    if not train_labels:
        raise UavcvError(f"{dataset.name}: contains no objects to train on")
    if val_only_labels := find_missing_names(val_labels, train_labels):
        raise UavcvError(
            f"{dataset.name}: val has a class that train lacks: {format_names(val_only_labels)};"
            " split it again with uavcv split, or pass --rename OLD=NEW"
        )
    classes = replace(dataset, samples=train_set + val_set).classes
    train_dataset = replace(dataset, samples=train_set, declared_classes=classes)
    return train_dataset, val_set if val_labels else []


def _collect_labels(samples: list[Sample]) -> list[str]:
    names = {name for sample in samples for name in sample.objects.labels[~sample.objects.ignore]}
    return deduplicate_names(sorted(names))


def check_splits_not_empty(dataset: Dataset, path: Path) -> None:
    """Raise if a `train` or `val` directory has no images, which is probably a mistake."""
    root = path.parent if path.suffix.lower() in (".yaml", ".yml") else path
    directories = [*root.glob("*/"), *root.glob("images/*/")] if dataset.splits else []
    directory_splits = {parse_split_name(directory.name) for directory in directories} & {
        "train",
        "val",
    }
    for split in ("train", "val") if directory_splits else ():
        if split in {"train", *directory_splits} and split not in dataset.splits:
            raise UavcvError(f"{path}: its {split} split is empty; fill it, or pass --split")
