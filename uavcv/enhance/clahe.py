"""Contrast-limited adaptive histogram equalization of L (Zuiderveld 1994), matching OpenCV.

OpenCV needs the whole image in memory, and supports neither nodata nor a clip limit at high bit
depths. Here histograms have 256 bins at any depth, so the limit is independent of depth, and
high-depth values are interpolated between bins.
"""

from itertools import product

import cv2
import numpy as np

from uavcv.core.boxes import Array
from uavcv.imagery.derived import DerivedImage, InMemoryImage
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.windows import Window, split_into_blocks
from uavcv.imagery.writer import map_pixels

_BINS, _BLOCK_PX = 256, 512


def apply_clahe(lab: Image, clip_limit: float, grid_size: int, jobs: int) -> Image:
    if not (
        isinstance(lab, InMemoryImage) and lab.dtype == np.uint8 and lab.pixels.valid_mask is None
    ):
        return _ClaheImage(lab, clip_limit, grid_size, jobs)
    lightness = cv2.createCLAHE(clip_limit, (grid_size, grid_size)).apply(
        cv2.extractChannel(lab.pixels.rgb, 0)
    )
    cv2.insertChannel(lightness, lab.pixels.rgb, 0)
    return lab


class _ClaheImage(DerivedImage):
    def __init__(self, lab: Image, clip_limit: float, grid_size: int, jobs: int) -> None:
        super().__init__(lab)
        # OpenCV pads both sides if either is not a multiple of the grid.
        self._grid_size = grid_size
        padding = bool(self.width % grid_size or self.height % grid_size)
        self._cell_size = self.width // grid_size + padding, self.height // grid_size + padding
        counts = np.zeros((grid_size, grid_size, _BINS))
        for window, pixels in map_pixels(lab, jobs, _quantize_lightness):
            (width, height), (x0, y0, x1, y1) = self._cell_size, window
            for y, x in product(
                range(y0 - y0 % height, y1, height), range(x0 - x0 % width, x1, width)
            ):
                part = pixels.crop(Window(x, y, x + width, y + height).clip_to(window), window)
                mask = None if part.valid_mask is None else part.valid_mask.view("u1")
                histogram = cv2.calcHist([part.rgb], [0], mask, [_BINS], [0, _BINS])
                counts[y // height, x // width] += histogram.ravel()
        # One grid for each bin, side by side, so that `remap` interpolates between the cells.
        self._grids = _build_tables(counts, clip_limit).swapaxes(1, 2).reshape(grid_size, -1)

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        pixels = self.source.read(window)
        lab = pixels.rgb.copy()
        for block in split_into_blocks(window, _BLOCK_PX):
            part = lab[block.get_slices(window)]
            cv2.insertChannel(self._equalize_block(cv2.extractChannel(part, 0), block), part, 0)
        return Pixels(lab, pixels.valid_mask)

    def _equalize_block(self, lightness: Array, block: Window) -> Array:
        x, y = (
            (np.arange(start, stop) / cell - 0.5).clip(0, self._grid_size - 1).astype(np.float32)
            for start, stop, cell in zip(block[:2], block[2:], self._cell_size, strict=True)
        )
        rows = y[:, None].repeat(len(x), axis=1)

        def map_bins(bins: Array) -> Array:
            columns = bins * np.float32(self._grid_size) + x
            return cv2.remap(self._grids, columns, rows, cv2.INTER_LINEAR)

        if lightness.dtype == np.uint8:
            return cv2.convertScaleAbs(map_bins(lightness))
        bins = np.floor(lightness.clip(0, _BINS - 2))
        low = map_bins(bins)
        return low + (map_bins(bins + 1) - low) * (lightness - bins).clip(0, 1)


def _quantize_lightness(lab: Pixels) -> Pixels:
    return Pixels(cv2.convertScaleAbs(cv2.extractChannel(lab.rgb, 0)), lab.valid_mask)


def _build_tables(counts: Array, clip_limit: float) -> Array:
    """Return each cell's lookup table for L. A cell without data uses its nearest neighbor's."""
    totals = counts.sum(axis=2, keepdims=True)
    clipped = np.minimum(counts, np.maximum(np.floor(clip_limit * totals / _BINS), 1))
    # Redistribute the excess evenly, and its remainder at a constant stride from the first bin.
    quotient, remainder = np.divmod(totals - clipped.sum(axis=2, keepdims=True), _BINS)
    stride_index, offset = np.divmod(np.arange(_BINS), _BINS // np.maximum(remainder, 1))
    redistributed = clipped + quotient + ((offset == 0) & (stride_index < remainder))
    tables = (redistributed.cumsum(axis=2) * 255 / np.maximum(totals, 1)).astype(np.float32)
    if len(valid_cells := np.argwhere(totals[..., 0] > 0)):
        for cell in np.argwhere(totals[..., 0] == 0):
            tables[tuple(cell)] = tables[
                tuple(valid_cells[((valid_cells - cell) ** 2).sum(axis=1).argmin()])
            ]
    return tables
