"""Stratified assignment: each part gets its fraction of the images and of every class."""

import numpy as np

from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.labels.dataset import Dataset

_ITERATIONS, _CANDIDATE_COUNT = 300, 400


def compute_sample_weights(dataset: Dataset) -> FloatArray:
    """Return one row per sample: its fraction of all images, all negatives and each class."""
    detections, count = dataset.objects, len(dataset.samples)
    class_ids, is_counted = detections.get_class_ids(dataset.classes), ~detections.ignore
    table = np.zeros((count, len(dataset.classes)))
    # Mask regions are weighted by area, not by count.
    amounts = detections.areas_px[is_counted] if dataset.format == "masks" else 1
    np.add.at(table, (dataset.image_indices[is_counted], class_ids[is_counted]), amounts)
    table = np.column_stack([np.ones(count), ~table.any(axis=1), table])
    table = table[:, table.any(axis=0)]
    return table / table.sum(axis=0)


def compute_imbalance(totals: FloatArray, fractions: FloatArray) -> FloatArray:
    """Return each part's deviation from its target fraction.

    The last axis of `totals` has the columns of `compute_sample_weights`. The image column weighs
    twice as much as all other columns combined.
    """
    importance = np.append(2 * max(totals.shape[-1] - 1, 1), np.ones(totals.shape[-1] - 1))
    return (totals - fractions[..., None]) ** 2 @ (importance / importance.sum()) / fractions


def assign_stratified(
    weights: FloatArray, fractions: FloatArray, rng: np.random.Generator, fill_empty: bool
) -> IndexArray:
    """Assign each row of `weights` to a part, greedily and then by local search.

    With `fill_empty`, no part stays empty while another has two or more rows.
    """
    parts = np.empty(len(weights), np.intp)
    totals = np.zeros((len(fractions), weights.shape[1]))
    # Assign large and rare rows first, so that later rows can compensate for them.
    for row in np.argsort(-weights.max(axis=1, initial=0) * rng.uniform(0.3, 1, len(weights))):
        parts[row] = (
            compute_imbalance(totals + weights[row], fractions)
            - compute_imbalance(totals, fractions)
        ).argmin()
        totals[parts[row]] += weights[row]
    for _ in range(_ITERATIONS if len(weights) else 0):
        # Half of the candidates move one row; the other half swap two rows.
        a, b = rng.integers(len(weights), size=(2, _CANDIDATE_COUNT))
        is_swap = rng.random(_CANDIDATE_COUNT) < 0.5
        source = parts[a]
        target = np.where(is_swap, parts[b], rng.integers(len(fractions), size=_CANDIDATE_COUNT))
        deltas = weights[a] - weights[b] * is_swap[:, None]
        current_costs = compute_imbalance(totals, fractions)
        new_costs = compute_imbalance(
            totals[source] - deltas, fractions[source]
        ) + compute_imbalance(totals[target] + deltas, fractions[target])
        gains = np.where(
            source != target, current_costs[source] + current_costs[target] - new_costs, 0
        )
        if gains[best := gains.argmax()] > 1e-12:
            totals[source[best]] -= deltas[best]
            totals[target[best]] += deltas[best]
            parts[a[best]] = target[best]
            if is_swap[best]:
                parts[b[best]] = source[best]
    for part in np.flatnonzero(totals[:, 0] < 1e-12) if fill_empty else ():
        movable_rows = np.flatnonzero(np.bincount(parts, minlength=len(fractions))[parts] > 1)
        if len(movable_rows):
            parts[movable_rows[weights[movable_rows, 0].argmin()]] = part
    return parts
