"""An image whose pixels are a NumPy array in memory."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from uavcv.core.errors import UsageError
from uavcv.imagery.exif import ImageTags
from uavcv.imagery.image import RGB, BandInfo, Image, Pixels
from uavcv.imagery.windows import Window

_BAND_NAMES_BY_COUNT = {1: ("gray",), 3: RGB, 4: (*RGB, "alpha")}


class ArrayImage(Image):
    """An (H, W) or (H, W, C) array. Masked, non-finite and transparent pixels are nodata."""

    format = "array"

    def __init__(self, pixels: ArrayLike) -> None:
        array = np.ma.asanyarray(pixels)
        if array.dtype.kind not in "uif":
            raise UsageError(f"pixels: has dtype {array.dtype}, expected integers or floats")
        self._array = array[..., None] if array.ndim == 2 else array
        if self._array.ndim != 3 or self._array.shape[2] not in (1, 3, 4) or not array.size:
            is_channels_first = array.ndim == 3 and array.size and len(array) in (1, 3, 4)
            hint = "; move the channels last with transpose(1, 2, 0)" if is_channels_first else ""
            raise UsageError(
                f"pixels: has shape {array.shape}, expected a non-empty (height, width) or"
                f" (height, width, channels) with 1, 3 or 4 channels{hint}"
            )
        height, width, channel_count = self._array.shape
        is_float = array.dtype.kind == "f"
        self.dtype = np.dtype(np.float32) if is_float else array.dtype.newbyteorder("=")
        self.band_names = _BAND_NAMES_BY_COUNT[channel_count]
        super().__init__(Path("pixels"), (width, height))

    @property
    def camera(self) -> None:
        return None

    @property
    def bands(self) -> BandInfo:
        return BandInfo(self.band_names)

    @property
    def tags(self) -> ImageTags:
        return ImageTags()

    def check_complete(self) -> None:
        return

    def _read_stored(self, window: Window, all_bands: bool) -> Pixels:
        region = self._array[window.get_slices(self.bounds)]
        values = np.array(region.data, self.dtype, order="C")
        # As in a raster, a nodata value in only some bands is saturation.
        valid_mask = np.isfinite(values).all(axis=2) & ~np.ma.getmaskarray(region).all(axis=2)
        if "alpha" in self.band_names:
            valid_mask &= values[..., 3] > 0
        if self.dtype != np.uint8:
            values[~valid_mask] = 0  # NaN or -9999 would spread when resampled.
        if not all_bands:
            values = values.repeat(3, axis=2) if values.shape[2] == 1 else values[..., :3]
        return Pixels(values, None if valid_mask.all() else valid_mask)
