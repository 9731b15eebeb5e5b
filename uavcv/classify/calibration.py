"""Temperature scaling of a head's logits to calibrated probabilities."""

import numpy as np

from uavcv.core.boxes import FloatArray, IndexArray

_TEMPERATURES = np.geomspace(0.01, 100, 186)


def compute_probabilities(logits: FloatArray, temperature: float) -> FloatArray:
    exponentials = np.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def fit_temperature(logits: FloatArray, targets: IndexArray) -> float:
    """Return the temperature that best predicts top-1 correctness on held-out `logits`.

    As in Platt scaling, targets are smoothed: n correct predictions count as (n + 1) / (n + 2).
    """
    if not len(targets):
        return 1.0
    smoothed_correctness = np.where(logits.argmax(axis=1) == targets, len(targets) + 1, 1) / (
        len(targets) + 2
    )

    def compute_loss(temperature: float) -> float:
        confidence = compute_probabilities(logits, temperature).max(axis=1).clip(0, 1 - 1e-9)
        return -float(
            smoothed_correctness @ np.log(confidence)
            + (1 - smoothed_correctness) @ np.log1p(-confidence)
        )

    return float(min(_TEMPERATURES, key=compute_loss))
