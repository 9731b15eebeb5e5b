"""Fitting of a `LookupClassifier` to labeled cells.

The tables form an additive model, fitted by boosting: each table in turn takes a Newton step on the
cross-entropy, smoothed over neighboring bins so that it generalizes to unseen values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from uavcv.core.boxes import Array, FloatArray, IndexArray
from uavcv.core.errors import UavcvError
from uavcv.labels.class_map import IGNORE_INDEX
from uavcv.labels.mask import compute_histogram
from uavcv.landcover.features import CELL_PX, compute_features, pad_to_cells
from uavcv.landcover.lookup import (
    COLOR_TABLE_SHAPE,
    SCORE_UNIT,
    LookupClassifier,
    compute_flat_indices,
)

TABLE_NAMES = (
    "light x warmth x green",
    "light x grain 12",
    "line 20 x line 52",
    "edges 36 x grain 60",
    "light 52 x grain 60",
    "warmth 20 x green 20",
    "warmth 52 x green 52",
    "contrast x light 20",
    "peak x pit",
)
_BINS, _BLUR_BINS = 24, 2.0
_BOOSTING_ROUNDS, _LEARNING_RATE = 4, 0.8
# L2 regularization of the Newton step, by a table's number of features.
_REGULARIZATION = {2: 5e-4, 3: 1e-4}
# 0 would favor accuracy and neglect rare classes; 1 would over-predict them.
_CLASS_WEIGHT_EXPONENT = 0.6
# A pixel's color counts only beyond these log-odds. Weaker evidence would add speckle noise.
_COLOR_LOG_ODDS_MARGIN = 2.5


@dataclass(frozen=True)
class CellSamples:
    """A weighted sample of labeled cells."""

    features: dict[str, Array]
    classes: IndexArray
    weights: FloatArray
    """The number of cells that each sample represents."""

    @classmethod
    def from_image(
        cls, rgb: Array, classes: Array, max_per_class: int, rng: np.random.Generator
    ) -> Self:
        """Sample up to `max_per_class` cells of each class."""
        centers = np.s_[CELL_PX // 2 :: CELL_PX, CELL_PX // 2 :: CELL_PX]
        labels = pad_to_cells(classes)[centers].ravel()
        counts = compute_histogram(labels)
        members = (
            np.flatnonzero(labels == class_id) for class_id in np.flatnonzero(counts[:IGNORE_INDEX])
        )
        selected = [
            rng.choice(indices, min(max_per_class, len(indices)), replace=False)
            for indices in members
        ]
        rows = np.concatenate([np.empty(0, np.intp), *selected])
        features = {
            name: feature.ravel()[rows]
            for name, feature in compute_features(pad_to_cells(rgb)).items()
        }
        return cls(
            features,
            labels[rows].astype(np.intp),
            np.maximum(counts[labels[rows]] / max_per_class, 1),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        features = {
            name: np.concatenate([part.features[name] for part in parts])
            for name in parts[0].features
        }
        classes = np.concatenate([part.classes for part in parts])
        return cls(features, classes, np.concatenate([part.weights for part in parts]))

    def sample_balanced(self, classes: Sequence[int], count: int) -> Self:
        """Sample about `count` cells, equally many per class where there are enough."""
        rng, rows, weights = np.random.default_rng(0), [], []
        for class_id in classes:
            members = np.flatnonzero(self.classes == class_id)
            class_weights = self.weights[members]
            probabilities = np.minimum(
                1, class_weights / class_weights.sum() * count / len(classes)
            )
            is_selected = rng.random(len(members)) < probabilities
            rows.append(members[is_selected])
            weights.append(class_weights[is_selected] / probabilities[is_selected])
        kept = np.concatenate(rows)
        features = {name: feature[kept] for name, feature in self.features.items()}
        return type(self)(features, self.classes[kept], np.concatenate(weights))


def fit_lookup(
    cells: CellSamples, color_counts: Array, candidate_ids: list[int], cell_count: int
) -> LookupClassifier:
    """Fit the tables. `color_counts` has the pixel count of each class ID and quantized color."""
    cells = cells.sample_balanced(candidate_ids, cell_count)
    if not len(cells.classes):
        raise UavcvError(f"the labels are too small to train on; they need {CELL_PX} px per side")
    one_hot = (cells.classes == np.array(candidate_ids)[:, None]).astype(np.float32)
    weights = cells.weights * (
        np.maximum(one_hot @ cells.weights, 1) ** -_CLASS_WEIGHT_EXPONENT @ one_hot
    )
    weights = (weights / weights.sum()).astype(np.float32)
    bin_edges = {name: _compute_bin_edges(feature) for name, feature in cells.features.items()}
    bins = {
        name: np.searchsorted(bin_edges[name], feature, "right")
        for name, feature in cells.features.items()
    }
    tables = {
        name: np.zeros((len(one_hot), *[_BINS] * len(name.split(" x "))), "f4")
        for name in TABLE_NAMES
    }
    flat_indices = {
        name: compute_flat_indices(name, table.shape[1:], bins) for name, table in tables.items()
    }
    logits = np.zeros_like(one_hot)
    for name in TABLE_NAMES * _BOOSTING_ROUNDS:
        probabilities = np.exp(logits - logits.max(axis=0))
        probabilities /= probabilities.sum(axis=0)
        shape = tables[name].shape
        indices, bin_count = flat_indices[name], tables[name][0].size
        sums = (
            [np.bincount(indices, row, bin_count) for row in rows * weights]
            for rows in (one_hot - probabilities, probabilities * (1 - probabilities))
        )
        gradient, hessian = (_blur_tables(np.reshape(rows, shape), _BLUR_BINS) for rows in sums)
        step = (_LEARNING_RATE * gradient / (hessian + _REGULARIZATION[len(shape) - 1])).clip(-1, 1)
        tables[name] += step
        logits += step.reshape(len(step), -1).take(flat_indices[name], axis=1)
    scores = {
        name: np.rint(np.moveaxis(table, 0, -1) / SCORE_UNIT).astype(np.int8)
        for name, table in tables.items()
    }
    return LookupClassifier(
        bin_edges, scores, _compute_color_scores(color_counts[candidate_ids]), candidate_ids
    )


def _compute_bin_edges(values: Array) -> Array:
    """Blend uniform and quantile bin edges, so that bins are narrow where values are dense."""
    sorted_values = np.sort(values)
    low, high = sorted_values[[len(sorted_values) // 500, -1 - len(sorted_values) // 500]].astype(
        int
    )
    levels = np.arange(low, high + 1)
    fractions = np.searchsorted(sorted_values, levels) / len(sorted_values) + np.linspace(
        0, 1, len(levels)
    )
    return np.interp(np.arange(1, _BINS) * 2 / _BINS, fractions, levels).round().astype(np.int16)


def _blur_tables(tables: Array, sigma: float) -> Array:
    """Apply a Gaussian blur along every axis but the first."""
    tables = tables.astype(np.float32)
    for length in tables.shape[1:]:
        distances = np.subtract.outer(*[np.arange(length)] * 2) / sigma
        kernel = np.where(abs(distances) < 4, np.exp(-(distances**2) / 2), 0).astype(np.float32)
        tables = np.tensordot(tables, kernel / kernel.sum(axis=0), (1, 0))
    return tables


def _compute_color_scores(counts: Array) -> Array:
    """Score each class by its likelihood ratio to the best. A color rare in all is neutral."""
    likelihood = _blur_tables(
        (counts / counts.sum(axis=1, keepdims=True)).reshape(-1, *COLOR_TABLE_SHAPE), 0.7
    )
    likelihood += 1e-6
    log_ratio = np.log(likelihood / likelihood.max(axis=0))
    scores = 127 + 2 * np.minimum(0, _COLOR_LOG_ODDS_MARGIN + log_ratio) / SCORE_UNIT
    return np.moveaxis(np.rint(scores).clip(0), 0, -1).astype(np.uint8)
