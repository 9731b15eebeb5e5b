"""Classification datasets, from one directory per class or from the objects of any labels."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from uavcv.core.boxes import Array, get_box_sizes
from uavcv.core.class_names import deduplicate_names
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError
from uavcv.core.model_card import ModelCard
from uavcv.detect.preprocess import ImageSurvey
from uavcv.imagery.files import is_image, read_image_size, walk_files
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.formats import class_directories
from uavcv.labels.layout import DatasetLayout
from uavcv.labels.read import LabelReader

UNLABELED = ""


def is_single_class_directory(reader: LabelReader, path: Path) -> bool:
    """Return whether `path` is a directory with neither label files nor class subdirectories."""
    is_plain = path.is_dir() and not reader.format and not reader.has_labels(path)
    return is_plain and not class_directories.is_format(DatasetLayout(path))


def load_single_class_dataset(path: Path, reader: LabelReader) -> Dataset:
    """Label all images with the name of the one directory that contains them, or of `path`."""
    if not (image_paths := [image_path for image_path in walk_files(path) if is_image(image_path)]):
        raise UavcvError(f"{path}: contains no images")
    parents = {image_path.parent for image_path in image_paths}
    label = (parents.pop() if len(parents) == 1 else path).resolve().name
    return make_whole_image_dataset(map(str, image_paths), label, str(path)).rename_classes(
        reader.rename
    )


def make_whole_image_dataset(
    images: Iterable[str], label: str = UNLABELED, name: str = "the images"
) -> Dataset:
    """Build a dataset in which each image is one object with `label`."""

    def make_sample(image: str) -> Sample:
        try:
            return Sample.from_detections(
                image,
                Detections.from_arrays([[0, 0, *(size := read_image_size(image))]], [label]),
                size,
            )
        except UavcvError as error:
            return Sample.from_error(image, error)

    return Dataset(name, list(map(make_sample, images)))


def build_training_dataset(datasets: list[Dataset]) -> Dataset:
    """Merge `datasets`, keeping the train and val splits. Raises early if training cannot work."""
    dataset = Dataset.concatenate(datasets)
    if len(dataset.splits) > 1:
        dataset.select_train_split()
        selected = [sample for sample in dataset.samples if sample.split in (None, "train", "val")]
        dataset = replace(dataset, samples=selected)
    get_training_classes(drop_ignored_objects(dataset).objects.labels, dataset.name)
    return dataset


def get_training_classes(labels: Array, name: str) -> list[str]:
    if not (classes := deduplicate_names(sorted(set(labels.tolist()) - {UNLABELED}))):
        raise UavcvError(f"{name}: has no labels; put the images in one directory per class")
    if len(classes) == 1:
        raise UavcvError(
            f"{name}: has only one class, {classes[0]}; a classifier needs two or more"
        )
    return classes


def drop_ignored_objects(dataset: Dataset) -> Dataset:
    """Drop ignored objects, and then the samples that have no objects."""
    samples = (
        replace(sample, objects=sample.objects[~sample.objects.ignore])
        for sample in dataset.samples
    )
    return replace(dataset, samples=[sample for sample in samples if len(sample.objects)])


def build_model_card(
    dataset: Dataset, gsd_m: float | Literal["native"] | None, bands: tuple[int, ...] | None
) -> tuple[ModelCard, tuple[str, ...]]:
    """Return the model card for `dataset`, and the enhancement steps to apply per crop.

    Steps from whole-image examples are repeated per window or object, not on a whole orthomosaic.
    """
    if not dataset.samples:
        raise UavcvError(f"{dataset.name}: contains no labeled images")
    survey = ImageSurvey.from_paths(
        (Path(str(sample.image)) for sample in dataset.samples), gsd_m, bands
    )
    image_size = max(1, round(float(np.median(get_box_sizes(dataset.objects.boxes)))))
    card = ModelCard(
        (),
        image_size,
        1,
        threshold=0.0,
        task="classify",
        training_data=Path(dataset.name).name,
        **survey.card_fields,
    )
    if all(sample.has_image_level_label for sample in dataset.samples):
        return replace(card, steps=()), card.steps
    return card, ()
