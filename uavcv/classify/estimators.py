"""Estimators on rows of a feature table: LDA, and the plant-species paper's heads (section 3.5)."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from uavcv.classify.heads import (
    Head,
    HeadSettings,
    LinearHead,
    OneVsOneVotes,
    SvmHead,
    TreeEnsembleHead,
    compute_rbf_kernel,
    compute_squared_norms,
)
from uavcv.core.boxes import Array, BoolArray, IndexArray
from uavcv.core.errors import UavcvError

MAX_SVM_EXAMPLES = 20_000


@dataclass(frozen=True)
class Estimator:
    """A head's training procedure. The rows passed to `fit` must include every class."""

    head_type: str
    features: Array
    targets: IndexArray
    settings: HeadSettings
    seed: int = 0
    jobs: int = 1

    def fit(self, rows: BoolArray) -> Head:
        fit_functions: dict[str, Callable[[BoolArray], Head]] = {
            "lda": self._fit_lda,
            "svm": self._fit_svm,
            "rf": self._fit_forest,
            "xgboost": self._fit_xgboost,
            "mlp": self._fit_mlp,
        }
        return fit_functions[self.head_type](rows)

    def predict_fold(self, train_mask: BoolArray, test_mask: BoolArray) -> Array:
        """Fit on the rows in `train_mask` and return the logits of those in `test_mask`."""
        if self.head_type != "svm":
            return self.fit(train_mask)(self.features[test_mask])
        votes, support = self._fit_votes(train_mask)
        return votes.compute_logits(self._kernel[np.ix_(np.flatnonzero(test_mask), support)])

    @cached_property
    def _gamma(self) -> float:
        """scikit-learn's `scale`."""
        size = self.features.size
        total = self.features.sum(axis=1).sum(dtype=float)
        variance = compute_squared_norms(self.features).sum() / size - (total / size) ** 2
        return 1 / (self.features.shape[1] * variance) if variance > 0 else 1.0

    @cached_property
    def _kernel(self) -> Array:
        """The kernel matrix, shared by all folds. libsvm would compute it pair by pair."""
        if len(self.features) > MAX_SVM_EXAMPLES:
            raise UavcvError(
                f"--head svm takes at most {MAX_SVM_EXAMPLES:,} examples; pass --head lda"
            )
        products = self.features @ self.features.T
        squared_norms = compute_squared_norms(self.features)
        kernel = np.empty(products.shape)
        for rows in np.array_split(np.arange(len(kernel)), 16):
            kernel[rows] = compute_rbf_kernel(
                products[rows], squared_norms[rows], squared_norms, self._gamma
            )
        return kernel

    def _fit_lda(self, rows: BoolArray) -> Head:
        """Fit a linear discriminant on standardized features, with a shrunk covariance."""
        residuals, targets = self.features[rows], self.targets[rows]
        center, std = residuals.mean(axis=0), residuals.std(axis=0)
        # With few rows, a feature's std can be near zero by chance, which would amplify its noise.
        std = std.clip(max(1.5 * float(std.mean()) / len(residuals) ** 0.5, 1e-6))
        residuals -= center
        residuals /= std
        counts, shrinkage = np.bincount(targets), self.settings.shrinkage
        means = np.array([residuals[targets == index].mean(axis=0) for index in range(len(counts))])
        residuals -= means[targets]
        mean_variance = max(compute_squared_norms(residuals).sum() / residuals.size, 1e-6)
        residuals *= np.float32(np.sqrt((1 - shrinkage) / len(residuals)))
        with threadpool_limits(1, "blas"):  # LAPACK's rounding depends on the thread count.
            weights = _solve_ridge(residuals, means.T, shrinkage * mean_variance).T
        squared_distances = np.vecdot(weights, means)
        biases = np.log(counts) - squared_distances / 2 - weights @ (center / std)
        # Mahalanobis distances grow with the feature count; this keeps the temperature near 1.
        scale = max(squared_distances.mean() / 10, 1)
        return LinearHead(
            *((array / scale).astype(np.float32) for array in (weights / std, biases))
        )

    def _fit_votes(self, rows: BoolArray) -> tuple[OneVsOneVotes, IndexArray]:
        from sklearn.svm import SVC

        kernel = self._kernel if rows.all() else self._kernel[np.ix_(rows, rows)]
        svc = SVC(C=self.settings.c, kernel="precomputed").fit(kernel, self.targets[rows])
        sign = -1 if len(svc.classes_) == 2 else 1  # scikit-learn negates the binary case.
        votes = OneVsOneVotes(sign * svc.dual_coef_, svc.n_support_, sign * svc.intercept_)
        return votes, np.flatnonzero(rows)[svc.support_]

    def _fit_svm(self, rows: BoolArray) -> Head:
        votes, support = self._fit_votes(rows)
        return SvmHead(**vars(votes), vectors=self.features[support], gamma=np.array(self._gamma))

    def _fit_forest(self, rows: BoolArray) -> Head:
        from sklearn.ensemble import RandomForestClassifier

        forest = RandomForestClassifier(
            self.settings.trees, random_state=self.seed, n_jobs=self.jobs
        )
        trees = [
            estimator.tree_
            for estimator in forest.fit(self.features[rows], self.targets[rows]).estimators_
        ]
        tree_arrays = [
            (
                tree.children_left,
                tree.children_right,
                tree.feature,
                tree.threshold,
                tree.value[:, 0],
            )
            for tree in trees
        ]
        return _pack_trees(tree_arrays, True)

    def _fit_xgboost(self, rows: BoolArray) -> Head:
        import xgboost

        class_count, settings = int(self.targets.max()) + 1, self.settings
        options = {"objective": "multi:softprob", "num_class": class_count, "base_score": 0.5}
        options |= {
            "eta": settings.eta,
            "max_depth": settings.depth,
            "seed": self.seed,
            "nthread": self.jobs,
        }
        # Histograms of 25,088 features would take far longer than the few rows that fill them.
        options["tree_method"] = "exact" if rows.sum() < self.features.shape[1] else "hist"
        # Most features after a ReLU are zero. The exact method skips them if they count as missing.
        is_sparse = options["tree_method"] == "exact" and self.features.min() == 0
        options |= {"default_direction": "left"} if is_sparse else {}
        matrix = xgboost.DMatrix(
            self.features[rows], self.targets[rows], missing=0 if is_sparse else np.nan
        )
        booster = xgboost.train(options, matrix, settings.rounds)
        model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
        trees = []
        for tree, class_id in zip(model["trees"], model["tree_info"], strict=True):
            thresholds = np.array(tree["split_conditions"], np.float32)  # In a leaf, its value.
            links = (tree[key] for key in ("left_children", "right_children", "split_indices"))
            leaf_values = np.outer(thresholds, np.arange(class_count) == class_id)
            thresholds = np.nextafter(thresholds, -np.inf).clip(0 if is_sparse else -np.inf)
            trees.append((*links, thresholds, leaf_values))
        return _pack_trees(trees, False)

    def _fit_mlp(self, rows: BoolArray) -> Head:
        from uavcv.classify.torch_estimators import fit_dense

        return fit_dense(
            self.features[rows], self.targets[rows], self.settings, self.seed, self.jobs
        )


