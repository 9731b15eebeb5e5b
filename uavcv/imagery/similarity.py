"""Detection of whether two files show the same scene, as a photo and its enhanced copy do."""

from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError
from uavcv.imagery.files import open_image
from uavcv.imagery.view import ScaledView

_THUMBNAIL_PX = 64
_MIN_CORRELATION = 0.4


def _compute_descriptor(path: Path) -> Array:
    """Compute a thumbnail's local contrast, whose sign is invariant to tone curves."""
    with open_image(path) as image:
        view = ScaledView.from_max_side(image, min(4 * _THUMBNAIL_PX, max(image.bounds)))
        gray = np.nan_to_num(view.read(view.bounds).rgb.mean(axis=2, dtype=np.float32))
    gray = cv2.resize(gray, (_THUMBNAIL_PX,) * 2, interpolation=cv2.INTER_AREA)
    detail = gray - cv2.blur(gray, (7, 7))
    return np.sign(detail).ravel() * np.sqrt(np.abs(detail)).ravel()


def are_different_scenes(path_a: Path, path_b: Path) -> bool:
    """Return whether the images show different scenes, or False if either is unreadable."""
    with suppress(UavcvError, OSError):
        if not path_a.samefile(path_b):
            a, b = _compute_descriptor(path_a), _compute_descriptor(path_b)
            min_product = _MIN_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b)
            return bool(a.any() != b.any() or a @ b < min_product)
    return False
