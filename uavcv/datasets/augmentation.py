"""Offline augmentation of training images and their labels, at full bit depth.

The defaults follow the fallen-fruit paper: the original, plus one copy for each of five steps.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import cv2
import numpy as np
from msgspec import Meta

from uavcv.core.boxes import Array, FloatArray, get_box_centers, get_box_sizes
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, warn
from uavcv.core.forks import map_images
from uavcv.core.output_directory import ManifestEntry, OutputDirectory, compute_fingerprint
from uavcv.core.polygons import COORDINATE_DECIMALS
from uavcv.core.settings import Fraction
from uavcv.datasets.jobs import Job, JobResult
from uavcv.datasets.tiling import TileConfig
from uavcv.imagery.encoders import ImageEncoder, get_default_suffix
from uavcv.imagery.files import list_image_files, open_image
from uavcv.imagery.image import RGB, BandInfo, Image, Pixels
from uavcv.imagery.normalization import estimate_white_level
from uavcv.imagery.profile import RasterProfile
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.export import ExportItem

STEPS = ("rotate", "flip", "blur", "noise", "hsv")
MAX_IMAGE_PIXELS = 150_000_000
Rng = np.random.Generator


@dataclass(frozen=True)
class AugmentationLimits:
    """The magnitudes of the steps. The field names are the keys of `--set`."""

    angle: Annotated[float, Meta(ge=0, le=180)] = 45.0
    sigma: Annotated[float, Meta(ge=0, le=50)] = 1.5
    """The maximum Gaussian blur sigma, in pixels."""
    noise: Fraction = 0.02
    """The maximum fraction of pixels replaced by salt-and-pepper noise."""
    hue: Annotated[float, Meta(ge=0, le=180)] = 10.0
    """The maximum hue shift, in degrees. `saturation` and `value` are maximum relative changes."""
    saturation: Fraction = 0.4
    value: Fraction = 0.3
    min_visible: Fraction | None = None


@dataclass(frozen=True)
class Augmentation:
    times: int = 6
    """The number of output images per input, including the original."""
    steps: tuple[str, ...] = STEPS
    seed: int = 0
    round: bool = False
    """If True, rotate each box as its inscribed ellipse, which suits round objects."""
    limits: AugmentationLimits = AugmentationLimits()

    def adapt_to_dataset(self, dataset: Dataset) -> Self:
        """Keep every fragment of a mask, unless `min_visible` is set."""
        if dataset.format == "masks" and self.limits.min_visible is None:
            return replace(self, limits=replace(self.limits, min_visible=0.0))
        return self

    def build_affine(self, copy_index: int, width: int, height: int, rng: Rng) -> FloatArray | None:
        """Return a copy's (2, 3) affine matrix in pixel-corner coordinates, or None if identity."""
        step = self.steps[copy_index % len(self.steps)]
        cycle = copy_index // len(self.steps)
        # After the first cycle through the steps, copies are also mirrored to keep them distinct.
        x, y = [(1, 1), (-1, -1), (1, -1), (-1, 1)][cycle % 4]
        linear = np.diag([-x if step == "flip" else x, y]).astype(np.float64)
        if step == "rotate" or (step == "flip" and cycle > 2):
            angle = self.limits.angle * (rng.choice((-1, 1)) if cycle < 3 else rng.uniform(-1, 1))
            linear = cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2] @ linear
        center = np.array([width, height]) / 2
        if (linear == np.eye(2)).all():
            return None
        return np.column_stack([linear, center - linear @ center])

    def transform_labels(
        self, detections: Detections, matrix: FloatArray, image: Image
    ) -> Detections:
        transformed = detections.apply_affine(matrix)
        if self.round:
            axes = matrix[:, :2] * get_box_sizes(detections.boxes)[:, None, :] / 2
            half_sizes = np.hypot(axes[..., 0], axes[..., 1])
            centers = get_box_centers(transformed.boxes)
            boxes = np.hstack([centers - half_sizes, centers + half_sizes])
            transformed = transformed.with_geometry(
                boxes.round(COORDINATE_DECIMALS), transformed.polygons, ~transformed.has_polygon
            )
        # Clipping a rotated box as a polygon gives a tighter result than clipping its bounds.
        is_box = ~detections.has_polygon & ~detections.is_point
        is_rotated = is_box & (matrix[0, 1] != 0) & (not self.round)
        rotated_polygons = (
            replace(detections, polygons=detections.geometries).apply_affine(matrix).polygons
        )
        with_polygons = replace(
            transformed, polygons=np.where(is_rotated, rotated_polygons, transformed.polygons)
        )
        clipped, keep = TileConfig(min_visible=self.limits.min_visible).clip_visible(
            with_polygons, image.bounds, image.bounds
        )
        return replace(
            clipped, polygons=np.where(is_rotated, transformed.polygons, clipped.polygons)
        )[keep]

    def apply_photometric(
        self, step: str, values: Array, bands: BandInfo, white_value: float, rng: Rng
    ) -> Array:
        """Apply blur, noise or HSV jitter to `values`, which exclude the alpha band."""
        if step == "blur":
            sigma = rng.uniform(0.5, 1) * max(self.limits.sigma, 0.01)
            return cv2.GaussianBlur(values, (0, 0), sigma).reshape(values.shape)
        if step == "noise":
            count = round(rng.uniform(0.5, 1) * self.limits.noise * values[..., 0].size)
            indices = tuple(rng.integers(side, size=count) for side in values.shape[:2])
            extremes = np.array([0, white_value], np.float32)
            if bands.nodata in extremes:  # Noise must not be mistaken for nodata.
                extremes += (extremes == bands.nodata) * np.array([1, -1]) * white_value / 255
            values[indices] = rng.choice(extremes, count)[:, None]
        elif step == "hsv":
            # Each change is at least a third of its limit, so that a copy is never the original.
            limits = np.array(
                [self.limits.hue, self.limits.saturation, self.limits.value], np.float32
            )
            hue, saturation, value = limits * rng.choice((-1, 1), 3) * rng.uniform(1 / 3, 1, 3)
            values *= np.float32(1 + value)
            if bands.rgb_indices and max(bands.rgb_indices) < values.shape[2]:
                colors = _to_band_index(bands.rgb_indices)
                matrix = np.array([[1, 0, 0, hue % 360], [0, 1 + saturation, 0, 0], [0, 0, 1, 0]])
                hsv = cv2.transform(cv2.cvtColor(values[..., colors], cv2.COLOR_RGB2HSV), matrix)
                cv2.min(hsv, (np.inf, 1, np.inf, 0), hsv)  # The conversion wraps the hue.
                values[..., colors] = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
        return values


