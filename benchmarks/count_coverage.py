"""The coverage of `assess --scores` on fully labeled sites, each of which is left out in turn.

Usage: count_coverage.py PREDICTIONS GROUND_TRUTH GROUP_REGEX
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from measure import print_table

from uavcv.analysis.correction import CountCorrection
from uavcv.analysis.group_stats import GroupStats
from uavcv.labels.path_groups import require_group_key
from uavcv.labels.read import LabelReader
from uavcv.metrics.detection import evaluate_detections
from uavcv.metrics.groups import GroupedEvaluation

IMAGES_PER_SITE, DRAW_COUNT, IOU = 20, 10, 0.4


def main(predictions_path: str, truth_path: str, pattern: str) -> None:
    predictions, truth = (
        LabelReader().read_dataset(Path(p)) for p in (predictions_path, truth_path)
    )
    evaluation, rng = evaluate_detections(predictions, truth, IOU), np.random.default_rng(0)
    stats, true_stats = (
        GroupStats.from_samples(dataset.samples, pattern, None) for dataset in (predictions, truth)
    )
    classes = true_stats.classes
    detected = stats.counts[:, list(map(stats.classes.index, classes))]
    pairs_by_site = defaultdict(list)
    for pair in evaluation.sample_pairs:
        pairs_by_site[require_group_key(pair[0].image, pattern)].append(pair)

    def correct_counts(pairs: list) -> np.ndarray:
        """Return the (3, sites, classes) estimates, lower bounds and upper bounds."""
        subset = evaluation.evaluate_subset
        scores = GroupedEvaluation.from_pairs(subset(pairs), pairs, pattern, subset).to_dict()
        columns = CountCorrection.from_scores(scores, "sample", 0.95).compute_columns(stats)
        fields = [[f"corrected{b}_{name}" for name in classes] for b in ("", "_low", "_high")]
        return np.array([[columns[name] for name in names] for names in fields]).swapaxes(1, 2)

    own, left_out = [], []
    for _ in range(DRAW_COUNT):
        samples = [
            [pairs[n] for n in np.sort(rng.permutation(len(pairs))[:IMAGES_PER_SITE])]
            for _, pairs in sorted(pairs_by_site.items())
        ]
        own.append(correct_counts([pair for sample in samples for pair in sample]))
        rows = [
            correct_counts([pair for s in samples if s is not sample for pair in s])[:, site]
            for site, sample in enumerate(samples)
        ]
        left_out.append(np.stack(rows, axis=1))
    expected = true_stats.counts
    totals, table = expected.sum(axis=1, keepdims=True), []
    for name, draws in (("The other sites", left_out), ("Every site", own)):
        estimate, low, high = np.swapaxes(draws, 0, 1)
        figures = (
            (low <= expected) & (expected <= high),
            (high - low) / 2 / totals,
            np.abs(estimate - expected) / totals,
            np.abs(detected - expected) / totals,
        )
        table.append([name, *(f"{values.mean():.1%}" for values in figures)])
    print_table(["Sample from", "Coverage", "Half-width", "Error", "Error, uncorrected"], table)


if __name__ == "__main__":
    main(*sys.argv[1:])
