"""Network input as uint8, which is a quarter of the size of float32 to transfer to a GPU."""

import numpy as np
from numpy.typing import NDArray

from uavcv.imagery.image import Pixels
from uavcv.imagery.normalization import NODATA_GRAY

UINT8_FILL_VALUE = round(255 * NODATA_GRAY)


def to_uint8_image(pixels: Pixels, nodata: float | None) -> NDArray[np.uint8]:
    """Return 255 times the `to_float_image` of uint8 `pixels`, as a view if possible."""
    if pixels.valid_mask is None or nodata is not None:
        return pixels.rgb
    return np.where(pixels.valid_mask[..., None], pixels.rgb, np.uint8(UINT8_FILL_VALUE))
