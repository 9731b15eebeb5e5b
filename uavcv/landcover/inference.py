"""Land cover inference on images of any size, to polygons or class rasters."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import shapely

from uavcv.core.boxes import Array
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, warn
from uavcv.core.jobs import ProgressCallback, call_on_worker, map_ordered, register_worker_factory
from uavcv.core.runtime import limit_opencv_threads
from uavcv.detect.preprocess import choose_white_level, open_inference_image
from uavcv.detect.scale import Resolution
from uavcv.imagery.derived import DerivedImage, get_color_space
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windowed_polygonize import MAX_VERTICES, polygonize_windows
from uavcv.imagery.windows import Window, split_into_strips
from uavcv.labels.class_map import regions_to_detections
from uavcv.labels.dataset import Sample, merge_sample_parts
from uavcv.labels.legend import to_hex
from uavcv.labels.mask import NODATA
from uavcv.landcover.areas import ClassAreas
from uavcv.landcover.class_rasters import save_class_raster
from uavcv.landcover.color_voting import VotingConfig
from uavcv.landcover.model import PAPER_PRESET, LandCoverModel, PixelClassifier
from uavcv.landcover.preprocess import ScaledImage

# An image above this size uses all cores, as does a single input.
_LARGE_IMAGE_PIXELS = 50_000_000
_MIN_STRIP_PIXELS = 2**18
_NODATA_KERNEL_PX = 15


@dataclass(frozen=True)
class InferenceConfig:
    """Inference options. None takes the value from the model or the image."""

    preset: str | None = None
    steps: VotingConfig = field(default_factory=VotingConfig)
    gsd_m: float | Literal["native"] | None = None
    image_gsd_m: float | None = None
    bands: tuple[int, ...] | None = None
    white: float | None = None


@dataclass(frozen=True)
class LandCoverPredictor:
    """A land cover predictor that threads may share, each with its own images."""

    model: LandCoverModel
    settings: InferenceConfig = field(default_factory=InferenceConfig)
    jobs: int = 1
    is_sequential: bool = False
    """Whether images arrive one at a time, so that each uses all `jobs`."""
    on_progress: ProgressCallback | None = None
    """The window-level progress callback for an image that uses all `jobs`."""

    def __post_init__(self) -> None:
        register_worker_factory(self, LandCoverPredictor, self.model, self.settings)

    @property
    def preset(self) -> str:
        return self.settings.preset or self.model.preset

    @cached_property
    def _method(self) -> PixelClassifier:
        return self.model.get_classifier(self.preset, self.settings.steps)

    @cached_property
    def _scores(self) -> dict[str, tuple[float, ...]]:
        """The `reliability` and `recall` of each class, with 0 where it could not be measured."""
        scores = {"reliability": self.model.reliability, "recall": self.model.recall}
        return {
            key: tuple(value or 0.0 for value in values[self.preset])
            for key, values in scores.items()
            if values
        }

    def open(self, image_path: str) -> Image:
        card = self.model.card
        image = origin = open_inference_image(
            card, Path(image_path), self.settings.bands, self.jobs, self.settings.white
        )
        while isinstance(origin, DerivedImage):
            origin = origin.source
        if origin.metadata.classes:
            raise UavcvError(f"{image_path}: is already a class raster")
        if not origin.is_raw and (source_space := get_color_space(origin).name) != card.color_space:
            warn(
                f"the table uses another color space, {card.color_space},"
                f" so images in {source_space} are converted to it"
            )
        return image

    def predict_regions(self, image_path: str) -> Sample:
        """Return each connected region as a detection, scored by its class's reliability."""
        return next(merge_sample_parts(self._iter_regions(image_path)))

    def predict_images(self, image_paths: Iterable[str]) -> Iterator[Sample]:
        """Yield the regions of each image in order, in one or more parts per image."""
        return chain.from_iterable(map_ordered(self._prefetch_regions, image_paths, self.jobs))

    def _prefetch_regions(self, image_path: str) -> Iterator[Sample]:
        """Return the regions in chunks, computed eagerly up to a vertex limit and then lazily."""
        parts, ready, vertex_count = self._iter_regions(image_path), [], 0
        for part in parts:
            ready.append(part)
            if (
                vertex_count := vertex_count + shapely.count_coordinates(part.objects.polygons)
            ) > MAX_VERTICES:
                break
        return chain(ready, parts)

    def _iter_regions(self, image_path: str) -> Iterator[Sample]:
        classes = self.model.card.classes
        metadata = {
            "classes": classes,
            "colors": {name: to_hex(color) for name, color in self.model.colors.items()},
            **{key: dict(zip(classes, row, strict=True)) for key, row in self._scores.items()},
        }
        try:
            with limit_opencv_threads(), self.open(image_path) as image:
                areas, georef = ClassAreas(classes, image.georef), image.georef
                parts = (
                    (window, values * (values != NODATA))
                    for window, values in areas.accumulate_windows(self._predict_windows(image))
                )
                jobs = self.jobs if self._uses_all_jobs(image) else 1
                batches = polygonize_windows(parts, image.bounds, jobs)
                convert = partial(regions_to_detections, metadata=metadata)
                # On threads, fragments are merged while the caller serializes earlier regions.
                results = map_ordered(convert, batches, 1) if jobs > 1 else map(convert, batches)
                yield from (Sample(image_path, objects, georef=georef) for objects in results)
        except UavcvError as error:
            yield Sample.from_error(image_path, error)
        else:
            final_sample = Sample.from_detections(
                image_path, Detections.from_arrays(), (image.width, image.height), georef
            )
            yield final_sample.with_metadata(**metadata, areas=areas.to_dict())

    def save(self, image: Image, image_path: str, path: Path, suffix: str) -> dict[str, Any]:
        """Write a class raster, and return the area of each class."""
        parts, colors = self._predict_windows(image), self.model.colors
        with limit_opencv_threads():
            return save_class_raster(parts, image, image_path, colors, path, suffix, **self._scores)

    def _build_scene(self, image: Image, white: float | None = None) -> ScaledImage:
        settings, card = self.settings, self.model.card
        # The paper's method matches exact colors, which resampling would blend.
        requested_gsd = settings.gsd_m or ("native" if self.preset == PAPER_PRESET else None)
        resolution = Resolution.from_image(image, card.gsd_m, requested_gsd, settings.image_gsd_m)
        view = ScaledView(image, resolution.compute_scale(image))
        return ScaledImage(view, white or settings.white or choose_white_level(card, image))

    def _uses_all_jobs(self, image: Image) -> bool:
        return self.is_sequential or image.width * image.height > _LARGE_IMAGE_PIXELS

    def _predict_windows(self, image: Image) -> Iterator[tuple[Window, Array]]:
        scene, image_path = self._build_scene(image), str(image.path)
        white = scene.white
        register_worker_factory(scene, lambda: self._build_scene(self.open(image_path), white))
        windows = scene.blocks
        jobs = self.jobs if self._uses_all_jobs(image) else 1
        is_parallel = len(windows) > 1 and self._uses_all_jobs(image)

        def predict_window(window: Window) -> Array:
            return call_on_worker(self._run_window_job, scene, window, 1 if is_parallel else jobs)

        results = (
            map_ordered(predict_window, windows, self.jobs)
            if is_parallel
            else map(predict_window, windows)
        )
        for done, (window, values) in enumerate(zip(windows, results, strict=True), 1):
            yield window, values
            if is_parallel and self.on_progress:
                self.on_progress("", done, len(windows))

    def _run_window_job(self, scene: ScaledImage, window: Window, jobs: int) -> Array:
        with limit_opencv_threads():  # A cluster worker does not inherit the caller's limit.
            return self._classify_window(scene, window, jobs)

    def _classify_window(self, scene: ScaledImage, window: Window, jobs: int) -> Array:
        method, inner = self._method, scene.map_to_view(window)
        outer = inner.window.pad(method.halo, method.alignment).clip_to(scene.view.bounds)
        pixels = None if scene.view.is_sparse_window(inner.window) else scene.read(outer)
        if not pixels or (pixels.valid_mask is not None and not pixels.valid_mask.any()):
            return np.full((window.height, window.width), NODATA, np.uint8)
        classes = _classify_pixels(method, pixels, jobs)
        if pixels.valid_mask is not None:
            classes = np.where(pixels.valid_mask, classes, np.uint8(NODATA))
        if (
            scene.view.image.georef
            and self.preset != PAPER_PRESET
            and not self.model.has_black_class
        ):
            classes = _mask_black_nodata(classes, pixels.rgb)
        return inner.sample(classes, outer)


