"""Color and texture features of each 4 x 4 pixel cell and its neighborhood.

Features are integers, so they do not depend on the window in which a cell was read. They are
logarithms and ratios, which are less sensitive to shadows and exposure than raw values.
Saved models refer to features by name, so a changed feature needs a new name.
"""

import cv2
import numpy as np

from uavcv.core.boxes import Array

CELL_PX = 4
RADIUS_CELLS = 8
"""The radius of the features' receptive field."""

_FIXED_POINT_SCALE = 1024
_LOG_LEVEL = np.rint(_FIXED_POINT_SCALE * np.log(np.arange(256) + 8)).astype(np.int16)
_LOG_COUNT = np.rint(_FIXED_POINT_SCALE * np.log(np.arange(2**16) + 16)).astype(np.int16)
_OPPONENT_MATRIX = np.array([[1 / 4, 1 / 2, 1 / 4], [1, 0, -1], [-1 / 2, 1, -1 / 2]])
_COLOR_FEATURES = ("light", "warmth", "green")


def _apply_tent_filter(values: Array, size: int) -> Array:
    """Apply a box filter twice, which gives a tent filter of about twice `size`."""
    return cv2.blur(cv2.blur(values, (size, size)), (size, size))


def _downscale_by_half(values: Array) -> Array:
    return cv2.resize(values, None, None, 0.5, 0.5, cv2.INTER_AREA)


def _downscale_to_cells(values: Array) -> Array:
    """Downscale by 4. OpenCV is faster at halving twice."""
    return _downscale_by_half(_downscale_by_half(values))


def pad_to_cells(values: Array) -> Array:
    bottom, right = (-size % CELL_PX for size in values.shape[:2])
    if bottom or right:
        return cv2.copyMakeBorder(values, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
    return np.ascontiguousarray(values)


def compute_features(rgb: Array) -> dict[str, Array]:
    """Compute features of cell-aligned 8-bit RGB. A number in a name is a filter width in px."""
    color = cv2.transform(cv2.LUT(_downscale_to_cells(rgb), _LOG_LEVEL), _OPPONENT_MATRIX)
    features: dict[str, Array] = {}
    for suffix, values in (
        ("", color),
        (" 20", _apply_tent_filter(color, 3)),
        (" 52", _apply_tent_filter(color, 7)),
    ):
        features |= {
            name + suffix: plane
            for name, plane in zip(_COLOR_FEATURES, cv2.split(values), strict=True)
        }
    features["contrast"] = cv2.subtract(features["light"], features["light 52"])

    for name, operation in (("peak", cv2.MORPH_TOPHAT), ("pit", cv2.MORPH_BLACKHAT)):
        features[name] = cv2.morphologyEx(features["light"], operation, np.ones((7, 7), np.uint8))

    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    magnitude = cv2.convertScaleAbs(cv2.Laplacian(gray, cv2.CV_16S))
    laplacian = _downscale_to_cells(magnitude).astype(np.uint16) * 16
    grain = cv2.subtract(cv2.LUT(cv2.blur(laplacian, (3, 3)), _LOG_COUNT), features["light 20"])
    features |= {"grain 12": grain, "grain 60": _apply_tent_filter(grain, 7)}
    return features | _compute_coherence_features(gray)


def _compute_coherence_features(gray: Array) -> dict[str, Array]:
    """Compute the structure tensor's coherence, which measures how well nearby edges align."""
    gradient_x, gradient_y = cv2.spatialGradient(_downscale_by_half(gray))
    products = (
        cv2.multiply(a, b, scale=1 / 32)
        for a, b in ((gradient_x, gradient_x), (gradient_y, gradient_y), (gradient_x, gradient_y))
    )
    tensor = cv2.merge([_downscale_by_half(product) for product in products])

    def compute_coherence(values: Array) -> Array:
        xx, yy, xy = cv2.split(values.astype(np.float32))
        return (_FIXED_POINT_SCALE * np.sqrt((xx - yy) ** 2 + 4 * xy**2) / (xx + yy + 4)).astype(
            np.int16
        )

    cell_coherence = compute_coherence(tensor)
    fine, coarse = (compute_coherence(_apply_tent_filter(tensor, size)) for size in (3, 7))
    return {"edges 36": _apply_tent_filter(cell_coherence, 5), "line 20": fine, "line 52": coarse}
