"""Heads as plain arrays, against the libraries that fit them."""

import numpy as np
import pytest
import xgboost
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from uavcv.classify.calibration import compute_probabilities, fit_temperature
from uavcv.classify.estimators import Estimator
from uavcv.classify.heads import HeadSettings


def make_blobs(class_count, count=240, seed=0):
    """Return overlapping classes, so that votes tie and trees are deep. Half are for training."""
    rng = np.random.default_rng(seed)
    targets = np.arange(count) % class_count
    rows = rng.normal(size=(class_count, 12))[targets] * 0.5 + rng.normal(3, 1, (count, 12))
    return rows.astype("float32")[: count // 2], targets[: count // 2], rows.astype("float32")


def fit_head(head_type, rows, targets):
    return Estimator(head_type, rows, targets, HeadSettings()).fit(np.ones(len(rows), bool))


@pytest.mark.parametrize(("class_count", "count"), [(3, 20), (3, 242), (9, 230)])
def test_lda_logits_are_proportional_to_sklearn(class_count, count):
    """The first case has fewer rows than features. All have unequal classes."""
    rows, targets, all_rows = make_blobs(class_count, count)
    reference = make_pipeline(StandardScaler(), LinearDiscriminantAnalysis("lsqr", 0.17))
    logits, expected = (
        (values - values[:, :1]) / (values - values[:, :1]).std()
        for values in (
            fit_head("lda", rows, targets)(all_rows),
            reference.fit(rows, targets).decision_function(all_rows),
        )
    )
    assert logits == pytest.approx(expected, abs=1e-3)


def test_lda_ignores_a_feature_whose_few_examples_nearly_agree():
    rows = np.array([[0, 0.001], [1, 0]], "float32")
    new_rows = np.array([[0, -0.1], [1, 0.1]], "float32")
    assert fit_head("lda", rows, np.arange(2))(new_rows).argmax(axis=1).tolist() == [0, 1]


def test_lda_fits_single_examples_and_constant_features():
    rows = np.array([[0, 0, 7.3, 1], [0, 1, 7.3, 0], [0, 5, 7.3, 5]], "float32")
    assert fit_head("lda", rows, np.arange(3))(rows).argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("class_count", [2, 3, 9])
def test_svm_predictions_match_sklearn(class_count):
    rows, targets, all_rows = make_blobs(class_count)
    expected = SVC(C=14.5).fit(rows, targets).predict(all_rows)
    assert (fit_head("svm", rows, targets)(all_rows).argmax(axis=1) == expected).all()


@pytest.mark.parametrize("class_count", [2, 5])
def test_tree_probabilities_match_sklearn_and_xgboost(class_count):
    rows, targets, all_rows = make_blobs(class_count)
    expected = RandomForestClassifier(50, random_state=0).fit(rows, targets).predict_proba(all_rows)
    assert np.exp(fit_head("rf", rows, targets)(all_rows)) - 0.01 == pytest.approx(
        expected, abs=1e-5
    )
    options = {
        "objective": "multi:softprob",
        "num_class": class_count,
        "base_score": 0.5,
        "nthread": 1,
    }
    booster = xgboost.train(
        options | {"eta": 0.3, "max_depth": 6}, xgboost.DMatrix(rows, targets), 100
    )
    actual = compute_probabilities(fit_head("xgboost", rows, targets)(all_rows), 1)
    assert actual == pytest.approx(booster.predict(xgboost.DMatrix(all_rows)), abs=1e-4)


def test_xgboost_on_sparse_features_matches_xgboost():
    rng = np.random.default_rng(0)
    targets = np.arange(80) % 2
    rows = (rng.normal(-0.5, 1, (80, 100)) + 0.3 * targets[:, None]).clip(0).astype("float32")
    options = {"objective": "multi:softprob", "num_class": 2, "base_score": 0.5, "nthread": 1}
    options |= {"tree_method": "exact", "default_direction": "left"}
    booster = xgboost.train(options, xgboost.DMatrix(rows[:40], targets[:40], missing=0), 100)
    actual = compute_probabilities(fit_head("xgboost", rows[:40], targets[:40])(rows), 1)
    assert actual == pytest.approx(booster.predict(xgboost.DMatrix(rows, missing=0)), abs=1e-4)


def test_fit_temperature_corrects_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 5))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(logits * 7, targets) == pytest.approx(7, rel=0.1)


def test_fit_temperature_limits_confidence_for_small_samples():
    logits = np.tile([[5.0, 0]], (8, 1))
    assert compute_probabilities(
        logits, fit_temperature(logits, np.zeros(8))
    ).max() == pytest.approx(0.9, abs=0.01)
