"""The YOLO-C3 paper's method (section 3.3): characteristic colors, voting, denoising and closing.

Where the paper is unspecific, windows are non-overlapping tiles whose area counts only valid
pixels, and counts are normalized by their class's total. The background competes for colors, and
the colors that it wins stay unlabeled.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from uavcv.core.boxes import Array, BoolArray
from uavcv.core.errors import UsageError
from uavcv.labels.mask import pack_rgb
from uavcv.landcover.color_counts import RUN_LENGTH, ColorCounts

UNASSIGNED = 255
_MAX_PERIOD_PX = 2048
_CACHED_ROWS = 8192


@dataclass(frozen=True)
class DominanceConfig:
    """The thresholds at which a color is characteristic of a class."""

    dark: float = 0.16
    """Colors with a lower HSL lightness are dropped."""
    runner_up: float = 0.75
    """The maximum count of any other class, as a fraction of the highest count."""
    others: float = 1.35
    """The maximum for all other classes combined. The paper gives 1.2 to 1.5."""

    def __post_init__(self) -> None:
        if not (0 <= self.dark <= 1 and 0 <= self.runner_up < 1 and self.others >= 0):
            raise UsageError(
                "--set: expected dark and runner_up from 0 to 1, and others of at least 0"
            )


@dataclass(frozen=True)
class ColorSets:
    """Sorted packed colors, each with a class ID or `UNASSIGNED`."""

    colors: Array
    labels: Array

    @classmethod
    def from_counts(cls, counts: ColorCounts, rules: DominanceConfig) -> Self:
        parts = [_drop_dark_colors(part, rules.dark) for part in counts.split_rows(_CACHED_ROWS)]
        totals = np.maximum(sum(part.count_pixels(256) for part in parts), 1)
        colors, labels = zip(*(_assign_colors(part, totals, rules) for part in parts), strict=True)
        return cls(np.concatenate(colors), np.concatenate(labels))


def _drop_dark_colors(counts: ColorCounts, dark: float) -> ColorCounts:
    red, green, blue = counts.rgb.T[..., None].astype(np.int16)
    reds = red + np.arange(RUN_LENGTH, dtype=np.int16)
    extremes = np.maximum(reds, np.maximum(green, blue)) + np.minimum(reds, np.minimum(green, blue))
    return replace(counts, pixels=counts.pixels * (extremes >= math.ceil(dark * 510)))


def _assign_colors(
    counts: ColorCounts, totals: Array, rules: DominanceConfig
) -> tuple[Array, Array]:
    first_colors, runs = counts.runs
    best, second, total = np.zeros((3, len(first_colors), RUN_LENGTH))
    labels = np.zeros(best.shape, np.uint8)
    for class_id in np.flatnonzero(np.bincount(counts.class_ids)):
        is_class = counts.class_ids == class_id
        run_indices, fractions = runs[is_class], counts.pixels[is_class] / totals[class_id]
        previous_best = best[run_indices]
        labels[run_indices] = np.maximum(
            labels[run_indices], (fractions > previous_best) * np.uint8(class_id)
        )
        second[run_indices] = np.maximum(second[run_indices], np.minimum(previous_best, fractions))
        best[run_indices] = np.maximum(previous_best, fractions)
        total[run_indices] += fractions
    best *= 1 + 1e-12  # A fraction exactly at a threshold passes.
    labels[(second > rules.runner_up * best) | (total - best > rules.others * best)] = UNASSIGNED
    indices = np.flatnonzero(labels)
    return first_colors[indices // RUN_LENGTH] + indices % RUN_LENGTH, labels.ravel()[indices]


@dataclass(frozen=True)
class VotingConfig:
    """Tile sizes in pixels, and thresholds as fractions of a tile. A size of 0 skips a step."""

    votes: tuple[int, ...] = (3, 9, 25)
    majority: float = 0.5
    denoise: int = 75
    noise: float = 1 / 3
    closing: int = 25
    rings: int = 2
    closed: float = 2 / 3

    def __post_init__(self) -> None:
        sizes = (*self.votes, self.denoise, self.closing, self.rings)
        if min(sizes) < 0 or max(self.period, self.rings * self.closing) > _MAX_PERIOD_PX:
            raise UsageError(
                f"--set: the tile sizes must all divide a length of at most {_MAX_PERIOD_PX}"
            )
        if not (0.5 <= self.majority <= 1 and 0.5 <= self.closed <= 1 and 0 <= self.noise <= 1):
            raise UsageError("--set: expected majority and closed from 0.5 to 1, noise from 0 to 1")

    @property
    def period(self) -> int:
        return math.lcm(*filter(None, (*self.votes, self.denoise, self.closing)))


@dataclass(frozen=True)
class ColorVotingClassifier:
    color_sets: ColorSets
    steps: VotingConfig
    class_count: int

    @property
    def alignment(self) -> int:
        return self.steps.period

    @property
    def halo(self) -> int:
        return (self.steps.rings + 1) * self.steps.closing

    @cached_property
    def _label_table(self) -> Array:
        labels = np.zeros(2**24, np.uint8)
        labels[self.color_sets.colors] = self.color_sets.labels
        return labels

    def __call__(self, rgb: Array, valid_mask: BoolArray | None = None) -> Array:
        """Return the class ID of each pixel of 8-bit RGB."""
        steps, labels = self.steps, self._label_table.take(pack_rgb(rgb))
        labels = labels if valid_mask is None else labels * valid_mask
        for size in filter(None, steps.votes):
            self._apply_voting(labels, _TileGrid(labels, size, valid_mask))
        labels[labels == UNASSIGNED] = 0
        if steps.denoise:
            self._remove_noise(labels, _TileGrid(labels, steps.denoise, valid_mask))
        if steps.closing:
            self._fill_gaps(labels, _TileGrid(labels, steps.closing, valid_mask))
        return labels

    def _apply_voting(self, labels: Array, tiles: _TileGrid) -> None:
        """Give each tile to the class with a majority, counting unassigned pixels if none has."""
        threshold = np.floor(self.steps.majority * tiles.areas).astype(np.int32)
        unassigned_counts = tiles.count_label(UNASSIGNED)
        majority_winners, assisted_winners, candidate_counts = np.zeros(
            (3, *threshold.shape), np.uint8
        )
        for class_id in range(1, self.class_count + 1):
            class_counts = tiles.count_label(class_id)
            passes = class_counts + unassigned_counts > threshold
            majority_winners += (class_counts > threshold) * np.uint8(class_id)
            assisted_winners += (passes & (class_counts > 0)) * np.uint8(class_id)
            candidate_counts += passes
        tiles.assign_labels(
            np.maximum(majority_winners, assisted_winners * (candidate_counts == 1))
        )

    def _remove_noise(self, labels: Array, tiles: _TileGrid) -> None:
        for class_id in range(1, self.class_count + 1):
            is_noise = tiles.count_label(class_id) < self.steps.noise * tiles.areas
            labels *= ~(
                (labels == class_id) & tiles.expand_to_pixels(is_noise.view(np.uint8)).view(bool)
            )

    def _fill_gaps(self, labels: Array, tiles: _TileGrid) -> None:
        """Give each unlabeled tile the class that dominates its smallest neighborhood."""
        counts = np.array(
            [tiles.count_label(class_id) for class_id in range(1, self.class_count + 1)]
        )
        is_unlabeled = ~counts.any(axis=0)
        winners = np.zeros(tiles.areas.shape, np.uint8)
        for ring in range(1, self.steps.rings + 1):
            areas, *neighbor_counts = (
                _sum_neighborhood(plane, ring) for plane in (tiles.areas, *counts)
            )
            is_enclosed = np.max(neighbor_counts, axis=0) > self.steps.closed * areas
            is_filled = is_unlabeled & (winners == 0) & is_enclosed
            winners[is_filled] = np.argmax(neighbor_counts, axis=0)[is_filled] + 1
        tiles.assign_labels(winners)


def _sum_neighborhood(counts: Array, ring: int) -> Array:
    size = (2 * ring + 1,) * 2
    return cv2.boxFilter(counts.astype(float), -1, size, None, (-1, -1), False, cv2.BORDER_CONSTANT)


class _TileGrid:
    def __init__(self, labels: Array, size: int, valid_mask: BoolArray | None) -> None:
        self._labels, self._size, self._valid_mask = labels, size, valid_mask
        self._rows, self._columns = (
            np.append(np.arange(0, length, size), length) for length in labels.shape
        )
        full_areas = np.outer(np.diff(self._rows), np.diff(self._columns))
        self.areas = full_areas if valid_mask is None else self._sum_tiles(valid_mask)

    def _sum_tiles(self, flags: BoolArray) -> Array:
        sums = cv2.integral(np.ascontiguousarray(flags).view(np.uint8))
        return np.diff(np.diff(sums.take(self._rows, 0), axis=0).take(self._columns, 1), axis=1)

    def count_label(self, label: int) -> Array:
        return self._sum_tiles(self._labels == label)

    def expand_to_pixels(self, values: Array) -> Array:
        rows, columns = self._labels.shape
        return values.repeat(self._size, 1)[:, :columns].repeat(self._size, 0)[:rows]

    def assign_labels(self, winners: Array) -> None:
        """Set the pixels of each tile whose entry in `winners` is nonzero."""
        labels = self.expand_to_pixels(winners)
        labels = labels if self._valid_mask is None else labels * self._valid_mask
        cv2.copyTo(labels, labels, self._labels)
