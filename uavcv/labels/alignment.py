"""Alignment of labels drawn on another version of an image: a resized copy or a RAW's JPEG."""

import os
import re
from collections.abc import Iterable

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError, format_size
from uavcv.imagery.files import is_raw

Size = tuple[int, int]
ROBOFLOW_SUFFIX_PATTERN = r"(?:_(?:jpe?g|png|tiff?))?\.rf\.[0-9a-z]{16,}"
"""The suffix that Roboflow appends to an image's stem."""
_OVERHANG_FRACTION = 0.02


def compute_raw_transform(labeled_size: Size, raw_size: Size, image: str) -> FloatArray:
    """Return the 2 x 3 affine transform from `labeled_size` to `raw_size`.

    A resized copy is accepted. A size within 5% or another aspect ratio indicates a different
    sensor crop, and raises `UavcvError`.
    """
    scale = np.divide(raw_size, labeled_size)
    is_resized_copy = (
        abs(scale[0] - 1) > 0.05 and abs(raw_size[1] / scale[0] - labeled_size[1]) <= 1
    )
    if labeled_size != raw_size and not is_resized_copy:
        raw_size_text, labeled_size_text = map(format_size, (raw_size, labeled_size))
        raise UavcvError(
            f"{image}: is {raw_size_text},"
            f" but its labels were drawn on an image of {labeled_size_text};"
            " draw them on the output of uavcv colorspace --to srgb"
        )
    return np.eye(2, 3) * scale[:, None]


def compute_resize_transform(
    stated_size: Size, image_size: Size, boxes: FloatArray
) -> FloatArray | None:
    """Return the 2 x 3 affine transform from `stated_size` to `image_size`, or None.

    It is None if the aspect ratio differs by more than rounding, as after a crop, or if `boxes`
    exceed `stated_size`, which then is not the size that they were drawn at.
    """
    small, large = sorted((stated_size, image_size))
    expected_height = large[1] * small[0] / large[0]
    if abs(expected_height - small[1]) > 1 + small[1] / small[0]:
        return None
    if (boxes[:, 2:] > np.multiply(stated_size, 1 + _OVERHANG_FRACTION) + 1).any():
        return None
    return np.eye(2, 3) * np.divide(image_size, stated_size)[:, None]


def strip_roboflow_suffix(image: str) -> str:
    """Return the path that an image had before Roboflow renamed it.

    >>> strip_roboflow_suffix("train/DJI_0001_JPG.rf.0123456789abcdef0123456789abcdef.jpg")
    'train/DJI_0001.jpg'
    """
    return re.sub(rf"{ROBOFLOW_SUFFIX_PATTERN}(?=\.\w+$)", "", image, flags=re.IGNORECASE)


def deduplicate_raw_jpeg_pairs(paths: Iterable[str], prefer_raw: bool = False) -> list[str]:
    """Keep one file of each RAW+JPEG pair, which is a single image in a dataset."""
    paths = list(paths)
    if not any(map(is_raw, paths)):
        return paths
    stems = [os.path.splitext(path)[0].casefold() for path in paths]
    preferred_stems = {
        stem for stem, path in zip(stems, paths, strict=True) if is_raw(path) == prefer_raw
    }
    return [
        p
        for stem, p in zip(stems, paths, strict=True)
        if is_raw(p) == prefer_raw or stem not in preferred_stems
    ]
