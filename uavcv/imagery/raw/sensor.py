"""A sensor's values as white-balanced camera RGB, in which 1 is where the sensor saturates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import cv2
import numpy as np

from uavcv.core.boxes import Array
from uavcv.imagery.color_spaces import COLOR_SPACES
from uavcv.imagery.raw.demosaic import HALO, demosaic_bayer
from uavcv.imagery.raw.lens import SensorGrid
from uavcv.imagery.resampling import ResampleAxis, resample_area
from uavcv.imagery.windows import Window


def get_color_matrix(raw: Any) -> Array | None:
    """Return the matrix from white-balanced camera RGB to linear sRGB, or None if unknown."""
    if raw.num_colors != 3:
        return None
    if raw.color_matrix[0, 0] > 0.125:
        return raw.color_matrix[:, :3].astype(float)
    to_camera = raw.rgb_xyz_matrix[:3] @ COLOR_SPACES["xyz"].matrix
    return (
        np.linalg.inv(to_camera / to_camera.sum(axis=1, keepdims=True)) if to_camera.any() else None
    )


def get_white_balance(raw: Any) -> list[float]:
    """Return as-shot or else daylight gains for LibRaw's four colors, scaled to a minimum of 1."""
    candidates = (raw.camera_whitebalance, raw.daylight_whitebalance, [1.0] * 4)
    red, green, blue, second_green = next(gains for gains in candidates if min(gains[:3]) > 0)
    gains = [red, green, blue, second_green or green]
    return [gain / min(gains) for gain in gains]


@dataclass(frozen=True)
class RgbFrame:
    """16-bit values with all colors at each pixel: a linear DNG's, or LibRaw's output."""

    values: Array
    balance: Array | None = None
    """The affine map from `values` to white-balanced RGB, unless they are that already."""

    @classmethod
    def from_linear_dng(cls, raw: Any, values: Array) -> Self:
        black_level = np.array(raw.black_level_per_channel[:3])
        gains = np.array(get_white_balance(raw)[:3]) * 65535 / (raw.white_level - black_level.min())
        scaling = np.eye(3, values.shape[2]) * gains[:, None]
        return cls(values, np.column_stack([scaling, -black_level * gains]))

    def read_levels(self, rows: slice, columns: slice) -> Array:
        """Return white-balanced RGB, which saturates at 65535."""
        values = self.values[rows, columns]
        return values if self.balance is None else cv2.transform(values, self.balance)

    def read_binned(self, window: Window, grid: SensorGrid) -> Array:
        (left, top), (x, y) = grid.origin, grid.step
        x_axis = ResampleAxis(left + window.x0 * x, x, window.width, grid.size[0])
        y_axis = ResampleAxis(top + window.y0 * y, y, window.height, grid.size[1])
        read_rows = partial(self.read_levels, columns=x_axis.source_slice)
        return resample_area(read_rows, y_axis, x_axis) * np.float32(1 / 65535)


