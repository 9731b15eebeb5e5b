"""Dataset input and output shared by the commands."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from uavcv.commands.shared import console, streams
from uavcv.core.errors import UavcvError
from uavcv.datasets.load import load_dataset
from uavcv.datasets.merge import merge_datasets
from uavcv.datasets.store import DatasetPart, DatasetWriter
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import LOSS_MESSAGES
from uavcv.labels.read import LabelReader

_MAX_REPORTED_ERRORS = 20


def read_dataset(
    reader: LabelReader, argument: str, output: Path | None, jobs: int, georeferenced: bool = False
) -> Dataset:
    """Read a dataset. Report and drop failed samples, unless `reader` is lenient."""
    reader = replace(reader, skip=output, read_georef=georeferenced, jobs=jobs)
    dataset = load_dataset(reader, streams.open_objects(argument))
    return dataset if reader.lenient else drop_failed_samples(dataset)


def read_merged_dataset(
    reader: LabelReader,
    arguments: list[str],
    output: Path | None,
    jobs: int,
    georeferenced: bool = False,
) -> Dataset:
    """Read each dataset like `read_dataset`, and merge them by class name."""
    return merge_datasets(
        [read_dataset(reader, name, output, jobs, georeferenced) for name in arguments]
    )


def drop_failed_samples(dataset: Dataset) -> Dataset:
    if not (errors := [sample.error for sample in dataset.samples if sample.error]):
        return dataset
    if len(errors) == len(dataset.samples):
        raise UavcvError(errors[0])
    for error in errors if console.state.debug else errors[:_MAX_REPORTED_ERRORS]:
        console.report_error(error)
    if len(errors) > _MAX_REPORTED_ERRORS and not console.state.debug:
        console.report_error(
            f"{len(errors) - _MAX_REPORTED_ERRORS} more failed; --debug lists them all"
        )
    return replace(dataset, samples=[sample for sample in dataset.samples if not sample.error])


def write_datasets(writer: DatasetWriter, datasets: Iterable[DatasetPart]) -> dict[str, int]:
    """Write `datasets`, and log and return the conversion losses."""
    with console.show_progress(" images") as on_progress:
        losses = writer.write(datasets, on_progress, is_complete=not console.state.failed)
    log_losses(losses, writer.format_name)
    return losses


def log_losses(losses: dict[str, int], format_name: str) -> None:
    for name, count in losses.items():
        console.log_message(f"in {format_name}, {count} {LOSS_MESSAGES[name]}")


def summarize_dataset(dataset: Dataset) -> dict[str, object]:
    splits = Counter(sample.split for sample in dataset.samples if sample.split)
    return {
        "pictures": len(dataset.samples),
        "objects": len(dataset.objects),
        "classes": dataset.classes,
        "splits": dict(splits),
    }
