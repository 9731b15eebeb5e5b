"""Exact windowed resampling: area averaging to reduce, and bilinear interpolation to enlarge.

Each axis is a banded weight matrix, applied in small blocks that fit the CPU cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from uavcv.core.boxes import Array

_SAMPLES_PER_BLOCK = 32


class WeightBlock(NamedTuple):
    target_slice: slice
    source_slice: slice
    weights: Array


@dataclass(frozen=True)
class ResampleAxis:
    """One axis: `count` target pixels, each `step` source pixels wide, beginning at `start`.

    `length` is the source size. A `period` above 1 is that of a sensor's color filter array; each
    target pixel then has one value per phase of the period.
    """

    start: float
    step: float
    count: int
    length: int
    period: int = 1

    @property
    def blocks(self) -> list[WeightBlock]:
        return _compute_blocks(self)

    @cached_property
    def source_slice(self) -> slice:
        return slice(self.blocks[0].source_slice.start, self.blocks[-1].source_slice.stop)


@lru_cache(64)
def _compute_blocks(axis: ResampleAxis) -> list[WeightBlock]:
    period, blocks = axis.period, []
    radius = max(axis.step, period) / 2
    centers = (axis.start + (np.arange(axis.count) + 0.5) * axis.step).clip(0.5, axis.length - 0.5)
    block_size = max(1, int(_SAMPLES_PER_BLOCK / max(axis.step, 1)))
    for first in range(0, axis.count, block_size):
        block_centers = centers[first : first + block_size, None, None]
        start = max(0, int(block_centers.min() - radius - (period - 1) / 2) // period * period)
        stop = min(axis.length, int(np.ceil(block_centers.max() + radius + (period - 1) / 2)))
        positions = np.arange(start, stop)
        # Each sample represents the interval up to the next sample of the same color.
        lows = positions + 0.5 - period / 2
        highs = positions + 0.5 + period / 2
        overlap = (
            np.minimum(highs, block_centers + radius) - np.maximum(lows, block_centers - radius)
        ).clip(0)
        weights = (overlap * (positions % period == np.arange(period)[:, None])).reshape(
            -1, len(positions)
        )
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
        target_slice = slice(first * period, first * period + len(weights))
        blocks.append(WeightBlock(target_slice, slice(start, stop), weights.astype(np.float32)))
    return blocks


def resample_area(
    read_rows: Callable[[slice], Array], y_axis: ResampleAxis, x_axis: ResampleAxis
) -> Array:
    """Resample to float32. `read_rows` returns (H, W, C) rows in `x_axis.source_slice`."""
    intermediate: Array | None = None
    for target_slice, source_slice, weights in y_axis.blocks:
        rows = read_rows(source_slice)
        if intermediate is None:
            band_count = rows[0, 0].size
            intermediate = np.empty((y_axis.count * y_axis.period, rows[0].size), np.float32)
        np.matmul(
            weights,
            rows.reshape(len(rows), -1).astype(np.float32, copy=False),
            out=intermediate[target_slice],
        )
    assert intermediate is not None
    result = np.empty((len(intermediate), x_axis.count * x_axis.period * band_count), np.float32)
    left = x_axis.source_slice.start
    for (target_slice, source_slice, _), weights in zip(
        x_axis.blocks, _interleave_weights(x_axis, band_count), strict=True
    ):
        columns = intermediate[
            :, (source_slice.start - left) * band_count : (source_slice.stop - left) * band_count
        ]
        np.matmul(
            columns,
            weights,
            out=result[:, target_slice.start * band_count : target_slice.stop * band_count],
        )
    return result.reshape(len(intermediate), -1, band_count)


@lru_cache(64)
def _interleave_weights(axis: ResampleAxis, band_count: int) -> list[Array]:
    return [np.kron(block.weights.T, np.eye(band_count, dtype=np.float32)) for block in axis.blocks]
