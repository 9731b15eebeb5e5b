"""The output directory of images derived from other images, with their transformed labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from uavcv.core.errors import UavcvError
from uavcv.core.jobs import ProgressCallback
from uavcv.core.output_directory import PLACEHOLDER_SUFFIX, OutputDirectory
from uavcv.datasets.jobs import Job, JobResult
from uavcv.datasets.store import DatasetPart, DatasetWriter
from uavcv.imagery.files import ImageSource
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.export import ExportItem
from uavcv.labels.output_names import assign_output_names


@dataclass
class OutputPlan:
    """Assigns output paths to jobs. Call `collect_results` on their results, then `finalize`."""

    directory: OutputDirectory
    on_error: Callable[[str], None]
    jobs: Iterable[Job] = ()
    dataset: Dataset | None = None
    writer: DatasetWriter | None = None
    _has_failed: bool = False
    _origins: set[str] = field(default_factory=set)
    _items: list[ExportItem] = field(default_factory=list)

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, writer: DatasetWriter, on_error: Callable[[str], None]
    ) -> Self:
        names = assign_output_names(dataset.samples, unique_across_splits=True)
        items = map(ExportItem, dataset.samples, names, strict=True)
        jobs = [Job(item, writer.origin) for item in items]
        return cls(writer.output_directory, on_error, jobs, dataset, writer)

    @classmethod
    def from_images(
        cls,
        sources: Iterable[ImageSource],
        directory: OutputDirectory,
        on_error: Callable[[str], None],
        is_streaming: bool = False,
    ) -> Self:
        """Mirror the paths of unlabeled images. If `is_streaming`, `sources` is read lazily."""
        plan = cls(directory, on_error)
        jobs = plan._iter_mirrored_jobs(sources)
        plan.jobs = jobs if is_streaming else list(jobs)
        return plan

    def _iter_mirrored_jobs(self, sources: Iterable[ImageSource]) -> Iterator[Job]:
        for source in sources:
            try:
                target = self.directory.reserve_target(
                    source.relative_path, PLACEHOLDER_SUFFIX, source.path, source.has_shared_stem
                )
            except UavcvError as error:
                self._report_error(error)
            else:
                name = target.relative_to(self.directory.path).as_posix()
                origin = self.directory.get_origin(source.path)
                yield Job(ExportItem(Sample(source.name), name), origin)

    def _report_error(self, error: UavcvError) -> None:
        self._has_failed = True
        self.on_error(str(error))

    def get_output_path(self, item: ExportItem) -> Path:
        if self.writer:
            return self.writer.get_image_path(item)
        return self.directory.path / item.subdirectory / item.name

    def collect_results(
        self,
        results: Iterable[JobResult],
        on_progress: ProgressCallback,
        on_output: Callable[[Path], None],
    ) -> Counter[str]:
        """Pass each new image's path to `on_output`, and return the skip counts by reason."""
        job_count = len(self.jobs) if isinstance(self.jobs, list) else 0
        skipped, failed_names, image_count, step_count = Counter[str](), set[str](), 0, 0
        for result in results:
            source = result.job.item
            if result.error and source.name not in failed_names:
                failed_names.add(source.name)
                self._report_error(result.error)
            for item in result.items:
                if item is not source:
                    on_output(Path(str(item.sample.image)))
            self._origins.add(result.job.origin)
            self._items += result.items if self.writer else []
            skipped += result.skipped
            steps_per_image = (step_count + result.total_steps) / (image_count + 1)
            total = round(steps_per_image * max(job_count, image_count + 1))
            on_progress(Path(source.name).name, step_count + result.completed_steps, total)
            if result.completed_steps == result.total_steps:
                image_count, step_count = image_count + 1, step_count + result.total_steps
        return skipped

    def finalize(
        self, subdirectories: Sequence[str], on_progress: ProgressCallback, is_complete: bool = True
    ) -> dict[str, int]:
        """Write the labels, remove stale files, and return the losses as `save_dataset` does."""
        is_complete, prefixes = is_complete and not self._has_failed, tuple(subdirectories)
        if self.writer and self.dataset is not None:
            parts = [self._build_part(self.dataset, prefix) for prefix in prefixes]
            return self.writer.write(parts, on_progress, prefixes, is_complete=is_complete)
        if is_complete:
            self.directory.remove_stale_files(self._origins, prefixes)
            self.directory.write_manifest()
        return {}

    def _build_part(self, source: Dataset, subdirectory: str) -> DatasetPart:
        items = [item for item in self._items if item.subdirectory == subdirectory]
        samples = [item.sample for item in items]
        dataset = replace(source, samples=samples, declared_classes=source.classes)
        return subdirectory, dataset, [item.name for item in items]
