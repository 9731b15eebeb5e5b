"""Pixel windows, and tilings of an image of any size."""

import math
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Window(NamedTuple):
    """An integer pixel rectangle from (x0, y0), inclusive, to (x1, y1), exclusive."""

    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def width(self) -> int:
        return self.x1 - self.x0

    @property
    def height(self) -> int:
        return self.y1 - self.y0

    def clip_to(self, bounds: Window) -> Window:
        return Window(
            *map(max, self[:2], bounds[:2], strict=True),
            *map(min, self[2:], bounds[2:], strict=True),
        )

    def pad(self, halo: int, multiple: int = 1) -> Window:
        """Add `halo` pixels on each side, then round outward to a `multiple`.

        >>> Window(10, 10, 20, 20).pad(3, 4)
        Window(x0=4, y0=4, x1=24, y1=24)
        """
        starts = ((edge - halo) // multiple * multiple for edge in self[:2])
        return Window(*starts, *(-(-(edge + halo) // multiple) * multiple for edge in self[2:]))

    def get_slices(self, outer: Window) -> tuple[slice, slice]:
        """Return this window's row and column slices in an array that covers `outer`."""
        return (
            slice(self.y0 - outer.y0, self.y1 - outer.y0),
            slice(self.x0 - outer.x0, self.x1 - outer.x0),
        )


def split_into_strips(bounds: Window, max_px: int, multiple: int = 1) -> list[Window]:
    """Split into full-width strips of about `max_px` pixels, with heights of a `multiple`."""
    rows = max(1, max_px // bounds.width // multiple) * multiple
    return [
        bounds._replace(y0=y, y1=min(y + rows, bounds.y1))
        for y in range(bounds.y0, bounds.y1, rows)
    ]


def split_into_blocks(bounds: Window, side: int) -> list[Window]:
    """Split into square blocks, in row-major order."""
    corners = product(range(bounds.y0, bounds.y1, side), range(bounds.x0, bounds.x1, side))
    return [Window(x, y, x + side, y + side).clip_to(bounds) for y, x in corners]


@dataclass(frozen=True)
class Tile:
    """A window and its core, whose pixels are assigned to this tile. The remainder is its halo."""

    window: Window
    core: Window


def compute_tiles(
    width: int, height: int, size: int, overlap: int = 0, multiple: int = 1
) -> list[Tile]:
    """Cover an image with equal windows of at most `size` pixels per side, in row-major order.

    Neighbors overlap by at least `overlap` pixels, and the cores partition the image. The tile size
    is chosen near `size` to minimize repeated reads, and is a `multiple` where possible.

    >>> [tuple(tile.window) for tile in compute_tiles(1000, 100, 640, 48, 32)]
    [(0, 0, 544, 100), (456, 0, 1000, 100)]
    """
    x_spans, y_spans = (
        _compute_spans(length, size, overlap, multiple) for length in (width, height)
    )
    return [
        Tile(Window(x0, y0, x1, y1), Window(left, top, right, bottom))
        for y0, y1, top, bottom in y_spans
        for x0, x1, left, right in x_spans
    ]


def _compute_spans(
    length: int, size: int, overlap: int, multiple: int
) -> list[tuple[int, int, int, int]]:
    if length <= size:
        return [(0, length, 0, length)]
    min_count = math.ceil((length - overlap) / (size - overlap))

    def get_tile_size(count: int) -> int:
        return min(size, math.ceil((length + overlap * (count - 1)) / count / multiple) * multiple)

    count = min(
        range(min_count, min_count + min_count // 6 + 1),
        key=lambda count: count * get_tile_size(count),
    )
    size = get_tile_size(count)
    starts = [index * (length - size) // (count - 1) for index in range(count)]
    borders = [
        0,
        *((start + size + next_start) // 2 for start, next_start in pairwise(starts)),
        length,
    ]
    return [
        (start, start + size, *core) for start, core in zip(starts, pairwise(borders), strict=True)
    ]


@dataclass(frozen=True)
class NearestSampler:
    """Nearest-neighbor indices of a window's columns and rows in a grid of another scale."""

    columns: NDArray[np.intp]
    rows: NDArray[np.intp]
    is_identity: bool

    @classmethod
    def from_window(
        cls, window: Window, x_scale: float, y_scale: float, bounds: Window
    ) -> NearestSampler:
        spans = (
            (window.x0, window.x1, x_scale, bounds.x1),
            (window.y0, window.y1, y_scale, bounds.y1),
        )
        columns, rows = (
            np.minimum(((np.arange(start, stop) + 0.5) * scale).astype(np.intp), end - 1)
            for start, stop, scale, end in spans
        )
        return cls(columns, rows, x_scale == y_scale == 1)

    @property
    def window(self) -> Window:
        """The bounding window of the indices, in the source grid."""
        return Window(
            *map(int, (self.columns[0], self.rows[0], self.columns[-1] + 1, self.rows[-1] + 1))
        )

    def sample(self, values: NDArray[Any], outer: Window) -> NDArray[Any]:
        """Sample `values`, an array that covers `outer` in the source grid."""
        if self.is_identity:
            return values[self.window.get_slices(outer)]
        return values.take(self.rows - outer.y0, 0).take(self.columns - outer.x0, 1)
