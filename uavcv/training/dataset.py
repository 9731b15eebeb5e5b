"""Training images, with the same preprocessing that `detect` applies."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import cv2
import numpy as np
import shapely
from numpy.typing import DTypeLike, NDArray

from uavcv.core.boxes import (
    BoolArray,
    FloatArray,
    IndexArray,
    clip_boxes,
    compute_box_areas,
    get_box_centers,
)
from uavcv.core.jobs import map_ordered
from uavcv.core.model_card import Normalization
from uavcv.core.polygons import GeometryArray, repair_polygons
from uavcv.detect.preprocess import ImageSurvey, open_training_image
from uavcv.detect.scale import Resolution
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.normalization import NODATA_GRAY, to_float_image
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window, compute_tiles, split_into_blocks
from uavcv.labels.dataset import Sample
from uavcv.models.decoding import Float32Array
from uavcv.models.inputs import UINT8_FILL_VALUE, to_uint8_image

# Decoded images are cached up to this many bytes. Others are decoded again for each crop.
_MIN_CACHE_BYTES = 2**31
_SAMPLED_WINDOW_COUNT = 500
# Limits the normalization gain of an almost constant band.
_MIN_STD = 2**-14


@dataclass(frozen=True)
class TrainImage:
    path: Path
    bands: tuple[int, ...] | None
    scale: tuple[float, float] | int
    """Factors for x and y, or the size in pixels to which the longer side is resized."""
    bounds: Window
    white_level: float
    nodata: float | None
    boxes: FloatArray
    shapes: GeometryArray
    class_ids: IndexArray
    ignored_boxes: FloatArray
    pixels: Pixels | None
    is_8_bit: bool
    normalization: Normalization | None = None

    def read_pixels(self, window: Window) -> Pixels:
        if self.pixels:
            return self.pixels.crop(window, self.bounds)
        with open_training_image(self.path, self.bands) as image:
            return _make_view(image, self.scale).read(window)

    @property
    def fits_uint8(self) -> bool:
        """Whether uint8 holds the network's input without loss."""
        return self.is_8_bit and self.white_level == 255 and not self.normalization

    def read(self, window: Window, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Return RGB as the network's first layer takes it, with the ignored regions filled.

        With `dtype` uint8, which requires `fits_uint8`, the values are multiplied by 255. The
        result may be a view of the cached pixels.
        """
        rgb: NDArray[Any]
        fill_value: float
        if dtype == np.uint8:
            rgb, fill_value = (
                to_uint8_image(self.read_pixels(window), self.nodata),
                UINT8_FILL_VALUE,
            )
        else:
            rgb = to_float_image(
                self.read_pixels(window), self.white_level, self.nodata, self.normalization
            )
            fill_value = NODATA_GRAY
        if self.normalization:
            gain, offset = self.normalization.affine
            rgb = cv2.transform(rgb, np.column_stack([np.diag(gain), offset]))
        if len(self.ignored_boxes):
            rgb = rgb.copy()
            for x0, y0, x1, y1 in (
                clip_boxes(self.ignored_boxes, window).round().astype(int).tolist()
            ):
                rgb[Window(x0, y0, x1, y1).get_slices(window)] = fill_value
        return rgb

    def sample_pixels(self, max_window_count: int) -> Float32Array:
        """Return (pixel, RGB) in [0, 1], sampled evenly from the image's valid pixels."""
        windows, rows = split_into_blocks(self.bounds, 512), []
        for window in windows[:: math.ceil(len(windows) / max_window_count)]:
            pixels = self.read_pixels(window).map(lambda array: array[::5, ::5])
            rgb = to_float_image(pixels, self.white_level)
            rows.append(rgb.reshape(-1, 3) if pixels.valid_mask is None else rgb[pixels.valid_mask])
        return np.concatenate(rows)


@dataclass(frozen=True)
class TrainDataset:
    items: list[TrainImage]
    survey: ImageSurvey

    @classmethod
    def load(
        cls,
        samples: Sequence[Sample],
        classes: Sequence[str],
        gsd_m: float | Literal["native"] | None = None,
        bands: tuple[int, ...] | None = None,
        resize_px: int | None = None,
        jobs: int = 1,
        cache_bytes: int = 0,
        scale: float = 1,
    ) -> Self:
        """Read the images on `jobs` threads. `cache_bytes` raises the limit of the pixel cache."""
        paths = (Path(str(sample.image)) for sample in samples)
        survey = ImageSurvey.from_paths(paths, "native" if resize_px else gsd_m, bands)
        free_bytes, lock = max(_MIN_CACHE_BYTES, cache_bytes), threading.Lock()

        def reserve_cache(byte_count: int) -> bool:
            nonlocal free_bytes
            with lock:
                if is_reserved := byte_count <= free_bytes:
                    free_bytes -= byte_count
            return is_reserved

        def load_example(sample: Sample) -> TrainImage:
            return _load_train_image(
                sample, classes, survey, bands, resize_px, scale, reserve_cache
            )

        return cls(list(map_ordered(load_example, samples, jobs)), survey)

    def normalize(self, enabled: bool | None) -> Self:
        """Normalize by the dataset's mean and std. If `enabled` is None, skip 8-bit sRGB data."""
        is_8_bit_srgb = self.survey.rendering.color_space == "srgb" and all(
            e.is_8_bit for e in self.items
        )
        if not (not is_8_bit_srgb if enabled is None else enabled):
            return self
        sampled_items = self.items[:: math.ceil(len(self.items) / _SAMPLED_WINDOW_COUNT)]
        rows = np.concatenate(
            [
                item.sample_pixels(_SAMPLED_WINDOW_COUNT // len(sampled_items))
                for item in sampled_items
            ]
        )
        mean = rows.mean(0, np.float64)
        std = rows.std(0, np.float64).clip(_MIN_STD)
        normalization = Normalization(
            *(tuple(float(f"{v:.6g}") for v in item) for item in (mean, std))
        )
        return replace(
            self, items=[replace(item, normalization=normalization) for item in self.items]
        )

    @property
    def card_fields(self) -> dict[str, Any]:
        normalization = self.items[0].normalization
        return self.survey.card_fields | (normalization._asdict() if normalization else {})


def _make_view(image: Image, scale: tuple[float, float] | int) -> ScaledView:
    return (
        ScaledView.from_max_side(image, scale)
        if isinstance(scale, int)
        else ScaledView(image, scale)
    )


def _load_train_image(
    sample: Sample,
    classes: Sequence[str],
    survey: ImageSurvey,
    bands: tuple[int, ...] | None,
    resize_px: int | None,
    factor: float,
    reserve_cache: Callable[[int], bool],
) -> TrainImage:
    with open_training_image(Path(str(sample.image)), bands) as image:
        view = _make_view(
            image, scale := resize_px or Resolution(survey.gsd_m).compute_scale(image, factor)
        )
        is_cached = reserve_cache(view.width * view.height * 3 * image.dtype.itemsize)
        if not is_cached:  # Decode once, so that a corrupt image fails before training starts.
            for tile in compute_tiles(view.width, view.height, 2048):
                view.read(tile.window)
        boxes = clip_boxes(sample.objects.boxes * view.scale, view.bounds)
        ignore = sample.objects.ignore
        keep_mask = ~ignore & (compute_box_areas(boxes) > 0)
        return TrainImage(
            path=image.path,
            bands=bands,
            scale=scale,
            bounds=view.bounds,
            white_level=survey.get_white_level(image),
            nodata=image.nodata,
            boxes=boxes[keep_mask],
            shapes=shapely.transform(
                repair_polygons(sample.objects[keep_mask].geometries),
                lambda points: points * view.scale[:2],
            ),
            class_ids=sample.objects.get_class_ids(classes)[keep_mask],
            ignored_boxes=boxes[ignore & ~_contains_object_center(boxes, boxes[keep_mask], ignore)],
            pixels=view.read(view.bounds) if is_cached else None,
            is_8_bit=image.dtype == np.uint8,
        )


def _contains_object_center(
    boxes: FloatArray, object_boxes: FloatArray, candidate_mask: BoolArray
) -> BoolArray:
    """Flag the candidate boxes that contain an object's center, which must not be masked."""
    contains_center, points = np.zeros(len(boxes), bool), get_box_centers(object_boxes)
    for row in np.flatnonzero(candidate_mask):
        contains_center[row] = (
            ((points > boxes[row, :2]) & (points < boxes[row, 2:])).all(axis=1).any()
        )
    return contains_center
