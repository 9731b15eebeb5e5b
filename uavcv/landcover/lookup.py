"""The default method: each class's score is a sum of entries from small lookup tables.

Cells are scored by their features. Each pixel then adds a score for its own color, which refines
class boundaries to pixel accuracy.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import cv2
import numpy as np

from uavcv.core.boxes import Array, BoolArray
from uavcv.landcover.features import CELL_PX, RADIUS_CELLS, compute_features, pad_to_cells

SCORE_UNIT = 1 / 16
"""The log-odds that one unit of a score represents."""
COLOR_TABLE_SHAPE = (32, 64, 32)
"""The number of red, green and blue levels in the color table."""

_LEVELS = np.arange(2**16, dtype=np.uint16).view(np.int16)
_ODDS = np.rint(4096 * np.exp(-SCORE_UNIT * np.arange(256))).astype(np.uint16)
# A probability floor, so that a pixel's color can override even a confident cell.
_MIN_PROBABILITY = 0.02
_PROBABILITIES = _MIN_PROBABILITY + np.arange(2**16).clip(0, 4096) / 4096
_PROBABILITY_SCORES = np.rint(127 + 2 * np.log(_PROBABILITIES) / SCORE_UNIT).astype(np.uint8)


def quantize_colors(rgb: Array) -> Array:
    """Return each pixel's flat index into a table of `COLOR_TABLE_SHAPE`."""
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR565).view(np.uint16)[..., 0]


@dataclass(frozen=True)
class LookupClassifier:
    """An additive lookup model. Class IDs start at 1, and 0 is the background."""

    bin_edges: dict[str, Array]
    """For each feature, the values at which a new bin starts."""
    scores: dict[str, Array]
    """Tables keyed by feature names joined with ' x ', with an axis per feature, then classes."""
    color_scores: Array
    """(red, green, blue, classes) scores from 0 to 127."""
    candidate_ids: list[int]
    """The class ID of each entry along the class axes."""

    alignment = CELL_PX
    halo = (RADIUS_CELLS + 3) * CELL_PX

    @cached_property
    def _bins(self) -> dict[str, Array]:
        return {
            name: np.searchsorted(bin_edges, _LEVELS, "right").astype(np.uint16)
            for name, bin_edges in self.bin_edges.items()
        }

    @cached_property
    def _rows(self) -> dict[str, Array]:
        """The tables with rows padded to multiples of 16 bytes, which copy several times faster."""
        padding = -len(self.candidate_ids) % 8
        return {
            name: np.pad(
                table.reshape(-1, table.shape[-1]).astype(np.int16), ((0, 0), (0, padding))
            )
            for name, table in self.scores.items()
        }

    @cached_property
    def _color_tables(self) -> Array:
        return np.ascontiguousarray(
            self.color_scores.reshape(-1, len(self.candidate_ids)).T, np.uint8
        )

    def __call__(self, rgb: Array, valid_mask: BoolArray | None = None) -> Array:
        """Return the class ID of each pixel of 8-bit RGB."""
        height, width = rgb.shape[:2]
        rgb = pad_to_cells(rgb)
        color_indices = quantize_colors(rgb)
        best = np.zeros(rgb.shape[:2], np.uint8)
        classes = np.full_like(best, self.candidate_ids[0])
        for class_id, cell_scores, table in zip(
            self.candidate_ids, self._score_cells(rgb), self._color_tables, strict=True
        ):
            score = cv2.resize(cell_scores, best.shape[::-1], interpolation=cv2.INTER_LINEAR_EXACT)
            cv2.add(score, cv2.blur(cv2.LUT(color_indices, table), (3, 3)), score)
            cv2.copyTo(np.full_like(best, class_id), cv2.compare(score, best, cv2.CMP_GT), classes)
            cv2.max(best, score, best)
        return classes[:height, :width]

    def _score_cells(self, rgb: Array) -> list[Array]:
        """Return each class's smoothed log-probability at each cell."""
        features = compute_features(rgb)
        bins = {
            name: cv2.LUT(features[name].view(np.uint16), table)
            for name, table in self._bins.items()
        }
        entries = (
            rows.take(compute_flat_indices(name, self.scores[name].shape, bins), axis=0)
            for name, rows in self._rows.items()
        )
        totals = cv2.split(reduce(lambda a, b: np.add(a, b, out=a), entries))[
            : len(self.candidate_ids)
        ]
        max_total = reduce(cv2.max, totals)
        odds = [cv2.LUT(cv2.subtract(max_total, plane, dtype=cv2.CV_8U), _ODDS) for plane in totals]
        odds_sum = reduce(cv2.add, odds)
        probabilities = (cv2.divide(plane, odds_sum, scale=4096) for plane in odds)
        return [cv2.LUT(cv2.blur(plane, (3, 3)), _PROBABILITY_SCORES) for plane in probabilities]


def compute_flat_indices(name: str, shape: tuple[int, ...], bins: dict[str, Array]) -> Array:
    """Convert the bins of the features of table `name` to flat indices into that table."""
    first, *others = name.split(" x ")
    indices = bins[first]
    for feature, length in zip(others, shape[1:], strict=False):
        indices = indices * length + bins[feature]
    return indices