def select_training_split(dataset: Dataset, requested_split: str | None) -> str | None:
    """Return the split to augment, or None if the dataset has no splits."""
    if not dataset.splits and not requested_split:
        warn(f"{dataset.name}: has no splits, so every image is augmented; run uavcv split first")
        return None
    return next(
        (sample.split for sample in dataset.select_split(requested_split or "train").samples), None
    )


@dataclass(frozen=True)
class Augmenter:
    settings: Augmentation
    split: str | None
    output_directory: OutputDirectory
    get_output_path: Callable[[ExportItem], Path]
    jobs: int = 1

    def run(self, jobs: Iterable[Job]) -> Iterator[JobResult]:
        """Yield each image and, within `split`, its copies. Up-to-date files are not rewritten."""
        for result, entries in map_images(self._run_job, list(jobs), self.jobs):
            self.output_directory.add_entries(entries)
            yield result

    def _run_job(self, job: Job) -> tuple[JobResult, dict[str, ManifestEntry]]:
        """Also return the manifest entries of the copies, which a child process cannot add."""
        result = self._process_job(job)
        paths = (Path(str(item.sample.image)) for item in result.items[1:])
        return result, self.output_directory.get_entries(paths)

    def _process_job(self, job: Job) -> JobResult:
        if job.item.sample.split != self.split:
            return JobResult(job, [job.item])
        try:
            with open_image(Path(str(job.item.sample.image))) as image:
                if image.width * image.height > MAX_IMAGE_PIXELS:
                    limit = MAX_IMAGE_PIXELS // 10**6
                    raise UavcvError(f"{image.path}: is over {limit} MP; tile it first")
                fingerprint = compute_fingerprint(list_image_files(image.path), self.settings)
                source = _LazySource(image, fingerprint)
                copy_indices = range(self.settings.times - 1)
                return JobResult(
                    job,
                    [job.item, *(self._write_copy(job, source, index) for index in copy_indices)],
                )
        except UavcvError as error:
            return JobResult(job, error=error)

    def _write_copy(self, job: Job, source: _LazySource, copy_index: int) -> ExportItem:
        item = job.item
        settings, image = self.settings, source.image
        step = settings.steps[copy_index % len(settings.steps)]
        size = (image.width, image.height)
        name = f"{item.stem}_aug{copy_index + 1}_{step}{source.suffix}"
        rng = np.random.default_rng([settings.seed, *name.encode()])
        matrix = settings.build_affine(copy_index, *size, rng)
        detections = item.sample.objects
        if matrix is not None and len(detections):
            detections = settings.transform_labels(detections, matrix, image)
        path = self.get_output_path(ExportItem(replace(item.sample, objects=detections), name))

        def encode_copy() -> Iterator[Any]:
            pixels, profile = source.apply_step(settings, step, rng), source.profile
            if matrix is not None:
                pixels = _warp_pixels(pixels, matrix, profile.bands)
                profile = profile.apply_affine(matrix, *size)
            yield from ImageEncoder(source.suffix).encode(pixels, profile)

        self.output_directory.write_if_stale(path, source.fingerprint, encode_copy(), job.origin)
        sample = Sample.from_detections(path.as_posix(), detections, size, split=item.sample.split)
        return ExportItem(sample, name)


