"""Estimation of true class counts from detected counts, given a sample's confusion matrices.

With `rates[i, j]` the fraction of true class i that is detected as j, the detections that are not
false positives are expected to number `true_counts @ rates`. Solving that for `true_counts` does
not assume that the classes are as frequent as in the sample. Variances are by the delta method.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri, stdtrit

from uavcv.core.boxes import FloatArray

_BATCH_ELEMENTS = 2**18
# As the margin of a class's fraction crosses this range, `_predict_counts` replaces the solution.
_BLEND_MARGINS = (0.2, 0.4)
MIN_BLOCKS = 4
"""With fewer blocks, their variance is not estimated."""


@dataclass(frozen=True)
class ErrorModel:
    blocks: FloatArray
    """(blocks, classes + 1, classes + 1) confusion matrices of runs of images, background last."""
    is_same_site: bool = False
    """Whether the sample was drawn from the images whose counts are corrected."""

    @cached_property
    def _matrix(self) -> FloatArray:
        return self.blocks.sum(axis=0)

    @cached_property
    def _sizes(self) -> FloatArray:
        return _count_objects(self._matrix)

    @cached_property
    def _rates(self) -> FloatArray:
        return _split_outcomes(self._matrix) / self._sizes[:, None]

    @property
    def is_solvable(self) -> bool:
        matrix = self._matrix[:-1, :-1]
        return np.linalg.matrix_rank(matrix) == len(matrix)

    def estimate(self, counts: FloatArray, confidence: float) -> FloatArray:
        """Return (3, rows, 2 * classes + 1) estimates, lower bounds and upper bounds.

        The columns are each class's count, the total, and each class's fraction of the total.
        """
        batch_size = max(1, _BATCH_ELEMENTS // (len(self._sizes) * max(20, len(self._sizes))))
        unique_counts, rows = np.unique(counts, axis=0, return_inverse=True)
        batches = np.split(unique_counts, range(batch_size, len(unique_counts), batch_size))
        return np.hstack([self._estimate_batch(batch, confidence) for batch in batches])[:, rows]

    def _estimate_batch(self, counts: FloatArray, confidence: float) -> FloatArray:
        class_count = counts.shape[1]
        inverse = np.linalg.inv(self._rates[:class_count])
        solution = counts * (1 - self._rates[class_count:].diagonal()) @ inverse
        total = solution.sum(axis=1, keepdims=True).clip(0)
        fractions = solution.clip(0) / solution.clip(0).sum(axis=1, keepdims=True).clip(1e-9)
        estimates = np.hstack([fractions * total, total, fractions])
        # (rows, detected class, column): the derivative of each column by each detected count.
        total_gradient = inverse.sum(axis=1, keepdims=True)
        gradients = np.dstack(
            [
                np.tile(np.hstack([inverse, total_gradient]), (len(counts), 1, 1)),
                (inverse - total_gradient * fractions[:, None]) / total.clip(1)[:, None],
            ]
        )
        # A row without detections can still have missed objects, hence the pseudocount.
        weights = (np.hstack([estimates[:, :class_count], counts]) + 1) / self._sizes
        margins = self._compute_margins(weights, gradients, confidence)
        # With huge weights, the variance of the row's own objects vanishes.
        rate_margins = self._compute_margins(1e6 * weights, gradients, 0.95) / 1e6
        max_margins = rate_margins[:, class_count + 1 :].max(axis=1, keepdims=True)
        blend = np.interp(max_margins, _BLEND_MARGINS, (0, 1))
        blended = (1 - blend) * estimates[:, :class_count] + blend * self._predict_counts(counts)
        total = blended.sum(axis=1, keepdims=True)
        blended = np.hstack([blended, total, blended / total.clip(1e-9)])
        low, high = (
            np.minimum(estimates - margins, blended),
            np.maximum(estimates + margins, blended),
        )
        high[:, :class_count] = np.minimum(high[:, :class_count], high[:, [class_count]])
        maxima = np.repeat([np.inf, 1], [class_count + 1, class_count])
        return np.stack([blended, low, high]).clip(0, maxima)

    def _predict_counts(self, counts: FloatArray) -> FloatArray:
        """Apply the sample's true classes per detection: stable, but biased to its class mix."""
        detected = self._matrix[:, :-1].sum(axis=0)
        per_detection = self._matrix[:-1, :-1] / detected + self._matrix[:-1, -1:] / detected.sum()
        return counts @ per_detection.T

    def _compute_margins(
        self, weights: FloatArray, gradients: FloatArray, confidence: float
    ) -> FloatArray:
        """Combine the errors of the sample's rates, of the row's own objects, and of a new site."""
        quantile = (1 + confidence) / 2
        sample_variance = self._compute_multinomial_variance(weights**2, gradients)
        row_variance = self._compute_multinomial_variance(weights, gradients)
        margins = ndtri(quantile) * np.sqrt(sample_variance + row_variance)
        if (block_count := len(self.blocks)) < MIN_BLOCKS:
            return margins
        block_variance = self._compute_block_variance(weights, gradients)
        variance = block_variance + self._compute_block_variance(np.sqrt(weights), gradients)
        if not self.is_same_site:
            # Blocks differ by more than chance. At another site, that does not average out.
            variance += block_count * (block_variance - sample_variance).clip(0)
        return np.maximum(margins, stdtrit(block_count - 1, quantile) * np.sqrt(variance))

    def _compute_multinomial_variance(
        self, weights: FloatArray, gradients: FloatArray
    ) -> FloatArray:
        """Return the variance if objects are independent. No rate is taken to be exactly 0 or 1."""
        class_count = gradients.shape[1]
        pseudocounts = np.vstack(
            [np.full((class_count,) * 2, 1 / class_count), np.eye(class_count)]
        )
        rates = (_split_outcomes(self._matrix) + pseudocounts) / (self._sizes[:, None] + 2)
        variances = rates @ gradients**2 - (rates @ gradients) ** 2
        return np.einsum("rs,rsc->rc", weights * self._sizes, variances)

    def _compute_block_variance(self, weights: FloatArray, gradients: FloatArray) -> FloatArray:
        """Return the cluster-robust variance over the blocks, with the HC2 leverage correction."""
        sizes = _count_objects(self.blocks)[..., None]
        residuals = _split_outcomes(self.blocks) - sizes * self._rates
        residuals /= np.sqrt(1 - sizes / self._sizes[:, None]).clip(0.1)
        return ((np.tensordot(weights, residuals, (1, 1)) @ gradients) ** 2).sum(axis=1)


def _count_objects(matrices: FloatArray) -> FloatArray:
    """Return the size of each error source: each true class, then each detected class."""
    return np.concatenate([matrices.sum(axis=-1)[..., :-1], matrices.sum(axis=-2)[..., :-1]], -1)


def _split_outcomes(matrices: FloatArray) -> FloatArray:
    """Return a row for each error source: its matched detections, or its false positives."""
    false_positives = matrices[..., -1:, :-1] * np.eye(matrices.shape[-1] - 1)
    return np.concatenate([matrices[..., :-1, :-1], false_positives], -2)