def _classify_pixels(method: PixelClassifier, pixels: Pixels, jobs: int) -> Array:
    """Classify one window, in up to `jobs` concurrent strips. The result is the same."""
    bounds = Window(0, 0, *pixels.rgb.shape[1::-1])
    strip_px = max(-(-bounds.height // jobs) * bounds.width, _MIN_STRIP_PIXELS)
    if len(strips := split_into_strips(bounds, strip_px)) == 1:
        return method(pixels.rgb, pixels.valid_mask)

    def classify_strip(strip: Window) -> Array:
        outer = strip.pad(method.halo, method.alignment).clip_to(bounds)
        part = pixels.crop(outer, bounds)
        return method(part.rgb, part.valid_mask)[strip.get_slices(outer)]

    return np.vstack(list(map_ordered(classify_strip, strips, jobs)))


def _mask_black_nodata(classes: Array, rgb: Array) -> Array:
    """Mask the undeclared black border of an orthomosaic, which would be classified as water."""
    if not (black := cv2.inRange(rgb, (0, 0, 0), (0, 0, 0))).any():
        return classes
    nodata_mask = cv2.morphologyEx(
        black, cv2.MORPH_OPEN, np.ones((_NODATA_KERNEL_PX,) * 2, np.uint8)
    )
    return np.where(cv2.min(nodata_mask, classes), np.uint8(NODATA), classes)
