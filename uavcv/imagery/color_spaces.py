"""Color spaces, converted to and from linear RGB with sRGB primaries, where white is 1.

A float image stores the color space's values directly. An integer image maps the space's `range`
onto its full range of levels, so that nothing is clipped and no level is unused.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.errors import UsageError

TransferFunction = Callable[[Array], Array]

_UINT16_MAX = 65535
# IEC 61966-2-1, for D65; and Bradford's cone responses.
_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_HEADROOM = 1.09  # White's Z is 1.089 and its S is 1.0895.


def _to_srgb(linear: Array) -> Array:
    return np.where(
        linear <= 0.0031308, 12.92 * linear, 1.055 * np.abs(linear) ** (1 / 2.4) - 0.055
    )


def _from_srgb(value: Array) -> Array:
    return np.where(value <= 0.04045, value / 12.92, (np.abs(value + 0.055) / 1.055) ** 2.4)


def _to_dlog(linear: Array) -> Array:
    """Apply the transfer function from DJI's D-Log white paper.

    >>> _to_dlog(np.array([0, 0.18, 1])).round(6).tolist()
    [0.0929, 0.398765, 0.584555]
    """
    curve = 0.256663 * np.log10(0.9892 * np.abs(linear) + 0.0108) + 0.584555
    return np.where(linear <= 0.0078, 6.025 * linear + 0.0929, curve)


def _from_dlog(value: Array) -> Array:
    curve = (10 ** ((value - 0.584555) / 0.256663) - 0.0108) / 0.9892
    return np.where(value <= 0.14, (value - 0.0929) / 6.025, curve)


@dataclass(frozen=True, eq=False)
class ColorSpace:
    name: str
    range: tuple[float, float] = (0.0, 1.0)
    curve: tuple[TransferFunction, TransferFunction] | None = None
    """The transfer function from linear RGB, and its inverse."""
    matrix: Any = None

    def encode(self, linear: Array, dtype: Any, white_level: float | None = None) -> Array:
        """Encode linear RGB. `white_level` stores the range's top (default: dtype maximum)."""
        output_dtype = np.dtype(dtype)
        transformed = linear if self.matrix is None else cv2.transform(linear, self.matrix)
        if output_dtype.kind == "f":
            values = self.curve[0](transformed) if self.curve else transformed
            return np.multiply(
                values, (white_level or self.range[1]) / self.range[1], dtype=output_dtype
            )
        max_value = white_level or np.iinfo(output_dtype).max
        # The LUT is indexed by 16-bit linear values, which OpenCV rounds and clips in one pass.
        gain = _UINT16_MAX if self.curve else _UINT16_MAX / self.range[1]
        levels = cv2.addWeighted(transformed, gain, transformed, 0, 0, dtype=cv2.CV_16U)
        if not self.curve and (output_dtype, max_value) == (np.uint16, _UINT16_MAX):
            return levels
        table = _build_encoding_lut(self, output_dtype, max_value)
        return cv2.LUT(levels, table) if output_dtype.itemsize < 4 else table[levels]

    def decode(self, values: Array, white_level: float) -> Array:
        """Decode to linear RGB. `white_level` is the stored value at the top of the range."""
        if values.dtype in (np.uint8, np.uint16):
            transformed = cv2.LUT(values, _build_decoding_lut(self, values.dtype, white_level))
        else:
            transformed = self._to_linear(
                values.astype(np.float32), white_level, values.dtype.kind == "f"
            )
        return (
            transformed
            if self.matrix is None
            else cv2.transform(transformed, np.linalg.inv(self.matrix))
        )

    def _to_linear(self, values: Array, white_level: float, is_float: bool) -> Array:
        low, high = (0, self.range[1]) if is_float else self.range
        scaled = low + values * ((high - low) / white_level)
        return self.curve[1](scaled) if self.curve else scaled


@cache
def _build_encoding_lut(space: ColorSpace, output_dtype: np.dtype[Any], max_value: float) -> Array:
    fractions, (low, high) = np.arange(_UINT16_MAX + 1) / _UINT16_MAX, space.range
    fractions = (space.curve[0](fractions) - low) / (high - low) if space.curve else fractions
    return np.rint(fractions.clip(0, 1) * max_value).astype(output_dtype)


@cache
def _build_decoding_lut(space: ColorSpace, dtype: np.dtype[Any], white_level: float) -> Array:
    levels = np.arange(np.iinfo(dtype).max + 1.0).clip(0, 2 * white_level)
    return space._to_linear(levels, white_level, is_float=False).astype(np.float32)


SRGB = ColorSpace("srgb", curve=(_to_srgb, _from_srgb))
LINEAR = ColorSpace("linear")
_LOG = (
    lambda linear: np.log(np.maximum(linear * _UINT16_MAX, 1)),
    lambda value: np.exp(value) / _UINT16_MAX,
)
COLOR_SPACES = {
    space.name: space
    for space in (
        SRGB,
        LINEAR,
        ColorSpace("log", (0, math.log(_UINT16_MAX)), _LOG),
        ColorSpace("xyz", (0, _HEADROOM), matrix=_XYZ),
        ColorSpace("lms", (0, _HEADROOM), matrix=_BRADFORD @ _XYZ),
        ColorSpace("dlog", (0.0929, 0.584555), (_to_dlog, _from_dlog)),
    )
}


def parse_color_space(name: str) -> ColorSpace:
    key = "".join(filter(str.isalnum, name.lower()))
    if key == "dlogm":
        raise UsageError(f"{name}: D-Log M is not D-Log, and DJI does not publish its curve")
    if (space := COLOR_SPACES.get(key) or COLOR_SPACES.get(key.removesuffix("rgb"))) is None:
        raise UsageError(f"{name}: is not a color space; choose from {', '.join(COLOR_SPACES)}")
    return space