class _LazySource:
    """A source image that is decoded at most once, on first use."""

    def __init__(self, image: Image, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.image, self.profile = image, RasterProfile.from_cropped_image(image)
        self._is_palette = bool(image.bands.palette)
        if self._is_palette:
            self.profile = replace(self.profile, bands=BandInfo(RGB))
        self.suffix = get_default_suffix(image)

    @cached_property
    def _pixels(self) -> Pixels:
        return self.image.read(all_bands=not self._is_palette)

    @cached_property
    def _white_level(self) -> float:
        return estimate_white_level(self.image)

    def apply_step(self, settings: Augmentation, step: str, rng: Rng) -> Pixels:
        original = self._pixels.rgb
        valid_mask = self._pixels.valid_mask
        bands = self.profile.bands
        if step in ("rotate", "flip"):
            return self._pixels
        is_8_bit = original.dtype == np.uint8 and self._white_level == 255
        if is_8_bit and valid_mask is None and bands.alpha_index is None:
            values = original.copy() if step == "noise" else original.astype(np.float32)
            values = settings.apply_photometric(step, values, bands, self._white_level, rng)
            return Pixels(cv2.convertScaleAbs(values).reshape(original.shape))  # It also rounds.
        data_bands = _to_band_index(
            [band for band in range(original.shape[2]) if band != bands.alpha_index]
        )
        values = original[..., data_bands].astype(np.float32, order="C")
        if valid_mask is not None:
            # Filling keeps a blur from spreading nodata values into valid pixels.
            values[~valid_mask] = values[valid_mask].mean(axis=0) if valid_mask.any() else 0
        values = settings.apply_photometric(step, values, bands, self._white_level, rng)
        result = original.copy()
        if original.dtype.kind != "f":
            max_value = max(self._white_level, original.max())
            values = np.rint(
                values.clip(np.iinfo(original.dtype).min, max_value, out=values), out=values
            )
        result[..., data_bands] = values
        if valid_mask is not None:
            result[~valid_mask] = original[~valid_mask]
        return Pixels(result, valid_mask)


def _to_band_index(indices: Sequence[int]) -> slice | list[int]:
    """Return a slice where possible, because it copies much faster than a list index."""
    return slice(len(indices)) if list(indices) == [*range(len(indices))] else list(indices)


def _flip_array(array: Array, x_step: int, y_step: int) -> Array:
    if x_step < 0 and array.dtype == np.uint8:  # NumPy would copy each pixel separately.
        return cv2.flip(array, -1 if y_step < 0 else 1).reshape(array.shape)
    return array[::y_step, ::x_step]


def _warp_pixels(pixels: Pixels, matrix: FloatArray, bands: BandInfo) -> Pixels:
    if not matrix[0, 1]:
        return pixels.map(lambda array: _flip_array(array, int(matrix[0, 0]), int(matrix[1, 1])))
    original, size = pixels.rgb, pixels.rgb.shape[1::-1]
    # OpenCV uses pixel-center coordinates.
    centered = np.column_stack([matrix[:, :2], matrix[:, 2] + matrix[:, :2].sum(axis=1) / 2 - 0.5])
    mask = (
        np.ones(original.shape[:2], np.float32)
        if pixels.valid_mask is None
        else pixels.valid_mask.astype(np.float32)
    )
    valid_mask = cv2.warpAffine(mask, centered, size) > 0.999
    dtype = original.dtype if original.dtype.name in ("uint8", "uint16", "float32") else np.float64
    # OpenCV's vectorized interpolation takes one or three bands.
    group_count = 1 if original.shape[2] == 3 else original.shape[2]
    groups = np.split(np.nan_to_num(original), group_count, axis=2)
    values = np.dstack([cv2.warpAffine(np.asarray(g, dtype), centered, size) for g in groups])
    if dtype != original.dtype:
        values = (values if original.dtype.kind == "f" else values.round()).astype(original.dtype)
    fill_value = bands.get_fill_value(original.dtype)
    pixel_type = f"V{fill_value.nbytes}"  # Whole pixels are assigned several times as fast.
    values.view(pixel_type)[..., 0][~valid_mask] = fill_value.view(pixel_type)
    return Pixels(values, valid_mask)
