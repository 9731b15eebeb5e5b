"""Estimates the scale of an image that records no ground resolution, from trial detections."""

from collections.abc import Callable

import numpy as np

from uavcv.core.boxes import compute_box_areas
from uavcv.core.errors import warn
from uavcv.core.model_card import ModelCard
from uavcv.imagery.image import Image
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window
from uavcv.models.decoding import Candidates

_SCALES = (1, 1 / 2, 1 / 4, 1 / 8)
_WINDOW_PX, _MIN_VIEW_PX = 640, 256
# In a smaller image, the trials would take about as long as the detection itself.
_MIN_PIXEL_COUNT = 4 * _WINDOW_PX**2
# Fewer objects are no evidence for a scale.
_MIN_OBJECT_COUNT = 5
# At a wrong scale, fragments or clusters of objects cover as much ground, but with lower scores.
_SCORE_EXPONENT = 3


def can_estimate_scale(card: ModelCard, image: Image) -> bool:
    is_large = image.width * image.height > _MIN_PIXEL_COUNT
    # A video's frames must share one scale, or its tracks would break.
    return bool(card.min_object_px) and is_large and not image.gsd_m and image.format != "video"


def estimate_scale(
    image: Image, card: ModelCard, predict: Callable[[ScaledView, Window], Candidates]
) -> float:
    """Return the scale, at most 1, at which confident objects cover most of a central window."""
    warn(
        "the scale of large images that record no ground resolution is estimated;"
        " if you know their resolution, pass --picture-gsd"
    )

    def measure_coverage(scale: float) -> float:
        view = ScaledView(image, (scale, scale))
        width, height = min(view.width, _WINDOW_PX), min(view.height, _WINDOW_PX)
        x, y = (view.width - width) // 2, (view.height - height) // 2
        candidates = predict(view, Window(x, y, x + width, y + height))
        areas = compute_box_areas(candidates.boxes)
        if len(areas) < _MIN_OBJECT_COUNT or np.median(areas) < (card.min_object_px or 0) ** 2:
            return 0
        return float(areas @ candidates.scores**_SCORE_EXPONENT) / (width * height)

    min_scale = min(1, _MIN_VIEW_PX / min(image.width, image.height))
    return max((scale for scale in _SCALES if scale >= min_scale), key=measure_coverage)
