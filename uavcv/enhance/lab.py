"""Conversion to and from CIE Lab, the working space of CLAHE and white balance.

An 8-bit sRGB image uses OpenCV's 8-bit Lab, as in the paper. Other images use floats on the same
scale: L from 0 to 255, and a and b around 128.
"""

import cv2
import numpy as np

from uavcv.imagery.color_spaces import SRGB
from uavcv.imagery.derived import DerivedImage, get_color_space
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.normalization import estimate_white_level
from uavcv.imagery.windows import Window

NEUTRAL = 128
_TO_SCALE = np.array([[2.55, 0, 0, 0], [0, 1, 0, NEUTRAL], [0, 0, 1, NEUTRAL]])
_FROM_SCALE = np.linalg.inv(np.vstack([_TO_SCALE, [0, 0, 0, 1]]))[:3]


class LabImage(DerivedImage):
    def __init__(self, source: Image) -> None:
        super().__init__(source)
        self.space, self.white = get_color_space(source), estimate_white_level(source)
        self.source_dtype = self.dtype
        is_8_bit_srgb = self.dtype == np.uint8 and self.space is SRGB and self.white == 255
        self.dtype = np.dtype(np.uint8 if is_8_bit_srgb else np.float32)

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        pixels = self.source.read(window)
        if self.dtype == np.uint8:
            return Pixels(cv2.cvtColor(pixels.rgb, cv2.COLOR_RGB2Lab), pixels.valid_mask)
        lab = cv2.cvtColor(self.space.decode(pixels.rgb, self.white), cv2.COLOR_LRGB2Lab)
        return Pixels(cv2.transform(lab, _TO_SCALE), pixels.valid_mask)


class RgbFromLabImage(DerivedImage):
    """A Lab image converted back to the color space and dtype of the source of `origin`."""

    def __init__(self, adjusted: Image, origin: LabImage) -> None:
        super().__init__(adjusted)
        self._origin, self.dtype = origin, origin.source_dtype

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        pixels = self.source.read(window)
        if pixels.rgb.dtype == np.uint8:
            return Pixels(cv2.cvtColor(pixels.rgb, cv2.COLOR_Lab2RGB), pixels.valid_mask)
        linear = cv2.cvtColor(cv2.transform(pixels.rgb, _FROM_SCALE), cv2.COLOR_Lab2LRGB)
        return Pixels(
            self._origin.space.encode(linear, self.dtype, self._origin.white), pixels.valid_mask
        )
