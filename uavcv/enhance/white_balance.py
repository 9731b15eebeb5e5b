"""Gray-world white balance in Lab: the mean color cast is subtracted, scaled by lightness."""

import cv2
import numpy as np

from uavcv.core.boxes import Array
from uavcv.enhance.lab import NEUTRAL
from uavcv.imagery.derived import DerivedImage
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.windows import Window
from uavcv.imagery.writer import map_pixels


class WhiteBalancedImage(DerivedImage):
    """A Lab image with a' = a - (mean a - 128) * L / 255 * strength, and likewise for b."""

    def __init__(self, lab: Image, strength: float, jobs: int) -> None:
        super().__init__(lab)
        *sums, count = np.sum([sums for _, sums in map_pixels(lab, jobs, _sum_channels)], axis=0)
        cast = np.array(sums[1:3]) / count - NEUTRAL if count else np.zeros(2)
        self._matrix = np.eye(3)
        self._matrix[1:, 0] = -cast * strength / 255

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        pixels = self.source.read(window)
        return Pixels(cv2.transform(pixels.rgb, self._matrix), pixels.valid_mask)


def _sum_channels(lab: Pixels) -> Array:
    mask = None if lab.valid_mask is None else lab.valid_mask.astype(np.uint8)
    count = lab.rgb[..., 0].size if mask is None else np.count_nonzero(mask)
    return np.array([*cv2.mean(lab.rgb, mask)[:3], 1]) * count
