"""The paper's land color table: the pixel count of each exact color in each class.

Few of the 16 million colors occur, and they cluster. Counts are therefore stored in sparse rows,
each for one class and one run of 16 consecutive red values, allocated on first use.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, Self

import numpy as np

from uavcv.core.boxes import Array
from uavcv.labels.class_map import IGNORE_INDEX
from uavcv.labels.mask import pack_rgb
from uavcv.landcover.lookup import quantize_colors

RUN_LENGTH = 16


@dataclass(frozen=True)
class ColorCounts:
    """Sparse color counts, with rows sorted by color."""

    first_colors: Array
    """The first color of each row, packed into one integer."""
    class_ids: Array
    pixels: Array
    """(rows, `RUN_LENGTH`) pixel counts."""

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.first_colors[rows], self.class_ids[rows], self.pixels[rows])

    def split_rows(self, row_count: int) -> list[Self]:
        """Split into chunks of about `row_count` rows, without dividing a run."""
        starts = np.searchsorted(self.first_colors, self.first_colors[row_count::row_count])
        return [self[start:stop] for start, stop in pairwise([0, *starts, None])]

    @property
    def rgb(self) -> Array:
        """The first color of each row, as (rows, 3) uint8."""
        return self.first_colors.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]

    @property
    def runs(self) -> tuple[Array, Array]:
        """The first color of each run, and the run index of each row."""
        starts = np.diff(self.first_colors, prepend=-1) > 0
        return self.first_colors[starts], np.cumsum(starts) - 1

    def count_pixels(self, class_count: int = 0) -> Array:
        return np.bincount(self.class_ids, np.einsum("ij->i", self.pixels), class_count)

    def count_colors(self, class_count: int) -> Array:
        return np.bincount(
            self.class_ids, np.count_nonzero(self.pixels, axis=1), class_count
        ).astype(int)

    def count_black_pixels(self, class_count: int) -> Array:
        black = self[self.first_colors == 0]
        return np.bincount(black.class_ids, black.pixels[:, 0], class_count).astype(int)

    def to_quantized_histogram(self, class_count: int) -> Array:
        """Return (classes, 65536) counts, indexed by `quantize_colors`."""
        halves = np.stack(
            [self.rgb, self.rgb | np.array([RUN_LENGTH // 2, 0, 0], np.uint8)], axis=1
        )
        indices = self.class_ids[:, None].astype(np.intp) << 16 | quantize_colors(halves)
        sums = np.einsum("ij->i", self.pixels.reshape(-1, RUN_LENGTH // 2))
        return np.bincount(indices.ravel(), sums, class_count << 16).reshape(class_count, -1)


class ColorCounter:
    """An accumulator of color counts for each fold."""

    def __init__(self, class_count: int, fold_count: int, max_pixel_count: int) -> None:
        self._class_count = class_count
        self._rows = np.zeros(2**24 // RUN_LENGTH * class_count, np.int32)  # 0 means unallocated.
        self._pixels = np.zeros(
            (1, fold_count, RUN_LENGTH), np.min_scalar_type(max(max_pixel_count, 2**16))
        )

    def compute_keys(self, rgb: Array, classes: Array) -> tuple[Array, Array]:
        """Compute the argument of `add`. This method is thread-safe."""
        colors, classes = pack_rgb(rgb).ravel(), classes.ravel()
        if classes.max() == IGNORE_INDEX:
            colors = colors[classes != IGNORE_INDEX]
            classes = classes[classes != IGNORE_INDEX]
        return colors // RUN_LENGTH * self._class_count + classes, colors.astype(
            np.uint8
        ) & RUN_LENGTH - 1

    def add(self, keys: tuple[Array, Array], fold: int) -> None:
        runs, reds = keys
        rows = self._rows.take(runs)
        row_count, fold_count, _ = self._pixels.shape
        if len(unallocated := np.flatnonzero(rows == 0)):
            new_runs, markers = runs[unallocated], -1 - np.arange(len(unallocated))
            self._rows[new_runs] = (
                markers  # One marker per run survives, which deduplicates in O(n).
            )
            distinct = new_runs[self._rows[new_runs] == markers]
            self._rows[distinct] = row_count + np.arange(len(distinct))
            self._pixels.resize((row_count + len(distinct), fold_count, RUN_LENGTH), refcheck=False)
            rows[unallocated] = self._rows[new_runs]
        indices = np.multiply(rows, fold_count * RUN_LENGTH, dtype=np.intp)
        indices += reds
        np.add.at(self._pixels.ravel()[fold * RUN_LENGTH :], indices, self._pixels.dtype.type(1))

    def sum_folds(self, folds: Sequence[int]) -> ColorCounts:
        used_keys = np.flatnonzero(self._rows)
        pixels = reduce(np.add, (self._pixels[:, fold] for fold in folds))
        used_keys = used_keys[np.einsum("ij->i", pixels)[self._rows[used_keys]] > 0]
        runs, classes = np.divmod(used_keys, self._class_count)
        return ColorCounts(
            runs * RUN_LENGTH, classes.astype(np.uint8), pixels.take(self._rows[used_keys], axis=0)
        )
