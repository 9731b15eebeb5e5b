"""Application of an image transform to a dataset, with labels scaled to the output size."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError
from uavcv.core.jobs import (
    call_on_worker,
    count_usable_cores,
    is_distributed,
    map_ordered,
    register_worker_factory,
)
from uavcv.core.output import check_distinct_files, write_atomically
from uavcv.core.output_directory import OutputDirectory, compute_fingerprint
from uavcv.datasets.jobs import Job, JobResult
from uavcv.imagery.encoders import JPEG_SUFFIXES, SIDECAR_SUFFIX, TIFF_SUFFIXES, encode_sidecar
from uavcv.imagery.files import list_image_files
from uavcv.imagery.image import Image
from uavcv.imagery.normalization import list_data_windows
from uavcv.imagery.writer import OutputSpec, WindowCallback, read_output_pixels, save_images
from uavcv.labels.dataset import Sample
from uavcv.labels.export import ExportItem

# An image above this size uses all cores, as does a single input.
_LARGE_IMAGE_PIXELS = 100_000_000


class PlannedOutput(NamedTuple):
    subdirectory: str
    suffix: str
    size: tuple[int, int]
    dtype: Any


class ImageTransform(Protocol):
    """An image transform. Its `repr` is the fingerprint, so it must include every parameter."""

    def open(self, path: Path) -> Image: ...

    def plan_outputs(self, image: Image) -> list[PlannedOutput]:
        """Describe the outputs for `image` without decoding it."""

    def is_divisible(self, image: Image) -> bool:
        """Return whether `apply` defers its work to window reads, which can be distributed."""

    def apply(
        self,
        image: Image,
        planned_outputs: list[PlannedOutput],
        temporary_directory: Path,
        jobs: int,
        on_progress: WindowCallback | None,
    ) -> tuple[Image, list[OutputSpec]]:
        """Return the transformed image, and an `OutputSpec` for each of `planned_outputs`."""


@dataclass(frozen=True)
class TransformRunner:
    transform: ImageTransform
    jobs: int = 1
    on_progress: WindowCallback | None = None
    """The window-level progress callback for an image that uses all cores."""

    def write_file(self, source: Path, target: Path) -> None:
        for part in list_image_files(source):
            check_distinct_files(target, part)
        with self.transform.open(source) as image, ExitStack() as stack:
            (planned,) = self.transform.plan_outputs(image)
            _check_disk_space(target.parent, _estimate_bytes(image, planned), target)
            self._write_outputs(
                image, [planned], [stack.enter_context(write_atomically(target))], self.jobs
            )
            if sidecar_bytes := _build_sidecar(image, planned):
                sidecar_path = Path(f"{target}{SIDECAR_SUFFIX}")
                stack.enter_context(write_atomically(sidecar_path)).write_bytes(sidecar_bytes)

    def write_directory(
        self,
        jobs: Iterable[Job],
        output_directory: OutputDirectory,
        get_output_path: Callable[[ExportItem], Path],
    ) -> Iterator[JobResult]:
        """Yield each job's outputs. Up-to-date files are not rewritten."""
        is_single = isinstance(jobs, Sequence) and len(jobs) == 1
        if isinstance(jobs, Sequence):
            total_bytes = sum(self._estimate_missing_bytes(job, get_output_path) for job in jobs)
            _check_disk_space(output_directory.path, total_bytes, output_directory.path)

        def process_job(job: Job) -> JobResult:
            try:
                with self.transform.open(Path(str(job.item.sample.image))) as image:
                    is_large = is_single or image.width * image.height > _LARGE_IMAGE_PIXELS
                    cores = self.jobs if is_large else 1
                    items = self._write_items(job, image, output_directory, get_output_path, cores)
                    return JobResult(job, items)
            except UavcvError as error:
                return JobResult(job, error=error)

        return map_ordered(process_job, jobs, self.jobs)

    def _estimate_missing_bytes(
        self, job: Job, get_output_path: Callable[[ExportItem], Path]
    ) -> float:
        with suppress(UavcvError), self.transform.open(Path(str(job.item.sample.image))) as image:
            planned_outputs = self.transform.plan_outputs(image)
            return sum(
                _estimate_bytes(image, planned)
                for planned in planned_outputs
                if not get_output_path(_to_output_item(job.item, planned)).exists()
            )
        return 0

    def _write_items(
        self,
        job: Job,
        image: Image,
        output_directory: OutputDirectory,
        get_output_path: Callable[[ExportItem], Path],
        jobs: int,
    ) -> list[ExportItem]:
        planned_outputs, items = self.transform.plan_outputs(image), []
        for planned in planned_outputs:
            item = _to_output_item(job.item, planned)
            detections = item.sample.objects
            if planned.size != (image.width, image.height):
                detections = detections.apply_affine(_build_scale_matrix(image, planned))
            sample = Sample.from_detections(
                get_output_path(item).as_posix(), detections, planned.size, split=item.sample.split
            )
            items.append(item._replace(sample=sample))
        fingerprint = compute_fingerprint(list_image_files(image.path), self.transform)
        paths = list(map(get_output_path, items))
        for path in paths if job.origin == output_directory.get_origin(image.path) else ():
            output_directory.check_source(path, image.path)
        stale = {
            path: planned
            for planned, path in zip(planned_outputs, paths, strict=True)
            if not output_directory.is_current(path, fingerprint)
        }
        for planned, path in zip(planned_outputs, paths, strict=True):
            check_distinct_files(path, image.path)
            if content := _build_sidecar(image, planned):
                sidecar_path = Path(f"{path}{SIDECAR_SUFFIX}")
                output_directory.write_if_stale(sidecar_path, fingerprint, [content], job.origin)
        if stale:
            total_bytes = sum(_estimate_bytes(image, planned) for planned in stale.values())
            _check_disk_space(output_directory.path, total_bytes, image.path)
            with ExitStack() as stack:
                temporary_paths = [
                    stack.enter_context(
                        output_directory.write_atomically(path, fingerprint, job.origin)
                    )
                    for path in stale
                ]
                self._write_outputs(image, list(stale.values()), temporary_paths, jobs)
        return items

    def _write_outputs(
        self,
        image: Image,
        planned_outputs: list[PlannedOutput],
        temporary_paths: list[Path],
        jobs: int,
    ) -> None:
        transform, path = self.transform, image.path
        on_progress = self.on_progress if jobs == self.jobs else None
        is_large = jobs > 1
        if not is_distributed():
            _apply_and_save(transform, image, planned_outputs, temporary_paths, jobs, on_progress)
        elif is_large and not image.is_raw and transform.is_divisible(image):
            source, outputs = transform.apply(
                image, planned_outputs, temporary_paths[0].parent, count_usable_cores(), on_progress
            )
            read = partial(read_output_pixels, source, outputs)
            register_worker_factory(
                read,
                lambda: partial(
                    read_output_pixels,
                    *transform.apply(transform.open(path), planned_outputs, Path(), 1, None),
                ),
            )
            with source:
                save_images(
                    source,
                    list(zip(outputs, temporary_paths, strict=True)),
                    jobs,
                    on_progress,
                    partial(call_on_worker, read),
                )
        else:
            call_on_worker(
                lambda: _apply_and_save(
                    transform, transform.open(path), planned_outputs, temporary_paths, jobs
                )
            )


