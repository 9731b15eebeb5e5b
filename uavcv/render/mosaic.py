"""A preview mosaic of georeferenced images. It is not an orthomosaic."""

from collections.abc import Callable
from typing import Self

import cv2
import numpy as np

from uavcv.core.boxes import Array, FloatArray
from uavcv.imagery.image import Pixels

MOSAIC_SIZE_PX = 4096
_BACKGROUND_COLOR = (236, 236, 232)


class Mosaic:
    """A north-up mosaic. Each pixel comes from the image whose center is nearest."""

    def __init__(self, origin_m: FloatArray, meters_per_px: float, size: tuple[int, int]) -> None:
        """Create an empty mosaic whose top left corner is `origin_m`."""
        self._origin, self.meters_per_px, (self.width, self.height) = origin_m, meters_per_px, size
        self.rgb = np.full((self.height, self.width, 3), _BACKGROUND_COLOR, np.uint8)
        self._min_distances = np.full((self.height, self.width), np.inf, np.float32)

    @classmethod
    def from_bounds(cls, bounds_m: FloatArray) -> Self:
        """Create a mosaic of `MOSAIC_SIZE_PX` on its longer side."""
        extent = np.maximum(bounds_m[2:] - bounds_m[:2], 1)
        meters_per_px = float(extent.max() / MOSAIC_SIZE_PX)
        width, height = np.ceil(extent / meters_per_px).astype(int).tolist()
        return cls(bounds_m[[0, 3]], meters_per_px, (width, height))

    @property
    def bounds_m(self) -> FloatArray:
        offsets = np.array([0, -self.height, self.width, 0]) * self.meters_per_px
        return np.tile(self._origin, 2) + offsets

    def to_rgba(self) -> Array:
        return np.dstack([self.rgb, np.isfinite(self._min_distances) * np.uint8(255)])

    def to_pixels(self, points_m: FloatArray) -> FloatArray:
        return (points_m - self._origin) * [1, -1] / self.meters_per_px

    def warp_image(
        self,
        read_thumbnail: Callable[[int], tuple[Pixels, FloatArray]],
        pixels: FloatArray,
        points_m: FloatArray,
    ) -> Callable[[], None]:
        """Warp an image by its control points, and return a function that pastes it.

        Warping is thread-safe, and pasting is not.
        """
        mosaic_points = self.to_pixels(points_m)
        x0, y0 = np.floor(mosaic_points.min(axis=0)).clip(0).astype(int).tolist()
        x1, y1 = (
            np.ceil(mosaic_points.max(axis=0))
            .clip(0, [self.width, self.height])
            .astype(int)
            .tolist()
        )
        thumbnail, scale = read_thumbnail(max(16, round(np.ptp(mosaic_points, axis=0).max())))
        matrix = cv2.findHomography(pixels * scale[:2] - 0.5, mosaic_points - [x0, y0] - 0.5)[0]
        if matrix is None or x1 <= x0 or y1 <= y0:
            return lambda: None
        size = (x1 - x0, y1 - y0)
        valid_mask = (
            np.ones(thumbnail.rgb.shape[:2])
            if thumbnail.valid_mask is None
            else thumbnail.valid_mask
        )
        rgb = cv2.warpPerspective(thumbnail.rgb, matrix, size, borderMode=cv2.BORDER_REPLICATE)
        is_covered = (
            cv2.warpPerspective(valid_mask.astype(np.uint8), matrix, size, flags=cv2.INTER_NEAREST)
            > 0
        )
        x, y = (
            np.arange(a, b, dtype="f4") - np.float32(c)
            for a, b, c in zip((x0, y0), (x1, y1), mosaic_points.mean(0), strict=True)
        )
        distances = x**2 + y[:, None] ** 2

        def paste_image() -> None:
            is_nearest = is_covered & (distances < self._min_distances[y0:y1, x0:x1])
            np.copyto(self._min_distances[y0:y1, x0:x1], distances, where=is_nearest)
            np.copyto(self.rgb[y0:y1, x0:x1], rgb, where=is_nearest[..., None])

        return paste_image
