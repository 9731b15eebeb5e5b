"""Contrast stretching of temperatures, raw counts and reflectance to the range of a photo."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from uavcv.core.boxes import Array
from uavcv.imagery.color_spaces import SRGB
from uavcv.imagery.derived import DerivedImage, to_color_space
from uavcv.imagery.files import open_image
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.normalization import estimate_white_level, list_data_windows
from uavcv.imagery.windows import Window

_SAMPLE_COUNT = 1280 * 1024  # All pixels of a thermal frame.
# A person is a few pixels of a thermal frame, whereas the highlights of a color image are glints.
_GRAY_PERCENTILES, _COLOR_PERCENTILES = (0.05, 99.99), (0.05, 99.9)
# A fire must not flatten the scene: the range ends this many 5-to-95% spans beyond that span.
_MAX_SPAN_COUNT = 8
# As fractions of the white level. Below these, an image is darker than a photo.
_MIN_HIGHLIGHT, _MIN_MEDIAN = 0.35, 0.2
_TARGET_MEDIAN, _MAX_GAMMA = 0.5, 2.2


def iterate_samples(image: Image, sample_count: int) -> Iterator[Array]:
    """Yield rows of RGB for each window with valid pixels, about `sample_count` rows in total."""
    step = max(1, math.isqrt(image.width * image.height // sample_count))
    for window in list_data_windows(image):
        # One grid for the whole image, so that strips and tiles give the same samples.
        grid = np.s_[-window.y0 % step :: step, -window.x0 % step :: step]
        pixels = image.read(window)
        rgb = pixels.rgb[grid]
        rows = rgb.reshape(-1, 3) if pixels.valid_mask is None else rgb[pixels.valid_mask[grid]]
        if len(rows):
            yield np.ascontiguousarray(rows)


class ValueRange(NamedTuple):
    """The stored values that span an image's content, excluding outliers."""

    low: float
    median: float
    high: float
    is_gray: bool

    @classmethod
    def from_image(cls, image: Image) -> Self | None:
        """Measure `image`. Return None if it is constant, 8-bit, or declares its own rendering."""
        metadata = image.metadata
        if image.dtype == np.uint8 or image.is_raw or metadata.color_space or metadata.classes:
            return None
        if "palette" in image.band_names or image.format == "video":
            return None
        if not (samples := list(iterate_samples(image, _SAMPLE_COUNT))):
            return None
        rgb = np.concatenate(samples)
        is_gray = bool((rgb[:, 1:] == rgb[:, :1]).all())
        values = _drop_fill_value(rgb[:, 0] if is_gray else rgb.ravel())
        outer = _GRAY_PERCENTILES if is_gray else _COLOR_PERCENTILES
        low, high, p5, median, p95 = np.percentile(values, (*outer, 5, 50, 95)).tolist()
        if margin := _MAX_SPAN_COUNT * (p95 - p5):
            low, high = max(low, p5 - margin), min(high, p95 + margin)
        if low == high:  # A few objects on a constant background.
            low, high = float(values.min()), float(values.max())
        return cls(low, median, high, is_gray) if low < high else None

    @property
    def has_large_offset(self) -> bool:
        """Whether it is one band that varies little beside its mean, as kelvin and counts do."""
        return self.is_gray and self.low > self.high / 2

    @property
    def gamma(self) -> float:
        """The encoding gamma that brightens linear reflectance toward a photo's median."""
        median = (self.median - self.low) / (self.high - self.low)
        if self.is_gray or not 0 < median < _TARGET_MEDIAN:
            return 1
        return min(_MAX_GAMMA, math.log(median, _TARGET_MEDIAN))


def _drop_fill_value(values: Array) -> Array:
    """Drop an undeclared nodata value, such as 0 or -9999: an extreme far from all the others."""
    for extreme in (values.min(), values.max()):
        if len(others := values[values != extreme]):
            low, high = float(others.min()), float(others.max())
            is_conventional = extreme in (0, 65535) or abs(float(extreme)) >= 9999
            if is_conventional and 0 < high - low < max(
                low - float(extreme), float(extreme) - high
            ):
                values = others
    return values


class ContrastStretch(DerivedImage):
    """An 8-bit rendering of `value_range`, like that of a camera's automatic gain control."""

    def __init__(self, source: Image, value_range: ValueRange) -> None:
        super().__init__(source)
        self.dtype, self.nodata, self._range = np.dtype(np.uint8), None, value_range
        self.metadata = replace(self.metadata, white=None)

    def _read_stored(self, window: Window, all_bands: bool) -> Pixels:
        pixels, (low, _, high, _) = self.source.read(window), self._range
        levels = ((pixels.rgb.astype(np.float32).clip(low, high) - low) / (high - low)).clip(0, 1)
        if (gamma := self._range.gamma) != 1:
            levels **= 1 / gamma
        return Pixels(np.rint(levels * 255).astype(np.uint8), pixels.valid_mask)


def stretch_contrast(image: Image, check_median: bool = True) -> Image:
    """Stretch `image` if it has one band of measurements or is much darker than a photo.

    Without `check_median`, a color image with highlights near its white level is not stretched.
    """
    if not (value_range := ValueRange.from_image(image)):
        return image
    if not value_range.is_gray:
        white_level = estimate_white_level(image)
        has_dark_median = check_median and value_range.median < _MIN_MEDIAN * white_level
        if not has_dark_median and value_range.high >= _MIN_HIGHLIGHT * white_level:
            return image
    return ContrastStretch(image, value_range)


def open_display_image(
    path: Path, bands: tuple[int, ...] | None = None, white_level: float | None = None
) -> Image:
    """Open an image in sRGB, stretched if it needs that and `white_level` is not given."""
    image = open_image(path, bands)
    return to_color_space(image if white_level else stretch_contrast(image), SRGB)
