"""Segmentation of each sample's boxes and points, by window, with results in input order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely

from uavcv.core.boxes import FloatArray, IndexArray, clip_boxes, compute_box_areas, get_box_centers
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, warn
from uavcv.core.jobs import ProgressCallback, map_ordered
from uavcv.core.model_card import ModelCard
from uavcv.core.polygons import Geometry, snap_to_grid
from uavcv.detect.preprocess import open_inference_image
from uavcv.ground.poses import parse_camera_model
from uavcv.imagery.image import Image
from uavcv.imagery.normalization import NODATA_GRAY, estimate_white_level, to_float_image
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window
from uavcv.labels.dataset import Sample
from uavcv.labels.features import compute_geometries
from uavcv.labels.layout import require_image_path
from uavcv.models.sam import CELL_SIZE, INPUT_SIZE, SamNetwork
from uavcv.segment.polygons import build_box_polygon, build_point_polygon
from uavcv.segment.windows import PromptWindow, estimate_object_sizes, plan_windows

# The decoder sees a square of this multiple of an object's size, and at least this many cells.
_CROP_PER_OBJECT, _MIN_CROP_CELLS = 3, 20
_GRID_PX = 0.01
_SRGB_CARD = ModelCard(classes=(), color_space="srgb")

type _Results = dict[int, tuple[Geometry, float]]
"""The polygon and score by row of the prompts."""


@dataclass
class _ImageJob:
    sample: Sample
    rows: IndexArray = field(default_factory=lambda: np.empty(0, np.intp))
    """The rows of the sample's objects that are `prompts`."""
    prompts: Detections = field(default_factory=Detections.from_arrays)
    sizes: FloatArray = field(default_factory=lambda: np.empty(0))
    windows: list[PromptWindow] = field(default_factory=list)
    views: dict[int, ScaledView] = field(default_factory=dict)
    """The image at the scale of each window side."""
    white_level: float = 255


