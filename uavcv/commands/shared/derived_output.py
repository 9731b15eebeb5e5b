"""Output of commands that derive images, and transformed labels, from images or a dataset."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from uavcv.commands.shared import console, datasets, streams
from uavcv.commands.shared.options import OutputFormat
from uavcv.core.errors import UsageError
from uavcv.core.output_directory import OutputDirectory
from uavcv.datasets.inputs import find_common_root, find_dataset_input
from uavcv.datasets.jobs import JobResult
from uavcv.datasets.load import load_dataset, load_labels_for_images, replace_with_raw_files
from uavcv.datasets.output_plan import OutputPlan
from uavcv.datasets.store import DatasetWriter
from uavcv.labels.alignment import deduplicate_raw_jpeg_pairs
from uavcv.labels.read import LabelReader


@dataclass(frozen=True)
class OutputRequest:
    """The input and output options of a command."""

    inputs: list[str]
    output: str
    reader: LabelReader
    labels: Path | None
    no_labels: bool
    labels_to: OutputFormat | None
    root: Path | None
    force: bool
    every: str | None
    jobs: int

    @property
    def label_source(self) -> str | None:
        """The label file or dataset, or None if the input is unlabeled."""
        if self.labels or self.no_labels:
            return str(self.labels) if self.labels else None
        return find_dataset_input(self.inputs, replace(self.reader, skip=Path(self.output)))

    def create_plan(self, prefer_raw: bool = False) -> OutputPlan:
        """Resolve the inputs into jobs. `prefer_raw` selects the RAW file of a RAW+JPEG pair."""
        output, inputs = Path(self.output), self.inputs
        reader = replace(self.reader, skip=output, read_georef=False, jobs=self.jobs)
        root = self.root or find_common_root(inputs)
        sources = streams.find_image_sources(inputs, root, self.output, self.every)
        if not (source := self.label_source):
            if self.labels_to or reader.split:
                raise UsageError(
                    f"{inputs[0]}: has no labels to convert or to select a split of; pass --labels"
                )
            directory = OutputDirectory(output, self.force)
            return OutputPlan.from_images(sources, directory, console.report_error, "-" in inputs)
        if self.labels:
            names = deduplicate_raw_jpeg_pairs((image.name for image in sources), prefer_raw)
            dataset = load_labels_for_images(names, reader, self.labels)
        else:
            dataset = load_dataset(reader, streams.open_objects(source))
            if prefer_raw:
                dataset = replace_with_raw_files(dataset, reader.images or Path(source))
        dataset = datasets.drop_failed_samples(dataset)
        writer = DatasetWriter.open(
            dataset, output, self.labels_to, source, force=self.force, jobs=self.jobs
        )
        return OutputPlan.from_dataset(dataset, writer, console.report_error)


def write_results(
    plan: OutputPlan, results: Iterable[JobResult], unit: str, subdirectories: Sequence[str] = ("",)
) -> Counter[str]:
    """Print each output path, write the labels, and return the skip counts by reason."""
    with console.show_progress(unit) as on_progress:
        skipped = plan.collect_results(results, on_progress, console.print_path)
    with console.show_progress(" images") as on_progress:
        losses = plan.finalize(subdirectories, on_progress, not console.state.failed)
    if plan.writer:
        datasets.log_losses(losses, plan.writer.format_name)
    return skipped