def _apply_and_save(
    transform: ImageTransform,
    image: Image,
    planned_outputs: list[PlannedOutput],
    temporary_paths: list[Path],
    jobs: int,
    on_progress: WindowCallback | None = None,
) -> None:
    source, outputs = transform.apply(
        image, planned_outputs, temporary_paths[0].parent, jobs, on_progress
    )
    with source:
        save_images(source, list(zip(outputs, temporary_paths, strict=True)), jobs, on_progress)


def _to_output_item(item: ExportItem, planned: PlannedOutput) -> ExportItem:
    return ExportItem(item.sample, item.stem + planned.suffix, planned.subdirectory)


def _build_sidecar(image: Image, planned: PlannedOutput) -> bytes | None:
    if planned.suffix in TIFF_SUFFIXES or not (georef := image.declared_georef):
        return None
    return encode_sidecar(georef.apply_affine(_build_scale_matrix(image, planned), *planned.size))


def _build_scale_matrix(image: Image, planned: PlannedOutput) -> FloatArray:
    return np.eye(2, 3) * np.divide(planned.size, (image.width, image.height))[:, None]


def _estimate_bytes(image: Image, planned: PlannedOutput) -> float:
    """Estimate the output file size from typical compression ratios; absent blocks count as 0."""
    is_uncompressed = planned.suffix in TIFF_SUFFIXES and not image.declared_georef
    ratio = 0.15 if planned.suffix in JPEG_SUFFIXES else 1 if is_uncompressed else 0.6
    if (area := image.width * image.height) > _LARGE_IMAGE_PIXELS and not image.is_striped:
        ratio *= sum(window.width * window.height for window in list_data_windows(image)) / area
    return planned.size[0] * planned.size[1] * 3 * np.dtype(planned.dtype).itemsize * ratio


def _check_disk_space(output_directory: Path, required_bytes: float, name: Path) -> None:
    absolute_path = output_directory.absolute()
    existing = next(filter(Path.exists, (absolute_path, *absolute_path.parents)))
    if required_bytes > (free_bytes := shutil.disk_usage(existing).free):
        raise UavcvError(
            f"{name}: the output needs about {required_bytes / 1e9:.3g} GB, and the disk has"
            f" {free_bytes / 1e9:.3g} GB free; free disk space or choose another output"
        )