@dataclass(frozen=True)
class Mosaic:
    values: Array
    pattern: Array
    """The color of each photosite in one period. The following fields have the same shape."""
    black_level: Array
    gain: Array
    clip_level: Array
    """The level at which values are clipped, so that saturated areas are white, not magenta."""

    @classmethod
    def from_libraw(cls, raw: Any, values: Array, corner: tuple[int, int]) -> Self:
        """Build a mosaic whose `values` start at `corner` (x, y) of LibRaw's raw image."""
        sites = np.roll(raw.raw_pattern, (-corner[1], -corner[0]), axis=(0, 1))
        black_level = np.array(raw.black_level_per_channel, np.float32)[sites]
        span = raw.white_level - black_level.min()
        gain = np.array(get_white_balance(raw), np.float32)[sites] / span
        # Some sensors declare a saturation level below their nominal white level.
        saturation = (min(raw.camera_white_level_per_channel or [0]) - black_level.min()) / span
        clip_level = np.ceil(black_level + (saturation if 0.5 < saturation < 1 else 1) / gain).clip(
            0, 65535
        )
        return cls(
            values, np.where(sites == 3, 1, sites), black_level, gain, clip_level.astype(np.uint16)
        )

    @property
    def period(self) -> int:
        return len(self.pattern)

    @property
    def is_bayer(self) -> bool:
        greens = self.pattern == 1
        return self.period == 2 and greens.sum() == 2 and greens[0, 0] == greens[1, 1]

    def read_binned(self, window: Window, grid: SensorGrid) -> Array:
        """Average the photosites under each pixel, which is exact and needs no demosaicing."""
        period = self.period
        left, top = grid.origin
        x, y = grid.step
        x_axis = ResampleAxis(left + window.x0 * x, x, window.width, grid.size[0], period)
        y_axis = ResampleAxis(top + window.y0 * y, y, window.height, grid.size[1], period)
        max_rows = max(block.weights.shape[1] for block in y_axis.blocks)
        limits = self._tile_pattern(
            self.clip_level, max_rows, x_axis.source_slice.stop - x_axis.source_slice.start
        )

        def read_rows(rows: slice) -> Array:
            return np.minimum(
                self.values[rows, x_axis.source_slice], limits[: rows.stop - rows.start]
            )

        sites = resample_area(read_rows, y_axis, x_axis).reshape(
            window.height, period, window.width, period
        )
        is_color = self.pattern[..., None] == np.arange(3)
        weights = (is_color / is_color.sum(axis=(0, 1)) * self.gain[..., None]).astype(np.float32)
        rgb = sum(sites[:, row] @ weights[row] for row in range(period))
        return np.subtract(rgb, np.tensordot(self.black_level, weights), out=rgb)  # type: ignore[arg-type]

    def read_demosaiced(
        self, window: Window, shading: Callable[[Window], Array] | None = None
    ) -> Array:
        """Demosaic a window of a Bayer mosaic at full size, after applying the `shading` gain."""
        even = Window(
            *(edge // 2 * 2 for edge in window[:2]), *(edge + edge % 2 for edge in window[2:])
        )
        padded = Window(even.x0 - HALO, even.y0 - HALO, even.x1 + HALO, even.y1 + HALO)
        outer = padded.clip_to(Window(0, 0, *self.values.shape[::-1]))
        margins = (
            outer.y0 - padded.y0,
            padded.y1 - outer.y1,
            outer.x0 - padded.x0,
            padded.x1 - outer.x1,
        )
        values = self.values[outer.y0 : outer.y1, outer.x0 : outer.x1]
        gains = shading and shading(outer)
        # Reflecting about the last photosite preserves the Bayer pattern.
        values = cv2.copyMakeBorder(values, *margins, cv2.BORDER_REFLECT_101)
        gains = (
            gains if gains is None else cv2.copyMakeBorder(gains, *margins, cv2.BORDER_REFLECT_101)
        )
        return self.interpolate_rgb(values, gains)[window.get_slices(even)]

    def interpolate_rgb(self, values: Array, gains: Array | None = None) -> Array:
        """Demosaic `values`, which span whole periods. The result excludes the halo."""
        planes = {}
        for site, color in np.ndenumerate(self.pattern):
            slices = np.s_[site[0] :: 2, site[1] :: 2]
            plane = values[slices].astype(np.float32)
            np.minimum(plane, self.clip_level[site], out=plane)
            plane -= self.black_level[site]
            plane *= self.gain[site]
            if gains is not None:
                plane *= gains[slices] if gains.ndim == 2 else gains[slices][..., color]
            planes[site[0], site[1]] = plane
        return demosaic_bayer(planes, self.pattern)

    def _tile_pattern(self, by_site: Array, rows: int, columns: int) -> Array:
        return np.tile(by_site, (-(-rows // self.period), -(-columns // self.period)))[
            :rows, :columns
        ]
