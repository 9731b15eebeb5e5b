"""Partitioning of a mosaic or flight into spatial blocks with minimal overlap between them."""

from dataclasses import dataclass

import numpy as np

from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.datasets.stratification import compute_imbalance

DROPPED = -1
# An imbalance of 0.01 (such as 7% for a 10% target) costs as much as dropping 4% of the site.
_IMBALANCE_COST = 4.0


@dataclass(frozen=True)
class Site:
    centers: FloatArray
    """(N, 2) positions along the axes of the image grid, in units of the image size."""
    weights: FloatArray
    """The result of `compute_sample_weights`, normalized within this site."""
    overlaps: IndexArray

    def partition(
        self, fractions: FloatArray, drop_overlapping: bool, rng: np.random.Generator
    ) -> IndexArray:
        """Return a part for each image, from the best of many random straight or L-shaped cuts.

        With `drop_overlapping`, images that overlap another part get `DROPPED`.
        """
        attempt_count = int(np.clip(2e6 / (len(self.centers) + len(self.overlaps)), 12, 250))
        candidates = (
            self._sample_partition(fractions, drop_overlapping, rng) for _ in range(attempt_count)
        )
        parts = min(candidates, key=lambda candidate: candidate[0])[1]
        return self._restore_dropped(parts) if drop_overlapping else parts

    def _sample_partition(
        self, fractions: FloatArray, drop_overlapping: bool, rng: np.random.Generator
    ) -> tuple[float, IndexArray]:
        parts, dropped_weight = np.full(len(self.centers), DROPPED), 0.0
        pending = [(np.arange(len(parts)), rng.permutation(np.flatnonzero(fractions)))]
        while pending:
            members, part_ids = pending.pop()
            if len(part_ids) == 1 or len(members) < 2:
                parts[members] = part_ids[fractions[part_ids].argmax()]
                continue
            first_ids, second_ids = np.split(part_ids, [rng.integers(1, len(part_ids))])
            before, after, overlapping = self._split_members(
                members,
                fractions[first_ids].sum() / fractions[part_ids].sum(),
                drop_overlapping,
                rng,
            )
            pending += [
                (before, first_ids),
                (after if drop_overlapping else np.append(after, overlapping), second_ids),
            ]
            dropped_weight += self.weights[overlapping, 0].sum()
        totals = np.array(
            [self.weights[parts == part].sum(axis=0) for part in np.flatnonzero(fractions)]
        )
        deviation_cost = compute_imbalance(
            totals / np.maximum(totals.sum(axis=0), 1e-12), fractions[fractions > 0]
        ).sum()
        return dropped_weight + _IMBALANCE_COST * deviation_cost + 100 * (
            totals[:, 0] == 0
        ).sum(), parts

    def _split_members(
        self, members: IndexArray, fraction: float, drop_overlapping: bool, rng: np.random.Generator
    ) -> tuple[IndexArray, IndexArray, IndexArray]:
        """Return the members before a cut, those clear after it, and those that overlap it."""
        signed = self.centers[members][:, rng.permutation(2)] * rng.choice((-1, 1), 2)
        along, across = (signed - signed.min(axis=0)).round(1).T
        is_corner = rng.random() < 0.3
        order = members[
            np.lexsort((across, along, np.maximum(along, across) if is_corner else along))
        ]
        count = len(order)
        ranks = np.full(len(self.centers), len(order))
        ranks[order] = np.arange(count)
        # An image straddles every cut between its lowest-ranked neighbor and itself.
        earliest = ranks.copy()
        np.minimum.at(earliest, self.overlaps.ravel(), ranks[self.overlaps[:, ::-1].ravel()])
        earliest, sizes = earliest[order], self.weights[order, 0]
        before = sizes.cumsum()[:-1]
        crossing = np.bincount(earliest, sizes, count).cumsum()[:-1] - before
        kept_weight = sizes.sum() - drop_overlapping * crossing
        deviation_cost = (before / kept_weight - fraction) ** 2 / (fraction * (1 - fraction))
        costs = (
            crossing
            + _IMBALANCE_COST * deviation_cost * sizes.sum()
            + 100 * (kept_weight - before < 1e-12)
        )
        stop = costs.argmin() + 1
        is_overlapping = earliest[stop:] < stop
        return order[:stop], order[stop:][~is_overlapping], order[stop:][is_overlapping]

    def _restore_dropped(self, parts: IndexArray) -> IndexArray:
        """Restore each dropped image whose remaining neighbors are all in one part."""
        pairs = np.vstack([self.overlaps, self.overlaps[:, ::-1]])
        pairs = pairs[parts[pairs[:, 0]] == DROPPED]
        pairs = pairs[pairs[:, 0].argsort(kind="stable")]
        dropped, starts = np.unique(pairs[:, 0], return_index=True)
        for member, neighbors in zip(dropped, np.split(pairs[:, 1], starts[1:]), strict=False):
            if len(neighbor_parts := set(parts[neighbors].tolist()) - {DROPPED}) < 2:
                parts[member] = (
                    neighbor_parts.pop()
                    if neighbor_parts
                    else np.bincount(parts[parts >= 0]).argmax()
                )
        return parts
