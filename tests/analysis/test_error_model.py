"""The coverage of corrected counts' confidence intervals, on simulated surveys."""

import numpy as np
import pytest

from tests.support.stands import RATES, simulate_confusion
from uavcv.analysis.error_model import ErrorModel


def simulate_blocks(rng, block_count, true_counts):
    return np.array([simulate_confusion(rng, true_counts) for _ in range(block_count)], float)


def check_bounds(model, matrix):
    """Return whether each interval contains its true value, and the estimates' errors."""
    counts = matrix.sum(axis=1)[:2]
    expected = np.array([*counts, counts.sum(), *counts / counts.sum()])
    estimate, low, high = model.estimate(matrix.sum(axis=0)[None, :2], 0.9)[:, 0]
    return (low <= expected) & (expected <= high), estimate / expected - 1


@pytest.mark.parametrize("block_count", [1, 20])
@pytest.mark.parametrize("true_counts", [(4000, 1000), (300, 700), (30, 30)])
def test_coverage_is_nominal_for_any_class_mix(block_count, true_counts):
    rng = np.random.default_rng(0)
    results = [
        check_bounds(
            ErrorModel(
                simulate_blocks(rng, block_count, np.array([800, 200]) // block_count), True
            ),
            simulate_confusion(rng, true_counts),
        )
        for _ in range(250)
    ]
    coverage, bias = np.mean(results, axis=0)
    assert coverage == pytest.approx(0.91, abs=0.06)
    assert bias == pytest.approx(0, abs=0.04)


def test_intervals_cover_a_new_site_whose_error_rates_differ():
    rng, coverage = np.random.default_rng(0), {True: [], False: []}
    for _ in range(100):
        *sample_rates, new_rates = ([rng.dirichlet(40 * row) for row in RATES] for _ in range(11))
        blocks = [simulate_confusion(rng, (150, 100), rates) for rates in sample_rates * 2]
        matrix = simulate_confusion(rng, (3000, 2000), new_rates)
        for is_same_site, results in coverage.items():
            results.append(
                check_bounds(ErrorModel(np.array(blocks, float), is_same_site), matrix)[0]
            )
    assert np.mean(coverage[False]) > 0.83 > 0.65 > np.mean(coverage[True])


def test_nearly_indistinguishable_classes_get_stable_estimates():
    rng, rates = np.random.default_rng(0), np.array([[0.55, 0.15, 0.3], [0.35, 0.2, 0.45]])
    errors = []
    for _ in range(50):
        blocks = np.array([simulate_confusion(rng, (20, 8), rates) for _ in range(7)], float)
        matrix = simulate_confusion(rng, (2000, 900), rates)
        errors.append(check_bounds(ErrorModel(blocks, True), matrix)[1][1])
    assert np.quantile(np.abs(errors), 0.9) < 0.35
