"""Tiled object detection: tiles are read and run in parallel, and their detections are merged."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from uavcv.core.boxes import clip_boxes, get_box_sizes
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, UsageError, warn
from uavcv.core.jobs import (
    ProgressCallback,
    call_on_worker,
    is_distributed,
    map_ordered,
    register_worker_factory,
    split_into_chunks,
)
from uavcv.core.model_card import ModelCard
from uavcv.core.oriented_boxes import get_corner_bounds, to_quadrilaterals
from uavcv.core.polygons import clip_polygons, snap_to_grid
from uavcv.detect.nms import (
    apply_nms,
    drop_contained,
    drop_cross_class_duplicates,
    has_valid_pixels,
)
from uavcv.detect.preprocess import (
    choose_white_level,
    open_inference_image,
    prepare_inference_image,
)
from uavcv.detect.scale import Resolution
from uavcv.detect.scale_estimation import can_estimate_scale, estimate_scale
from uavcv.detect.tile_merge import merge_tile_detections
from uavcv.imagery.files import find_images
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.normalization import to_float_image
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Tile, Window, compute_tiles
from uavcv.labels.dataset import Sample
from uavcv.models.batching import BATCH_SIZE
from uavcv.models.decoding import CandidateFilter, Candidates, ScoreThresholds
from uavcv.models.inputs import to_uint8_image

# Smaller windows spend more on overlap; larger ones take more memory and gain little.
DEFAULT_TILE_PX = 640
DEFAULT_OVERLAP_PX = 48
DEFAULT_NMS_IOU = 0.55
_ULTRALYTICS_IOU = 0.7
# At a tile boundary, a candidate below the threshold may be a fragment of an object above it.
_BOUNDARY_THRESHOLD_SCALE = 0.6
_MAX_TRACKED_SIZE_COUNT = 32
# With a GPU, several threads decode the next images. Each keeps up to four in memory.
_MAX_DECODER_COUNT = 4


class Predictor(Protocol):
    """The part of `Network` that `Detector` uses."""

    card: ModelCard
    max_input_size: int | None
    is_batched: bool

    def warm_up(self, width: int, height: int) -> None: ...

    def __call__(
        self, rgb: NDArray[Any], thresholds: ScoreThresholds, filter_candidates: CandidateFilter
    ) -> Candidates: ...


@dataclass(frozen=True)
class Settings:
    """Detection settings. None selects the default of the model or the image."""

    conf: float | None = None
    iou: float | None = None
    """If set, apply only plain non-maximum suppression, with this IoU threshold."""
    tile_px: int | None = None
    overlap_px: int | None = None
    gsd_m: float | Literal["native"] | None = None
    """The inference resolution in meters per pixel. For an image with no GSD, its assumed GSD."""
    image_gsd_m: float | None = None
    whole: bool = False
    bands: tuple[int, ...] | None = None
    white: float | None = None


@dataclass(frozen=True)
class _ImagePlan:
    """The resampled view of one image, and its tiles."""

    image_path: str
    view: ScaledView
    white_level: float
    tiles: list[Tile]


_Job = tuple[_ImagePlan, Sequence[Tile]] | Sample
_Result = tuple[_ImagePlan, Sequence[Tile], list[Candidates] | UavcvError] | Sample


class Detector:
    """A network and its settings. `uavcv.load_detector` creates one."""

    def __init__(self, network: Predictor, settings: Settings | None = None, jobs: int = 1) -> None:
        self.network, self.jobs = network, jobs
        card, settings = network.card, settings or Settings()
        if card.whole and not (settings.tile_px or settings.gsd_m or settings.image_gsd_m):
            settings = replace(settings, whole=True)
        self.settings = settings
        self.score_threshold = card.threshold if settings.conf is None else settings.conf
        self.plain_nms_iou = settings.iou
        if settings.iou is None and settings.whole and card.nms_iou is None:
            self.plain_nms_iou = _ULTRALYTICS_IOU
        default_tile_px = card.tile_px if settings.whole else max(card.tile_px, DEFAULT_TILE_PX)
        if "yolo12" in (card.architecture or ""):
            # Its attention gives large false boxes in windows much larger than its training crops.
            default_tile_px = min(default_tile_px, 2 * card.tile_px)
        self.tile_px = settings.tile_px or network.max_input_size or default_tile_px
        if network.max_input_size and self.tile_px > network.max_input_size:
            self.tile_px = network.max_input_size
            warn(f"windows are limited to {self.tile_px} px by this model; a YOLO .pt has no limit")
        self.overlap_px = settings.overlap_px or min(DEFAULT_OVERLAP_PX, self.tile_px // 4)
        if self.overlap_px > self.tile_px // 2:
            raise UsageError(f"--overlap is at most half the window, which is {self.tile_px} px")

    def run(
        self,
        image_paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        on_progress: ProgressCallback | None = None,
    ) -> Iterator[Sample]:
        """Lazily yield one sample per image, in input order. An unreadable image has an `error`.

        Args:
            image_paths: A path or an iterable of paths. A directory is searched recursively for
                images, and a video is sampled at one frame per second.
            on_progress: Receives an image's path, and its completed and total window counts.
        """
        if isinstance(image_paths, np.ndarray) and image_paths.ndim > 1:
            raise UsageError("image_paths: expected paths, got an array; for pixels, call predict")
        paths = [image_paths] if isinstance(image_paths, str | os.PathLike) else image_paths
        # `find_images` replaces "-" with its second argument, so "-" stays a file name.
        names = (os.fspath(path) for path in paths)
        sources = (source for name in names for source in find_images([name], [name]))
        return self.run_images((source.name for source in sources), on_progress)

    def predict(self, pixels: ArrayLike) -> Detections:
        """Detect objects in an array of any size, and return boxes in its pixel coordinates.

        Args:
            pixels: (height, width, 3) RGB, (height, width, 4) RGBA or (height, width) gray, as
                integers or floats. The value range is estimated as it is for a file. Masked, NaN
                and transparent pixels are nodata. The resolution is `gsd`, or else the model's.
        """
        from uavcv.imagery.array import ArrayImage  # Deferred: it loads Pillow.

        image = prepare_inference_image(
            self.network.card, ArrayImage(pixels), None, self.jobs, self.settings.white
        )
        plan = self._plan_tiles("pixels", image)
        results = map_ordered(partial(self._predict_tile, plan), plan.tiles, self._thread_count)
        return self._merge_results(plan, list(zip(plan.tiles, results, strict=True))).objects

    def run_images(
        self, image_paths: Iterable[str], on_progress: ProgressCallback | None = None
    ) -> Iterator[Sample]:
        """Like `run`, but yield exactly one sample per path, without expanding directories."""
        tile_results: list[tuple[Tile, Candidates]] = []
        errors: list[UavcvError] = []
        for result in map_ordered(self._run_job, self._iter_jobs(image_paths), self._thread_count):
            if isinstance(result, Sample):
                yield result
                continue
            plan, tile_batch, candidates = result
            if isinstance(candidates, UavcvError):
                errors += [candidates] * len(tile_batch)
            else:
                tile_results += zip(tile_batch, candidates, strict=True)
            if on_progress:
                on_progress(plan.image_path, len(tile_results) + len(errors), len(plan.tiles))
            if tile_batch[-1] is plan.tiles[-1]:
                plan.view.close()
                yield (
                    Sample.from_error(plan.image_path, errors[0])
                    if errors
                    else self._merge_results(plan, tile_results)
                )
                tile_results, errors = [], []

    @property
    def _thread_count(self) -> int:
        # A thread blocks while its window is in a batch, so a full batch needs that many more.
        return self.jobs + BATCH_SIZE * self.network.is_batched

    def _iter_jobs(self, image_paths: Iterable[str]) -> Iterator[_Job]:
        """Yield the tiles of all images as one stream, so that no thread idles between images."""
        first_sizes: dict[tuple[int, int], None] = {}
        plans: Iterable[_ImagePlan | Sample] = map(self._try_plan_image, image_paths)
        if self.network.is_batched:
            plans = map_ordered(
                self._try_plan_image, image_paths, min(self.jobs, _MAX_DECODER_COUNT)
            )
        for plan in plans:
            if isinstance(plan, Sample):
                yield plan
            else:
                if len(first_sizes) < _MAX_TRACKED_SIZE_COUNT:
                    first_sizes[plan.tiles[0].window.width, plan.tiles[0].window.height] = None
                register_worker_factory(
                    plan, self._plan_image, plan.image_path, plan.white_level, tuple(first_sizes)
                )
                yield from ((plan, tile_batch) for tile_batch in split_into_chunks(plan.tiles))

    def _try_plan_image(self, image_path: str) -> _ImagePlan | Sample:
        try:
            return self._plan_image(image_path)
        except UavcvError as error:
            return Sample.from_error(image_path, error)

    def _plan_image(
        self,
        image_path: str,
        white_level: float | None = None,
        previous_sizes: Sequence[tuple[int, int]] = (),
    ) -> _ImagePlan:
        """Open and tile an image. `previous_sizes` makes a worker compile the client's shapes."""
        card, bands = self.network.card, self.settings.bands
        image = open_inference_image(card, Path(image_path), bands, self.jobs, self.settings.white)
        return self._plan_tiles(image_path, image, white_level, previous_sizes)

    def _plan_tiles(
        self,
        image_path: str,
        image: Image,
        white_level: float | None = None,
        previous_sizes: Sequence[tuple[int, int]] = (),
    ) -> _ImagePlan:
        settings, card = self.settings, self.network.card
        white_level = white_level or settings.white or choose_white_level(card, image)
        if settings.whole:
            view = ScaledView.from_max_side(image, self.tile_px)
        elif not (settings.gsd_m or settings.image_gsd_m) and can_estimate_scale(card, image):
            scale = estimate_scale(image, card, partial(self._probe_window, white_level))
            view = ScaledView(image, (scale, scale))
        else:
            resolution = Resolution.from_image(
                image, card.gsd_m, settings.gsd_m, settings.image_gsd_m
            )
            view = ScaledView(image, resolution.compute_scale(image, card.scale))
        image_tiles = compute_tiles(
            view.width, view.height, self.tile_px, self.overlap_px, card.stride
        )
        for size in (*previous_sizes, (image_tiles[0].window.width, image_tiles[0].window.height)):
            self.network.warm_up(*size)
        # Decode now, or every tile's thread would block, and video frames would be out of order.
        if (len(image_tiles) > 1 or image.format == "video") and not is_distributed():
            view.preload()
        return _ImagePlan(image_path, view, white_level, image_tiles)

    def _probe_window(self, white_level: float, view: ScaledView, window: Window) -> Candidates:
        """Return the objects in one window, at the model's own threshold."""
        pixels = view.read(window)
        rgb = self._prepare_input(pixels, white_level, view.image.nodata)
        thresholds = ScoreThresholds(self.network.card.threshold)
        return self.network(rgb, thresholds, partial(self._filter_candidates, pixels))

    def _run_job(self, job: _Job) -> _Result:
        if isinstance(job, Sample):
            return job
        try:
            return *job, call_on_worker(self._predict_tiles, *job)
        except UavcvError as error:
            return *job, error

    def _predict_tiles(self, plan: _ImagePlan, tile_batch: Sequence[Tile]) -> list[Candidates]:
        return [self._predict_tile(plan, tile) for tile in tile_batch]

    def _predict_tile(self, plan: _ImagePlan, tile: Tile) -> Candidates:
        window = tile.window
        if plan.view.is_sparse_window(window) or (pixels := plan.view.read(window)).is_empty:
            return Candidates.concatenate([])
        threshold_scale = _BOUNDARY_THRESHOLD_SCALE if len(plan.tiles) > 1 else 1
        thresholds = ScoreThresholds(
            self.score_threshold, min_peak_score=threshold_scale * self.score_threshold
        )
        rgb = self._prepare_input(pixels, plan.white_level, plan.view.image.nodata)
        candidates = self.network(rgb, thresholds, partial(self._filter_candidates, pixels))
        if (corners := candidates.corners) is not None:
            visible = clip_polygons(to_quadrilaterals(corners), (0, 0, window.width, window.height))
            candidates = candidates._replace(polygons=visible, corners=corners + window[:2])
            candidates = candidates.select(shapely.area(visible) > 0)
        if candidates.polygons is not None:
            candidates = (
                candidates
                if self.plain_nms_iou
                else drop_contained(candidates, self.network.card.threshold)
            )
            translated_polygons = shapely.transform(
                candidates.polygons, lambda points: points + window[:2]
            )
            candidates = candidates._replace(polygons=translated_polygons)
        return candidates._replace(boxes=candidates.boxes + window[:2] * 2)

    def _prepare_input(
        self, pixels: Pixels, white_level: float, nodata: float | None
    ) -> NDArray[Any]:
        normalization = self.network.card.normalization
        fits_uint8 = pixels.rgb.dtype == np.uint8 and white_level == 255 and not normalization
        if self.network.is_batched and fits_uint8:
            return to_uint8_image(pixels, nodata)
        return to_float_image(pixels, white_level, nodata, normalization)

    def _filter_candidates(self, pixels: Pixels, candidates: Candidates) -> Candidates:
        card = self.network.card
        candidates = candidates._replace(
            boxes=clip_boxes(candidates.boxes, (0, 0, *pixels.rgb.shape[1::-1]))
        )
        candidates = candidates.select(get_box_sizes(candidates.boxes).min(axis=1) >= 0.5)
        if self.plain_nms_iou is not None:
            candidates = apply_nms(candidates, self.plain_nms_iou)
        elif candidates.corners is not None:
            candidates = apply_nms(candidates, card.nms_iou or DEFAULT_NMS_IOU)
        elif candidates.mask_weights is not None:
            # Boxes of diagonal neighbors overlap, unlike polygons.
            candidates = apply_nms(candidates, card.nms_iou or _ULTRALYTICS_IOU)
        else:
            candidates = drop_contained(
                apply_nms(candidates, card.nms_iou or DEFAULT_NMS_IOU), card.threshold
            )
        return (
            candidates
            if pixels.valid_mask is None
            else candidates.select(has_valid_pixels(candidates.boxes, pixels.valid_mask))
        )

    def _merge_results(
        self, plan: _ImagePlan, tile_results: list[tuple[Tile, Candidates]]
    ) -> Sample:
        image, card = plan.view.image, self.network.card
        candidates = merge_tile_detections(tile_results, plan.view.width, plan.view.height)
        candidates = candidates.select(candidates.scores >= self.score_threshold)
        candidates = (
            candidates
            if self.plain_nms_iou
            else drop_cross_class_duplicates(candidates, card.threshold)
        )
        candidates = candidates.select(np.argsort(-candidates.scores, kind="stable"))
        candidates = _scale_to_image(candidates, plan.view)
        detections = Detections.from_arrays(
            candidates.boxes,
            np.array(card.classes, object)[candidates.class_ids],
            scores=candidates.scores.round(5),
            polygons=candidates.polygons,
            is_oriented=candidates.corners is not None,
        )
        sample = Sample.from_detections(
            plan.image_path, detections, (image.width, image.height), image.georef
        )
        return sample.with_metadata(
            classes=card.classes, threshold=card.threshold, cutoff=self.score_threshold
        )


def _scale_to_image(candidates: Candidates, view: ScaledView) -> Candidates:
    """Convert to the image's pixels. Oriented boxes are not clipped, so they stay rectangles."""
    if candidates.corners is not None:
        corners = (candidates.corners / view.scale[:2]).round(2) + 0.0
        return candidates._replace(
            boxes=get_corner_bounds(corners), polygons=to_quadrilaterals(corners)
        )
    if candidates.polygons is not None:
        shapes = shapely.transform(candidates.polygons, lambda points: points / view.scale[:2])
        shapes = snap_to_grid(clip_polygons(shapes, view.image.bounds), 0.01)
        candidates = candidates._replace(polygons=shapes).select(~shapely.is_empty(shapes))
    boxes = clip_boxes(candidates.boxes / view.scale, view.image.bounds)
    return candidates._replace(boxes=boxes.round(2))
