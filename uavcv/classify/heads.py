"""Trained heads as plain arrays, which run without the libraries that fitted them.

Each maps rows of features to one logit per class.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.errors import UsageError


@dataclass(frozen=True)
class HeadSettings:
    """Hyperparameters of all heads. The defaults are the paper's, where it gives any."""

    shrinkage: float = 0.17
    c: float = 14.5
    trees: int = 50
    eta: float = 0.3
    rounds: int = 100
    depth: int = 6
    units: int = 1024
    dropout: float = 0.2
    epochs: int = 10
    lr: float = 0.001

    def __post_init__(self) -> None:
        if not (
            0 <= self.dropout < 1 and all(v > 0 for k, v in vars(self).items() if k != "dropout")
        ):
            raise UsageError("--set: dropout must be from 0 to under 1, and other values positive")
        if self.shrinkage > 1:
            raise UsageError(f"--set shrinkage: expected at most 1, got {self.shrinkage:g}")


@dataclass(frozen=True)
class OneVsOneVotes:
    """A support vector machine for each pair of classes, laid out as in libsvm."""

    duals: Array
    """Dual coefficients, of shape (class_count - 1, support vectors in class order)."""
    counts: Array
    """The number of support vectors of each class."""
    intercepts: Array

    def compute_logits(self, kernel: Array) -> Array:
        """Return each class's minimum pairwise margin. The class with most votes ranks first."""
        class_count = len(self.counts)
        first, second = np.triu_indices(len(self.counts), 1)
        ends = np.cumsum(self.counts)[:-1]
        parts = zip(np.split(kernel, ends, axis=1), np.split(self.duals, ends, axis=1), strict=True)
        sums = np.stack([values @ duals.T for values, duals in parts], axis=1)
        margins = np.full((len(kernel), class_count, class_count), np.inf)
        margins[:, first, second] = (
            sums[:, first, second - 1] + sums[:, second, first] + self.intercepts
        )
        margins[:, second, first] = -margins[:, first, second]
        logits = margins.min(axis=2)
        winners = (margins > 0).sum(axis=2).argmax(axis=1)
        logits[np.arange(len(logits)), winners] = logits.max(axis=1) + 1e-6
        return logits


def compute_rbf_kernel(
    products: Array, squared_norms: Array, other_squared_norms: Array, gamma: Array | float
) -> Array:
    """Compute the RBF kernel from two row sets' dot products and squared norms."""
    return np.exp(
        -gamma * (squared_norms[:, None] + other_squared_norms - 2 * products.astype(float)).clip(0)
    )


def compute_squared_norms(rows: Array) -> Array:
    return np.vecdot(rows, rows).astype(float)


@dataclass(frozen=True)
class SvmHead(OneVsOneVotes):
    vectors: Array
    gamma: Array

    @cached_property
    def _squared_norms(self) -> Array:
        return compute_squared_norms(self.vectors)

    def __call__(self, rows: Array) -> Array:
        products, norms = rows @ self.vectors.T, compute_squared_norms(rows)
        kernel = compute_rbf_kernel(products, norms, self._squared_norms, self.gamma)
        return self.compute_logits(kernel)


@dataclass(frozen=True)
class TreeEnsembleHead:
    """The concatenated nodes of all trees. A leaf is its own child."""

    roots: Array
    children: Array
    """(nodes, 2): the child for a feature at most the threshold, and for one above it."""
    features: Array
    thresholds: Array
    values: Array
    """Of shape (nodes, classes)."""
    are_shares: Array
    """Whether a forest's probabilities are averaged, or boosted logits are added."""

    def __call__(self, rows: Array) -> Array:
        nodes = np.tile(self.roots, (len(rows), 1))
        previous_nodes = np.empty(0, int)
        for _ in range(len(self.children)):
            if np.array_equal(nodes, previous_nodes):
                break
            is_above = np.take_along_axis(rows, self.features[nodes], 1) > self.thresholds[nodes]
            nodes, previous_nodes = self.children[nodes, is_above.view(np.uint8)], nodes
        sums = np.array([self.values[leaves].sum(axis=0, dtype=float) for leaves in nodes])
        return np.log((sums + 0.5) / len(self.roots)) if self.are_shares else sums


@dataclass(frozen=True)
class LinearHead:
    weights: Array
    biases: Array

    def __call__(self, rows: Array) -> Array:
        return rows @ self.weights.T + self.biases


@dataclass(frozen=True)
class MlpHead(LinearHead):
    hidden_weights: Array
    hidden_biases: Array

    def __call__(self, rows: Array) -> Array:
        return super().__call__((rows @ self.hidden_weights.T + self.hidden_biases).clip(0))


Head = SvmHead | TreeEnsembleHead | LinearHead
HEAD_TYPES: dict[str, type[Head]] = {
    "lda": LinearHead,
    "svm": SvmHead,
    "rf": TreeEnsembleHead,
    "xgboost": TreeEnsembleHead,
    "mlp": MlpHead,
    "finetune": LinearHead,
}
