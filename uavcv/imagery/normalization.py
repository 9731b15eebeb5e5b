"""Normalization of stored values to the range 0 to 1, with one scale for the whole image."""

import numpy as np
from numpy.typing import NDArray

from uavcv.core.boxes import Array
from uavcv.core.model_card import Normalization
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.windows import Window, split_into_blocks, split_into_strips

NODATA_GRAY = 114 / 255
"""The network input value for nodata, which is also Ultralytics' padding value."""

_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
# The fraction of values that may exceed the white level, as hot pixels do. The loose fraction
# applies if the strict one would darken the image by at least the given ratio.
_STRICT_OUTLIER_FRACTION, _LOOSE_OUTLIER_FRACTION, _UNDEREXPOSURE_RATIO = 1e-5, 1e-3, 16
_REFLECTANCE_HEADROOM = 2.0


def estimate_white_level(image: Image) -> float:
    """Return the maximum of the smallest standard range that contains the image's values.

    That is 255 for 8 bits, 4095 for 12 bits stored in 16, and 1 for reflectance.
    """
    if image.metadata.white:
        return image.metadata.white
    if "palette" in image.band_names:
        return 255
    if image.dtype == np.uint8 or (image.bits and image.dtype.kind != "f"):
        return 2 ** (image.bits or 8) - 1
    white_levels = [2**depth - 1 for depth in _BIT_DEPTHS if depth <= 8 * image.dtype.itemsize]
    ceilings = [float(white_level) for white_level in white_levels]
    if image.dtype.kind == "f":
        white_levels = [1, *white_levels]
        ceilings = [_REFLECTANCE_HEADROOM, *ceilings]
    above_counts, saturated_count, nonzero_count = _count_values(image, ceilings)

    def find_lowest_level(counts: Array, max_fraction: float) -> int:
        return next(
            (
                level
                for level, count in zip(white_levels, counts, strict=True)
                if count <= max_fraction * nonzero_count
            ),
            white_levels[-1],
        )

    strict_level = find_lowest_level(above_counts, _STRICT_OUTLIER_FRACTION)
    loose_level = find_lowest_level(above_counts - saturated_count, _LOOSE_OUTLIER_FRACTION)
    return (
        loose_level
        if nonzero_count and strict_level >= _UNDEREXPOSURE_RATIO * loose_level
        else strict_level
    )


def _count_values(image: Image, ceilings: list[float]) -> tuple[Array, int, int]:
    """Count values above each ceiling, at the dtype's maximum, and nonzero but unsaturated."""
    above_counts, saturated_count, nonzero_count = np.zeros(len(ceilings), np.int64), 0, 0
    dtype_max = np.inf if image.dtype.kind == "f" else np.iinfo(image.dtype).max
    for window in list_data_windows(image):
        values = image.read(window).rgb
        peak = values.max()
        above_counts += np.array(
            [(values > ceiling).sum() if peak > ceiling else 0 for ceiling in ceilings]
        )
        window_saturated_count = int((values == dtype_max).sum()) if peak == dtype_max else 0
        saturated_count = saturated_count + window_saturated_count
        nonzero_count = nonzero_count + int(np.count_nonzero(values)) - window_saturated_count
        if (
            above_counts[-2:][0] - saturated_count
            > _LOOSE_OUTLIER_FRACTION * 3 * image.width * image.height
        ):
            break  # Only the widest range remains possible.
    return above_counts, saturated_count, nonzero_count


def list_data_windows(image: Image) -> list[Window]:
    """Return disjoint windows that cover all stored data, in the fastest order to read."""
    windows = (
        split_into_strips(image.bounds, 2**22)
        if image.is_striped
        else split_into_blocks(image.bounds, 2048)
    )
    return [window for window in windows if not image.is_sparse_window(window)]


def get_fill_value(normalization: Normalization | None) -> float | tuple[float, ...]:
    return normalization.mean if normalization else NODATA_GRAY


def to_float_image(
    pixels: Pixels,
    white_level: float,
    nodata: float | None = None,
    normalization: Normalization | None = None,
) -> NDArray[np.float32]:
    """Scale RGB to float32 from 0 to 1, filling nodata with gray or `normalization`'s mean.

    An 8-bit `nodata` value is not replaced, since bright sand also reaches `nodata=255`.
    """
    rgb = np.multiply(pixels.rgb, np.float32(1 / white_level), dtype=np.float32)
    is_8_bit = pixels.rgb.dtype == np.uint8
    if not (is_8_bit and white_level == 255):
        rgb.clip(0, 1, out=rgb)
    if pixels.valid_mask is not None and not (is_8_bit and nodata is not None):
        rgb[~pixels.valid_mask] = get_fill_value(normalization)
    return rgb
