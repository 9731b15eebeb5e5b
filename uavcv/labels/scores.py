"""The names that other software gives to an object's score."""

from collections.abc import Mapping
from typing import Any

SCORE_NAMES: tuple[str, ...] = (
    "score",
    "scores",
    "confidence",
    "conf",
    "confidence_score",
    "probability",
    "prob",
)
SCORE_NAMES += ("conf_score", "det_score", "detection_score", "detection_confidence")
SCORE_NAMES += ("pred_score", "pred_conf", "prediction_score")


def find_score_key(properties: Mapping[str, Any]) -> str | None:
    """Return the key of a score from 0 to 1. A surveyor's `confidence` may be a rating instead.

    >>> find_score_key({"Confidence": 0.5}), find_score_key({"confidence": "high"})
    ('Confidence', None)
    """
    for key, value in properties.items():
        if type(value) in (int, float) and 0 <= value <= 1 and key.lower() in SCORE_NAMES:
            return key
    return None
