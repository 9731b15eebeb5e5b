"""Loading of predictions and ground truth for evaluation."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.core.inputs import registry
from uavcv.labels import legend
from uavcv.labels.dataset import Dataset
from uavcv.labels.filters import ObjectFilter, read_region
from uavcv.labels.formats import class_rasters
from uavcv.labels.layout import DatasetLayout
from uavcv.labels.mask import Legend
from uavcv.labels.projection import attach_georef, project_dataset
from uavcv.labels.read import LabelReader, LabelSource


def _are_bare_masks(reader: LabelReader, path: Path) -> bool:
    """Return whether `path` has only third-party PNG or TIFF masks and an optional legend."""
    if not path.exists() or not (layout := DatasetLayout(path)).list_files(*class_rasters.SUFFIXES):
        return False
    if path.is_file() or class_rasters.is_format(layout):
        return not class_rasters.is_format(layout)
    has_only_masks = len(layout.image_paths) == len(layout.list_files(*class_rasters.SUFFIXES))
    return has_only_masks and not replace(reader, legend=None, images=None).has_labels(path)


def are_class_rasters(reader: LabelReader, source: LabelSource | Dataset) -> bool:
    return isinstance(source, Path) and (
        class_rasters.is_format(DatasetLayout(source))
        or (bool(reader.legend) and _are_bare_masks(reader, source))
    )


def read_eval_inputs(
    reader: LabelReader,
    prediction_source: LabelSource | Dataset,
    truth_source: Path | Dataset,
    on_error: Callable[[str], None],
) -> tuple[Dataset, Dataset]:
    """Return the predictions and the ground truth, both in pixel coordinates.

    `on_error` receives the error of each failed sample.
    """
    truth_name = truth_source.name if isinstance(truth_source, Dataset) else truth_source
    ground_truth, other_paths = _read_ground_truth(reader, truth_source)
    if ground_truth.samples and all(sample.error for sample in ground_truth.samples):
        raise UavcvError(str(ground_truth.samples[0].error))
    if len(ground_truth.splits) > 1:
        raise UavcvError(
            f"{truth_name}: has the splits {format_names(ground_truth.splits, 9)};"
            " choose one with --split"
        )
    predictions = _read_predictions(reader, prediction_source, ground_truth)
    if reader.split and predictions.splits:
        predictions = predictions.select_split(reader.split)
    # Images of other splits could match by file name.
    if other_paths and (excluded_paths := _resolve_image_paths(predictions) & other_paths):
        warn(
            f"{predictions.name}:"
            f" ignoring {len(excluded_paths)} images that belong to another split"
        )
        samples = [
            sample
            for sample in predictions.samples
            if not sample.image or Path(sample.image).resolve() not in excluded_paths
        ]
        if not samples:
            raise UavcvError(
                f"{predictions.name}: shares no image with the {reader.split} split of {truth_name}"
            )
        predictions = replace(predictions, samples=samples)
    for sample in (*ground_truth.samples, *predictions.samples):
        if sample.error:
            on_error(sample.error)
    ground_truth = project_dataset(ground_truth, reader.images, predictions)
    return project_dataset(predictions, reader.images, ground_truth), ground_truth


def _read_ground_truth(reader: LabelReader, source: Path | Dataset) -> tuple[Dataset, set[Path]]:
    if isinstance(source, Dataset):
        return select_split_and_others(source, reader.split)
    if (
        not reader.polygonize_masks
        and source.is_file()
        and reader.legend
        and _are_bare_masks(reader, source)
    ):
        mask_legend = legend.read_legend(reader.legend)
        masks = class_rasters.read_standalone_masks(DatasetLayout(source), mask_legend)
        return masks.rename_classes(reader.rename), set()
    return select_split_and_others(replace(reader, split=None).read_dataset(source), reader.split)


def _read_predictions(
    reader: LabelReader, source: LabelSource | Dataset, ground_truth: Dataset
) -> Dataset:
    if isinstance(source, Dataset):
        return source
    reader = replace(
        reader, format=None, split=None, legend=None, label_field=None, ground_truth=ground_truth
    )
    if isinstance(source, Path) and not reader.polygonize_masks and _are_bare_masks(reader, source):
        mask_legend = _find_legend(source, ground_truth)
        masks = class_rasters.read_standalone_masks(DatasetLayout(source), mask_legend)
        return masks.rename_classes(reader.rename)
    predictions = reader.read_dataset(source)
    if not isinstance(source, Path) and registry.is_stdin_empty:
        raise UavcvError("stdin: has no predictions; check that the preceding command succeeded")
    return predictions


def select_split_and_others(dataset: Dataset, split: str | None) -> tuple[Dataset, set[Path]]:
    """Return one split, and the image paths that only the other splits have."""
    if not split or (selected := dataset.select_split(split)) is dataset:
        return dataset, set()
    return selected, _resolve_image_paths(dataset) - _resolve_image_paths(selected)


def _resolve_image_paths(dataset: Dataset) -> set[Path]:
    return {Path(sample.image).resolve() for sample in dataset.samples if sample.image}


def filter_by_area(area: Path, *datasets: Dataset) -> list[Dataset]:
    """Keep the objects whose centers lie in the polygons of the file `area`."""
    selection = ObjectFilter(within=read_region(area))
    return [
        replace(dataset, samples=[selection(attach_georef(sample)) for sample in dataset.samples])
        for dataset in datasets
    ]


def _find_legend(masks: Path, ground_truth: Dataset) -> Legend:
    """Return the legend of `masks`, or else that of the ground truth."""
    if legend_path := legend.find_legend(DatasetLayout(masks)):
        return legend.read_legend(legend_path)
    for sample in ground_truth.samples:
        if sample.mask:
            return sample.mask.legend
    raise UavcvError(f"{masks}: masks require a legend.csv with name,color in their directory")
