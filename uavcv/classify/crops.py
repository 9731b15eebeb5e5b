"""Parallel cropping and processing of boxes, with results returned in image order."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError, format_size
from uavcv.core.jobs import (
    ProgressCallback,
    call_on_worker,
    map_ordered,
    register_worker_factory,
    split_into_chunks,
)
from uavcv.core.model_card import ModelCard
from uavcv.core.runtime import limit_opencv_threads
from uavcv.detect.preprocess import choose_white_level, open_inference_image
from uavcv.imagery.derived import InMemoryImage
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window
from uavcv.labels.dataset import Sample
from uavcv.labels.layout import require_image_path

# A crop is halved while its longer side stays at least this, twice what most networks take.
_MIN_CROP_SIDE_PX = 448
_MIN_VALID_FRACTION = 0.25


class CropSpec(NamedTuple):
    """A sample and the box to crop for each of its objects."""

    sample: Sample
    boxes: FloatArray
    is_grid: bool = False
    """Whether the boxes are grid cells, so that uniform and mostly empty ones are skipped."""


BoxSelector = Callable[[Sample, Image], CropSpec]


def select_object_boxes(sample: Sample, image: Image) -> CropSpec:
    if sample.size and sample.size != (image.width, image.height):
        expected_size = format_size(sample.size)
        actual_size = f"{image.width} x {image.height}"
        raise UavcvError(
            f"{image.path}: is {actual_size}, but its objects are for one of {expected_size}"
        )
    return CropSpec(sample, sample.objects.boxes)


@dataclass(frozen=True)
class _Pyramid:
    """Views of an image at each power-of-two reduction that its boxes need."""

    views: dict[int, ScaledView] = field(default_factory=dict)
    white_level: float = 255
    is_grid: bool = False

    def map_crops[Result](
        self, function: Callable[[InMemoryImage], Result], boxes: FloatArray
    ) -> list[Result | None]:
        with limit_opencv_threads():
            return [function(crop) if crop else None for crop in map(self.read_crop, boxes)]

    def read_crop(self, box: FloatArray) -> InMemoryImage | None:
        """Return the crop for `box`, or None if it contains no data."""
        view = self.views[_get_pyramid_level(box)]
        x0, y0, x1, y1 = (box * view.scale).round(3).tolist()
        window = Window(math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)).clip_to(
            view.bounds
        )
        if min(window.width, window.height) < 1 or view.is_sparse_window(window):
            return None
        pixels = view.read(window)
        if (pixels.valid_mask is not None and not pixels.valid_mask.any()) or (
            self.is_grid and _is_blank(pixels)
        ):
            return None
        crop = InMemoryImage(view.image, pixels)
        crop.metadata = replace(crop.metadata, white=self.white_level)
        return crop


@dataclass
class _CropPlan:
    sample: Sample
    boxes: FloatArray = field(default_factory=lambda: np.empty((0, 4)))
    pyramid: _Pyramid = field(default_factory=_Pyramid)


_Job = tuple[_CropPlan, Sequence[int]]


def _is_blank(pixels: Pixels) -> bool:
    """Return whether a crop is uniform or mostly nodata. Pure black counts as undeclared nodata."""
    rgb = pixels.rgb[::4, ::4]
    valid_mask = rgb.any(axis=2) & (
        True if pixels.valid_mask is None else pixels.valid_mask[::4, ::4]
    )
    return bool(np.mean(valid_mask) < _MIN_VALID_FRACTION) or Pixels(pixels.rgb).is_empty


def _get_pyramid_level(box: FloatArray) -> int:
    return int(math.log2(max(1, *(box[2:] - box[:2]) / _MIN_CROP_SIDE_PX)))


@dataclass(frozen=True)
class CropLoader:
    card: ModelCard
    image_directory: Path | None = None
    bands: tuple[int, ...] | None = None
    white_level: float | None = None
    jobs: int = 1
    on_progress: ProgressCallback | None = None
    """Called with the image name, the number of completed crops and the total."""

    def __post_init__(self) -> None:
        register_worker_factory(
            self, CropLoader, self.card, self.image_directory, self.bands, self.white_level
        )

    def open(self, image_path: str) -> Image:
        path = (
            require_image_path(image_path, self.image_directory)
            if self.image_directory
            else Path(image_path)
        )
        return open_inference_image(self.card, path, self.bands, self.jobs, self.white_level)

    def map_crops[Result](
        self,
        samples: Iterable[Sample],
        function: Callable[[InMemoryImage], Result],
        select_boxes: BoxSelector = select_object_boxes,
    ) -> Iterator[tuple[Sample, list[Result | None]]]:
        """Yield each sample with `function` of each crop. A failed sample has no results."""

        def run_job(job: _Job) -> tuple[_Job, list[Result | None] | UavcvError]:
            plan, rows = job
            try:
                return job, call_on_worker(
                    plan.pyramid.map_crops, function, plan.boxes[rows]
                ) if rows else []
            except UavcvError as error:
                return job, error

        results: dict[int, Result | None] = {}
        # The limit spans the run, so that OpenCV's thread pool is not rebuilt for each crop.
        with limit_opencv_threads():
            for (plan, rows), outcome in map_ordered(
                run_job, self._iter_jobs(samples, select_boxes), self.jobs
            ):
                if isinstance(outcome, UavcvError):
                    plan.sample = Sample.from_error(plan.sample.image, outcome)
                elif rows:
                    results.update(zip(rows, outcome, strict=True))
                    if self.on_progress:
                        self.on_progress(str(plan.sample.image), len(results), len(plan.boxes))
                else:
                    for view in plan.pyramid.views.values():
                        view.close()
                    yield plan.sample, [results[row] for row in range(len(plan.sample.objects))]
                    results = {}

    def _iter_jobs(self, samples: Iterable[Sample], select_boxes: BoxSelector) -> Iterator[_Job]:
        """Yield jobs from top to bottom, the order of TIFF strips. An empty job ends an image."""
        for sample in samples:
            try:
                plan = self._plan_crops(sample, select_boxes)
            except UavcvError as error:
                plan = _CropPlan(Sample.from_error(sample.image, error))
            order = np.argsort(plan.boxes[:, 1], kind="stable").tolist()
            yield from ((plan, rows) for rows in (*split_into_chunks(order), []))

    def _plan_crops(self, sample: Sample, select_boxes: BoxSelector) -> _CropPlan:
        if sample.error or (select_boxes is select_object_boxes and not len(sample.objects)):
            return _CropPlan(sample)
        spec = select_boxes(sample, image := self.open(image_path := str(sample.image)))
        levels = set(map(_get_pyramid_level, spec.boxes))
        white_level = self.white_level or choose_white_level(self.card, image)
        is_grid = spec.is_grid

        def build_pyramid(image: Image) -> _Pyramid:
            level_views = {level: ScaledView(image, (0.5**level,) * 2) for level in levels}
            return _Pyramid(level_views, white_level, is_grid)

        return _CropPlan(
            spec.sample,
            spec.boxes,
            register_worker_factory(
                build_pyramid(image), lambda: build_pyramid(self.open(image_path))
            ),
        )
