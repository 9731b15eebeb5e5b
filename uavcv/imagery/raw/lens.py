"""Lens shading and distortion corrections on camera RGB, at any resolution."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import cv2
import numpy as np
from numpy.polynomial.polynomial import polyval

from uavcv.core.boxes import Array, FloatArray
from uavcv.imagery.windows import Window

_CELL_PX = 8
Size = tuple[int, int]


@dataclass(frozen=True)
class SensorGrid:
    """The positions of output pixels on a sensor of `size`, in sensor pixels."""

    origin: tuple[float, float]
    step: tuple[float, float]
    size: Size

    def get_centers(self, window: Window) -> tuple[FloatArray, FloatArray]:
        """Return the sensor coordinates of the window's column centers and row centers."""
        columns = np.arange(window.x0, window.x1) + 0.5
        rows = np.arange(window.y0, window.y1) + 0.5
        return self.origin[0] + columns * self.step[0], self.origin[1] + rows * self.step[1]

    @property
    def bounds(self) -> Window:
        """The window of all grid pixels on the sensor, including those outside the crop."""
        (x0, x1), (y0, y1) = (
            (-int(origin / step), round((length - origin) / step))
            for origin, step, length in zip(self.origin, self.step, self.size, strict=True)
        )
        return Window(x0, y0, x1, y1)


@dataclass(frozen=True)
class GainMap:
    gains: Array
    """Of shape (rows, columns, planes)."""
    spacing: Sequence[float]
    origin: Sequence[float]
    """`spacing` and `origin` are (y, x), as fractions of the sensor size."""
    area: Window
    bands: Sequence[int]
    pitch: Sequence[int]
    is_mosaic_stage: bool
    exponents: tuple[float, ...] | None = None
    """For a mosaic-stage map: the fraction of each color's photosites that it covers."""

    def convert_to_rgb(self, pattern: Array) -> GainMap:
        """Convert a mosaic-stage map for use after demosaicing, which smooth shading permits."""
        rows, columns = (
            (start + np.arange(len(pattern)) * pitch) % len(pattern)
            for start, pitch in zip((self.area.y0, self.area.x0), self.pitch, strict=True)
        )
        covered = pattern[np.ix_(np.unique(rows), np.unique(columns))]
        return replace(
            self,
            exponents=tuple(float((covered == c).sum() / (pattern == c).sum()) for c in range(3)),
        )

    def compute_gain(self, xs: FloatArray, ys: FloatArray, size: Size) -> Array:
        """Return (len(ys), len(xs), 3) gains, interpolated bilinearly by matrix products."""
        last = self.gains.shape[2] - 1
        planes = [self.gains[..., min(max(band - self.bands[0], 0), last)] for band in range(3)]
        exponents = self.exponents or [float(band in self.bands) for band in range(3)]
        excess_gains = np.stack(
            [plane**exponent - 1 for plane, exponent in zip(planes, exponents, strict=True)], axis=2
        )
        y_weights = self._compute_weights(ys, 0, size[1], self.area.y0, self.area.y1)
        x_weights = self._compute_weights(xs, 1, size[0], self.area.x0, self.area.x1)
        row_gains = (x_weights @ excess_gains[used := y_weights.any(axis=0)]).reshape(
            used.sum(), 3 * len(xs)
        )
        gains = y_weights[:, used] @ row_gains
        return np.add(gains, 1, out=gains).reshape(len(ys), len(xs), 3)

    def _compute_weights(
        self, positions: FloatArray, axis: int, length: int, start: int, stop: int
    ) -> Array:
        count = self.gains.shape[axis]
        index = ((positions / length - self.origin[axis]) / (self.spacing[axis] or 1)).clip(
            0, count - 1
        )
        pitch = self.pitch[axis]
        is_inside = (positions > start - pitch) & (positions < stop + pitch - 1) | (stop <= start)
        return (
            (1 - np.abs(index[:, None] - np.arange(count))).clip(0) * is_inside[:, None]
        ).astype("f4")