def _solve_ridge(rows: Array, vectors: Array, ridge: float) -> Array:
    """Solve (rows.T @ rows + ridge * I) x = vectors, through the smaller of the Gram matrices."""
    is_wide = len(rows) < rows.shape[1]
    gram = (rows @ rows.T if is_wide else rows.T @ rows).astype(float)
    gram[np.diag_indices_from(gram)] += ridge
    if is_wide:  # The Woodbury identity.
        return (vectors - rows.T @ np.linalg.solve(gram, rows @ vectors)) / ridge
    return np.linalg.solve(gram, vectors)


def _pack_trees(trees: list[tuple[Any, ...]], is_forest: bool) -> TreeEnsembleHead:
    """Pack trees given as node arrays: left, right (-1 in a leaf), feature, threshold, values."""
    left, right, features, thresholds, values = map(np.concatenate, zip(*trees, strict=True))
    lengths = [len(tree[0]) for tree in trees]
    roots = np.cumsum([0, *lengths[:-1]])
    children = np.column_stack([left, right]) + roots.repeat(lengths)[:, None]
    children[left < 0] = np.flatnonzero(left < 0)[:, None]
    return TreeEnsembleHead(
        roots,
        children,
        features.clip(0),
        thresholds,
        values.astype(np.float32),
        np.array(is_forest),
    )
