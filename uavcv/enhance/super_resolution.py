"""Tiled super-resolution with ESRGAN networks."""

import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError
from uavcv.imagery.color_spaces import SRGB
from uavcv.imagery.derived import DerivedImage, get_color_space
from uavcv.imagery.image import MAX_SIDE_PX, Image, Pixels
from uavcv.imagery.nodata import fill_nodata
from uavcv.imagery.normalization import estimate_white_level
from uavcv.imagery.windows import Window
from uavcv.models.upscaler import Upscaler

TILE_PX = 256
# The receptive field is much larger, but context beyond this changes a pixel by 1 or 2 levels.
HALO_PX = 16
_MAX_UNTILED_PX = 384


class UpscaledImage(DerivedImage):
    """An image upscaled in sRGB and converted back to the source's color space and bit depth."""

    def __init__(self, source: Image, upscaler: Upscaler) -> None:
        self._upscaler, factor = upscaler, upscaler.factor
        super().__init__(source, (source.width * factor, source.height * factor))
        if max(self.stored_size) > MAX_SIDE_PX:
            raise UavcvError(
                f"{source.path}: would be over {MAX_SIDE_PX:,} px on a side; tile it first"
            )
        self._space, self._white = get_color_space(source), estimate_white_level(source)
        self.block_px = factor * (
            TILE_PX if max(source.width, source.height) > _MAX_UNTILED_PX else _MAX_UNTILED_PX
        )

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        factor = self._upscaler.factor
        edges = np.add(np.floor_divide(window, factor), np.array([-1, -1, 1, 1]) * HALO_PX)
        input_window = Window(*edges.tolist()).clip_to(self.source.bounds)
        pixels = self.source.read(input_window)
        output_window = Window(*(edge * factor for edge in input_window))
        valid_mask = (
            None
            if pixels.valid_mask is None
            else pixels.valid_mask.repeat(factor, 0).repeat(factor, 1)
        )
        if valid_mask is not None and not valid_mask[window.get_slices(output_window)].any():
            return Pixels(np.zeros((*valid_mask.shape, 3), self.dtype), valid_mask).crop(
                window, output_window
            )
        result = self._upscaler(self._to_srgb(pixels))[window.get_slices(output_window)].clip(0, 1)
        return Pixels(
            self._from_srgb(result),
            None if valid_mask is None else valid_mask[window.get_slices(output_window)],
        )

    def _to_srgb(self, pixels: Pixels) -> Array:
        """Return float32 sRGB in [0, 1]."""
        if self._space is SRGB:
            srgb = np.multiply(pixels.rgb, 1 / self._white, dtype=np.float32)
        else:
            srgb = SRGB.encode(self._space.decode(pixels.rgb, self._white), np.float32)
        return (srgb if pixels.valid_mask is None else fill_nodata(srgb, pixels.valid_mask)).clip(
            0, 1
        )

    def _from_srgb(self, srgb: Array) -> Array:
        if self._space is not SRGB:
            return self._space.encode(SRGB.decode(srgb, 1), self.dtype, self._white)
        values = srgb * np.float32(self._white)
        return (values if self.dtype.kind == "f" else np.rint(values)).astype(self.dtype)