def _normalize_offsets(
    xs: FloatArray, ys: FloatArray, center: Sequence[float], size: Size
) -> tuple[Array, Array, float]:
    """Return offsets from `center` in units of its farthest corner's distance, and that unit."""
    x, y = np.multiply(center, size)
    unit = math.hypot(max(x, size[0] - x), max(y, size[1] - y))
    return ((xs - x) / unit).astype(np.float32), ((ys - y) / unit).astype(np.float32)[:, None], unit


@dataclass(frozen=True)
class Vignette:
    coefficients: Sequence[float]
    center: Sequence[float]

    def compute_gain(self, xs: FloatArray, ys: FloatArray, size: Size) -> Array:
        x, y, _ = _normalize_offsets(xs, ys, self.center, size)
        return polyval(x * x + y * y, np.array([1, *self.coefficients], np.float32))[..., None]


@dataclass(frozen=True)
class RectilinearWarp:
    coefficients: FloatArray
    """Four radial and two tangential coefficients, in one row for all colors or one per color."""
    center: Sequence[float]

    def read(self, source: Callable[[Window], Array], window: Window, grid: SensorGrid) -> Array:
        # Distortion is smooth, so it is computed on a coarse grid and interpolated.
        cell = max(1, min(_CELL_PX, int(min(np.divide(grid.size, grid.step))) // 500))
        cells = Window(
            *(edge // cell - 1 for edge in window[:2]), *(edge // cell + 2 for edge in window[2:])
        )
        coarse = replace(grid, step=(grid.step[0] * cell, grid.step[1] * cell))
        is_uniform = (self.coefficients == self.coefficients[0]).all()
        maps = np.stack(
            [
                self._compute_map(coefficients, *coarse.get_centers(cells), grid)
                for coefficients in self.coefficients[: 1 if is_uniform else 3]
            ]
        )
        edges = np.append(maps.min(axis=(0, 1, 2)) - 2, maps.max(axis=(0, 1, 2)) + 4)
        bounds = grid.bounds
        limits = (
            [*bounds[:2], bounds.x0 + 1, bounds.y0 + 1],
            [bounds.x1 - 1, bounds.y1 - 1, *bounds[2:]],
        )
        source_window = Window(*edges.clip(*limits).astype(int).tolist())
        slices = window.get_slices(Window(*(edge * cell for edge in cells)))
        warped = []
        for plane, positions in zip(
            [source(source_window)] if is_uniform else cv2.split(source(source_window)),
            maps,
            strict=True,
        ):
            dense_map = cv2.resize(
                (positions - source_window[:2]).astype(np.float32), None, fx=cell, fy=cell
            )[slices]
            warped.append(
                cv2.remap(plane, dense_map, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
            )
        return warped[0] if is_uniform else cv2.merge(warped)

    def _compute_map(
        self, coefficients: FloatArray, xs: FloatArray, ys: FloatArray, grid: SensorGrid
    ) -> FloatArray:
        """Return the distorted x, y of sensor positions `xs`, `ys`, in grid pixels."""
        *radial, t0, t1 = coefficients
        x, y, unit = _normalize_offsets(xs, ys, self.center, grid.size)
        factor = polyval(squared := x * x + y * y, radial)
        warped_x = factor * x + t0 * 2 * x * y + t1 * (squared + 2 * x * x)
        warped_y = factor * y + t1 * 2 * x * y + t0 * (squared + 2 * y * y)
        on_sensor = np.dstack([warped_x, warped_y]) * unit + np.multiply(self.center, grid.size)
        return (on_sensor - grid.origin) / grid.step - 0.5


Correction = GainMap | Vignette | RectilinearWarp


def compute_shading_gain(
    corrections: Sequence[Correction], size: Size, xs: FloatArray, ys: FloatArray
) -> Array:
    """Return the product of the gains of all `corrections` other than warps."""
    gains = [
        correction.compute_gain(xs, ys, size)
        for correction in corrections
        if not isinstance(correction, RectilinearWarp)
    ]
    return reduce(np.multiply, gains) if gains else np.ones(1, np.float32)
