"""Approximation of a smooth mapping of a raster's pixels by a cubic polynomial."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from uavcv.core.boxes import FloatArray

_GRID = np.mgrid[-1:1:9j, -1:1:9j].reshape(2, -1)


class CubicMapping(NamedTuple):
    center: FloatArray
    """(2, 1): half the raster's size."""
    origin: FloatArray
    """The image of `center`."""
    coefficients: FloatArray

    @classmethod
    def fit(
        cls, function: Callable[[FloatArray], FloatArray], size: FloatArray, tolerance: float
    ) -> Self | None:
        """Fit `function` of (N, 2) pixels. Return None if an error exceeds `tolerance`."""
        center = size[:, None] / 2
        if not np.isfinite(values := function(((_GRID + 1) * center).T)).all():
            return None
        origin, terms = values[len(values) // 2], _compute_terms(*_GRID)
        coefficients = np.linalg.lstsq(terms, values - origin)[0]
        is_accurate = abs(terms @ coefficients + origin - values).max() <= tolerance
        return cls(center, origin, coefficients) if is_accurate else None

    def evaluate(self, pixels: FloatArray) -> FloatArray | None:
        """Map (..., 2) `pixels`. Return None if any is outside the raster."""
        points = np.divide(pixels.reshape(-1, 2).T, self.center, order="C") - 1
        if not abs(points).max(initial=0) <= 1:
            return None
        values = _compute_terms(*points) @ self.coefficients
        values.view(np.complex128)[:] += self.origin.view(np.complex128)  # A faster broadcast.
        return values.reshape(pixels.shape)


def _compute_terms(x: FloatArray, y: FloatArray) -> FloatArray:
    """Return the (N, 10) monomials, each computed from those of the degree below."""
    terms = np.empty((10, len(x)))
    terms[0] = 1
    for degree, start in enumerate((0, 1, 3), 1):
        lower = terms[start : (stop := start + degree)]
        np.multiply(lower, x, out=terms[stop : stop + degree])
        np.multiply(lower[-1], y, out=terms[stop + degree])
    return terms.T