@dataclass
class Segmenter:
    load_network: Callable[[], SamNetwork]
    """Called once, at the first object that needs a polygon."""
    jobs: int = 1
    image_directory: Path | None = None
    bands: tuple[int, ...] | None = None
    white_level: float | None = None
    tile_px: int | None = None
    """The side of a window in image pixels. By default, it depends on the objects' sizes."""
    replace_polygons: bool = False

    @cached_property
    def _network(self) -> SamNetwork:
        return self.load_network()

    def run(
        self, samples: Iterable[Sample], on_progress: ProgressCallback = lambda *_: None
    ) -> Iterator[Sample]:
        """Yield each sample with polygons, or with an `error` if its image cannot be read."""
        results: _Results = {}
        for job, outcome in map_ordered(self._run_task, self._iter_tasks(samples), self.jobs):
            if isinstance(outcome, UavcvError):
                job.sample = Sample.from_error(job.sample.image, outcome)
            elif outcome:
                results |= outcome
                on_progress(str(job.sample.image), len(results), len(job.rows))
            else:
                for view in job.views.values():
                    view.close()
                is_unchanged = job.sample.error or not results
                yield job.sample if is_unchanged else _apply_results(job, results)
                results = {}

    def _iter_tasks(
        self, samples: Iterable[Sample]
    ) -> Iterator[tuple[_ImageJob, PromptWindow | None]]:
        """Yield the windows of each image, and then None."""
        for sample in samples:
            try:
                job = self._plan_image(sample)
            except UavcvError as error:
                job = _ImageJob(Sample.from_error(sample.image, error))
            if job.windows:
                _ = self._network  # A model that cannot be loaded ends the run.
            yield from ((job, window) for window in (*job.windows, None))

    def _plan_image(self, sample: Sample) -> _ImageJob:
        objects = sample.objects
        has_mask = objects.has_polygon & ~objects.is_oriented
        is_prompt = ~objects.ignore & (~has_mask | self.replace_polygons)
        if sample.error or not is_prompt.any():
            return _ImageJob(sample)
        image = self._open_image(sample)
        boxes = clip_boxes(objects.boxes, image.bounds)
        is_inside = (boxes == objects.boxes).all(axis=1)
        is_usable = np.where(objects.is_point, is_inside, compute_box_areas(boxes) > 0)
        if count := np.count_nonzero(is_prompt & ~is_usable):
            warn(f"{image.path}: {count} objects are empty or outside it, and get no outline")
        if not len(rows := np.flatnonzero(is_prompt & is_usable)):
            image.close()
            return _ImageJob(sample)
        prompts = replace(objects, boxes=boxes)[rows]
        sizes = estimate_object_sizes(prompts.boxes)
        windows = list(plan_windows(prompts.boxes, sizes, image.bounds[2:], self.tile_px))
        views = {
            side: ScaledView(image, (INPUT_SIZE / side,) * 2, round_down=True)
            for side in {window.side_px for window in windows}
        }
        white_level = self.white_level or estimate_white_level(image)
        sample = replace(sample, georef=sample.georef or image.georef)
        return _ImageJob(sample, rows, prompts, sizes, windows, views, white_level)

    def _open_image(self, sample: Sample) -> Image:
        path = require_image_path(str(sample.image), self.image_directory)
        image = open_inference_image(_SRGB_CARD, path, self.bands, 1)
        if sample.size not in (None, size := (image.width, image.height)):
            raise UavcvError(f"{path}: has size {size}, but its objects are for size {sample.size}")
        return image

    def _run_task(
        self, task: tuple[_ImageJob, PromptWindow | None]
    ) -> tuple[_ImageJob, _Results | UavcvError]:
        job, window = task
        try:
            return job, dict(self._segment_window(job, window)) if window else {}
        except UavcvError as error:
            return job, error

    def _segment_window(
        self, job: _ImageJob, plan: PromptWindow
    ) -> Iterator[tuple[int, tuple[Geometry, float]]]:
        view, prompts = job.views[plan.side_px], job.prompts[plan.rows]
        window = _center_window(plan.center * view.scale[:2], INPUT_SIZE, view.bounds)
        rgb = np.full((INPUT_SIZE, INPUT_SIZE, 3), NODATA_GRAY, np.float32)
        rgb[: window.height, : window.width] = to_float_image(
            view.read(window), job.white_level, view.image.nodata
        )
        features, origin = self._network.encode_image(rgb), np.tile(window[:2], 2)
        grid = Window(0, 0, -(-window.width // CELL_SIZE), -(-window.height // CELL_SIZE))
        boxes = prompts.boxes * view.scale - origin
        crop_sides = _CROP_PER_OBJECT * job.sizes[plan.rows] * view.scale[0] / CELL_SIZE
        centers, image_box = get_box_centers(boxes) / CELL_SIZE, shapely.box(*view.image.bounds)
        limits = np.where(prompts.is_oriented, prompts.polygons, shapely.box(*prompts.boxes.T))
        x, y = (job.prompts.points * view.scale[:2] - origin[:2]).T
        visible = job.prompts[(x >= 0) & (x <= INPUT_SIZE) & (y >= 0) & (y <= INPUT_SIZE)]
        for index, row in enumerate(plan.rows.tolist()):
            cells = _center_window(centers[index], max(_MIN_CROP_CELLS, crop_sides[index]), grid)
            masks = self._network.decode_masks(features, cells, boxes[index])
            bounds = (np.multiply(cells, CELL_SIZE) + origin) / view.scale
            if prompts.is_point[index]:
                point = prompts.points[index]
                neighbors = visible.points[visible.labels == prompts.labels[index]]
                yield row, build_point_polygon(masks, bounds, point, neighbors, image_box)
            else:
                yield row, build_box_polygon(masks, bounds, limits[index] & image_box)


def _center_window(center: FloatArray, side: float, bounds: Window) -> Window:
    """Return a square around `center`, moved inside `bounds` and clipped to them."""
    size = np.minimum(int(side), bounds[2:])
    start = np.clip(np.round(center - size / 2), 0, bounds[2:] - size).astype(int)
    return Window(*start.tolist(), *(start + size).tolist())


def _apply_results(job: _ImageJob, results: _Results) -> Sample:
    """Give the prompts their polygons. A box is kept, and a point gets the polygon's bounds."""
    sample = job.sample
    polygons, scores = zip(*(results[row] for row in range(len(job.rows))), strict=True)
    sources = sample.objects[job.rows]
    objects = sources.with_geometry(sources.boxes, snap_to_grid(np.array(polygons), _GRID_PX))
    boxes = np.where(sources.is_point[:, None], objects.boxes, sources.boxes)
    objects = replace(objects, boxes=boxes).with_properties(
        outline_score=np.round(scores, 3).tolist()
    )
    if camera_model := parse_camera_model(sample.metadata):
        located = zip(objects.records, compute_geometries(objects, camera_model), strict=True)
        objects = objects.with_records(
            record | {"geometry": geometry, "properties": record["properties"] | {"area_m2": area}}
            if geometry
            else record
            for record, (geometry, area) in located
        )
    elif not sample.georef and any(record and record.get("geometry") for record in sources.records):
        message = f"{sample.image}: its objects have locations, but no pose; segment before locate"
        return Sample.from_error(sample.image, message)
    order = np.arange(len(sample.objects))
    order[job.rows] = len(order) + np.arange(len(job.rows))
    return replace(sample, objects=Detections.concatenate([sample.objects, objects])[order])
