"""The rules for nodata pixels, which differ between reading, filtering and writing."""

import math
from typing import Any

import numpy as np

from uavcv.core.boxes import Array, BoolArray
from uavcv.imagery.image import Image


def compute_valid_masks(planes: list[Array], nodata: float | None) -> list[BoolArray]:
    """Return masks that are all true where a pixel of the bands `planes` is valid."""
    masks = [np.isfinite(plane) for plane in planes if plane.dtype.kind == "f"]
    if nodata is not None and not math.isnan(nodata):
        # A pixel is nodata only if all bands match; a single matching band is saturation.
        masks.append(np.logical_or.reduce([plane != plane.dtype.type(nodata) for plane in planes]))
    return masks


def fill_nodata(values: Array, valid_mask: BoolArray) -> Array:
    """Replace nodata with the nearest valid pixel, so that filters see no edge there."""
    import cv2  # Deferred: most callers do not need it.

    nodata_mask, label_type = (~valid_mask).astype(np.uint8), cv2.DIST_LABEL_PIXEL
    return values[valid_mask][
        cv2.distanceTransformWithLabels(nodata_mask, cv2.DIST_L2, 3, labelType=label_type)[1] - 1
    ]


def choose_nodata(original: Image, dtype: np.dtype[Any]) -> int | None:
    """Choose nodata for `dtype`: the maximum if it was, as saturated pixels match it, else 0."""
    if original.dtype.kind == "f":
        return 0
    if original.nodata is None:
        return None
    return int(np.iinfo(dtype).max) if original.nodata == np.iinfo(original.dtype).max else 0


def offset_from_nodata(values: Array, nodata: float) -> Array:
    """Change by 1 the integer pixels that equal `nodata`, so that they are read as valid."""
    equals_nodata = np.logical_and.reduce([plane == nodata for plane in np.moveaxis(values, 2, 0)])
    if equals_nodata.any():
        values = values.copy()
        values[equals_nodata] = nodata + (1 if nodata <= 0 else -1)
    return values
