"""Keypoints with descriptors that are invariant to rotation and contrast.

A descriptor is the polar Fourier transform of a patch. Rotating the patch shifts the phase of each
coefficient and mirroring it conjugates them, so one matrix product describes every orientation.
"""

from functools import lru_cache
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from uavcv.core.boxes import Array, BoolArray

DESCRIPTOR_NORM = 127
_RADIUS_PX, _SCALES, _MIN_RESPONSE = 7, (1, 1.3, 1.7), 2
# The highest angular order at each radial frequency, which is in radians per pixel.
_MAX_ORDERS = {0.45: 2, 0.9: 4, 1.35: 5, 1.8: 6}
_FREQUENCIES, _ORDERS = np.array(
    [(frequency, order) for frequency, last in _MAX_ORDERS.items() for order in range(last + 1)],
    np.float32,
).T
_PATCH_SHAPE = (2 * _RADIUS_PX + 1,) * 2


def _build_basis() -> Array:
    """Return tapered Bessel harmonics on a patch, as columns of real and imaginary parts."""
    offsets = (np.argwhere(np.ones(_PATCH_SHAPE)) - _RADIUS_PX) @ [[1j], [1]]
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)[:, None, None]
    bessel = np.cos(_ORDERS * angles - _FREQUENCIES * abs(offsets) * np.sin(angles)).mean(axis=0)
    taper = np.maximum(1 - (abs(offsets) / (_RADIUS_PX + 1)) ** 4, 0)
    basis = taper * bessel * np.exp(1j * _ORDERS * np.angle(offsets))
    basis -= taper * basis.sum(axis=0) / taper.sum()
    # The amplitudes of natural images fall with frequency, so this weight equalizes them.
    return (basis * _FREQUENCIES / np.linalg.norm(basis, axis=0)).astype("c8").view("f4")


_BASIS = _build_basis()
_HYPERPLANES = np.random.default_rng(0).standard_normal((_BASIS.shape[1], 256), np.float32)


class Keypoints(NamedTuple):
    points: Array
    """Pixel coordinates, as x + iy."""
    angles: Array
    descriptors: Array
    """Rows of int8 pairs: the complex coefficients at `angles`, scaled to `DESCRIPTOR_NORM`."""

    @classmethod
    def from_gray(cls, gray: Array) -> Self:
        """Describe the strongest maxima of the determinant of the Hessian, at `_SCALES`."""
        if min(gray.shape) < _PATCH_SHAPE[0]:
            return cls(np.empty(0, "c8"), np.empty(0, "f4"), np.empty((0, _BASIS.shape[1]), "i1"))
        layout = _build_layout(*gray.shape)
        pyramid, values = np.zeros(layout.points.shape, np.float32), gray.astype(np.float32)
        for scale, slices in zip(_SCALES, layout.slices, strict=True):
            cv2.resize(values, None, pyramid[slices], 1 / scale, 1 / scale)
        blurred = cv2.GaussianBlur(pyramid, (5, 5), 1)
        response, yy, xy = (cv2.Sobel(blurred, -1, *order) for order in ((2, 0), (0, 2), (1, 1)))
        response *= yy
        response -= np.square(xy, out=xy)
        maxima = cv2.dilate(response, None, yy)
        peaks = np.flatnonzero(response >= cv2.max(maxima, layout.min_responses, maxima))
        peaks = peaks[np.argsort(-response.take(peaks))[: 2 * max(gray.shape)]]
        corners = np.divmod(peaks - _RADIUS_PX * (pyramid.shape[1] + 1), pyramid.shape[1])
        patches = sliding_window_view(pyramid, _PATCH_SHAPE)[corners]
        coefficients = patches.reshape(-1, len(_BASIS)) @ _BASIS
        coefficients *= DESCRIPTOR_NORM / np.sqrt(np.vecdot(coefficients, coefficients))[:, None]
        coefficients = coefficients.view("c8")
        angles = np.angle(coefficients[:, 1])
        phases = angles[:, None] * _ORDERS
        coefficients *= np.cos(phases) - 1j * np.sin(phases)
        return cls(layout.points.take(peaks), angles, coefficients.view("f4").round().astype("i1"))

    @property
    def is_flipped(self) -> BoolArray:
        """The handedness, which mirroring inverts."""
        return self.descriptors[:, 5] < 0

    def compute_hashes(self) -> Array:
        """Return (N, 32) bytes of the unflipped descriptors. Hamming distance estimates angle."""
        unflipped = self.descriptors.astype(np.float32)
        unflipped[self.is_flipped, 1::2] *= -1
        return np.packbits(unflipped @ _HYPERPLANES > 0, axis=1)


class _PyramidLayout(NamedTuple):
    """The levels of `_SCALES`, side by side in one array."""

    slices: list[tuple[slice, slice]]
    points: Array
    """Each element's position in the image."""
    min_responses: Array
    """Infinity where a patch would not be inside the image."""


@lru_cache(16)
def _build_layout(height: int, width: int) -> _PyramidLayout:
    slices, points, min_responses, left = [], [], [], 0
    for scale in _SCALES:
        # OpenCV rounds a level's size in the same way.
        level_height, level_width = round(height * (1 / scale)), round(width * (1 / scale))
        slices.append(np.s_[:level_height, left : (left := left + level_width)])
        rows, columns = (np.indices((height, level_width), np.float32) + 0.5) * scale - 0.5
        points.append(columns + 1j * rows)
        min_responses.append(np.full(rows.shape, np.inf, np.float32))
        inner = np.s_[_RADIUS_PX:-_RADIUS_PX]
        min_responses[-1][:level_height][inner, inner] = _MIN_RESPONSE
    return _PyramidLayout(slices, np.hstack(points), np.hstack(min_responses))
