"""A rescaled view of an image, read by window in bounded memory."""

import math
import threading
from collections import OrderedDict
from fractions import Fraction
from functools import lru_cache

import cv2
import numpy as np

from uavcv.core.boxes import Array, FloatArray
from uavcv.imagery.image import Image, Pixels
from uavcv.imagery.windows import Window

# The maximum number of source pixels in memory while resampling one window.
_CHUNK_PX = 2**23
_RESIZABLE_DTYPES = (np.uint8, np.uint16, np.int16, np.float32)


@lru_cache(256)
def _approximate_ratio(scale: float, round_down: bool) -> Fraction:
    """Approximate `scale` within 2% by a ratio of small integers.

    >>> _approximate_ratio(0.1745, round_down=False), _approximate_ratio(0.16, round_down=True)
    (Fraction(15, 86), Fraction(4, 25))
    """
    ratios = [
        Fraction(term, other) if scale < 1 else Fraction(other, term)
        for term in range(1, min(32, math.ceil(128 * scale)) + 1)
        for round_function in (math.floor, math.ceil)
        if (other := round_function(term / scale if scale < 1 else term * scale))
    ]
    allowed = [ratio for ratio in ratios if not round_down or ratio <= scale * (1 + 1e-9)]
    return min(allowed, key=lambda ratio: abs(ratio - scale))


class ScaledView:
    """An image scaled along x and y: area-averaged when reduced, bilinear when enlarged.

    Each scale is a ratio p/q, and pixels are resampled in whole cells of q to p. A pixel's value
    therefore depends on neither the requested window nor the layout of the file. Overviews
    are not used, for the same reason.
    """

    def __init__(
        self, image: Image, scale: tuple[float, float] = (1, 1), round_down: bool = False
    ) -> None:
        self.image = image
        self._source = source = image.open_reduced(1 / max(scale))
        reduction = image.width / source.width
        self._x_ratio, self._y_ratio = (
            _approximate_ratio(factor * reduction, round_down) for factor in scale
        )
        self.width = max(1, round(source.width * self._x_ratio))
        self.height = max(1, round(source.height * self._y_ratio))
        self.scale: FloatArray = (
            np.array([float(self._x_ratio), float(self._y_ratio)] * 2) / reduction
        )
        """The (4,) factors that convert a box from image pixels to view pixels."""
        self._strip_cache: OrderedDict[int, Pixels] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def from_max_side(cls, image: Image, max_side_px: int) -> ScaledView:
        """Scale `image` so that its longer side is `max_side_px`, or slightly less."""
        scale = max_side_px / max(image.width, image.height)
        return cls(image, (scale, scale), round_down=True)

    @property
    def bounds(self) -> Window:
        return Window(0, 0, self.width, self.height)

    def preload(self) -> None:
        self._source.preload()

    def close(self) -> None:
        self._strip_cache.clear()
        self._source.close()
        self.image.close()

    def is_sparse_window(self, window: Window) -> bool:
        return self._source.is_sparse_window(self._to_source_window(self._get_cells(window)))

    def read(self, window: Window) -> Pixels:
        if not self._source.is_striped and self._x_ratio == self._y_ratio == 1:
            return self._source.read(window)
        source_width = (
            self._source.width if self._source.is_striped else window.width / self._x_ratio
        )
        max_cells = max(1, int(_CHUNK_PX / source_width / self._y_ratio.denominator))
        rows = self._y_ratio.numerator * min(math.ceil(128 / self._y_ratio.numerator), max_cells)
        tops = range(window.y0 // rows * rows, window.y1, rows)
        parts = [window._replace(y0=max(y, window.y0), y1=min(y + rows, window.y1)) for y in tops]
        if not self._source.is_striped:
            return Pixels.stack_rows([self._resample(part) for part in parts])
        # Strips decode as full rows, so they are cached at view resolution for a row of windows.
        with self._lock:
            return Pixels.stack_rows(
                [self._read_cached_strip(part, rows, cache_size=len(parts) + 1) for part in parts]
            )

    def _read_cached_strip(self, part: Window, rows: int, cache_size: int) -> Pixels:
        top = part.y0 // rows * rows
        strip = Window(0, top, self.width, min(top + rows, self.height))
        if top not in self._strip_cache:
            while len(self._strip_cache) > cache_size:
                self._strip_cache.popitem(last=False)
            self._strip_cache[top] = self._resample(strip)
        self._strip_cache.move_to_end(top)
        return self._strip_cache[top].crop(part, strip)

    def _get_cells(self, window: Window) -> Window:
        """Return the cells that `window` intersects, with a one-cell margin when enlarging."""
        (x0, x1), (y0, y1) = (
            (
                max(0, start // ratio.numerator - (ratio > 1)),
                math.ceil(stop / ratio.numerator) + (ratio > 1),
            )
            for start, stop, ratio in (
                (window.x0, window.x1, self._x_ratio),
                (window.y0, window.y1, self._y_ratio),
            )
        )
        return Window(x0, y0, x1, y1)

    def _to_source_window(self, cells: Window) -> Window:
        x = self._x_ratio.denominator
        y = self._y_ratio.denominator
        source = self._source
        right = min(cells.x1 * x, source.width)
        bottom = min(cells.y1 * y, source.height)
        return Window(cells.x0 * x, cells.y0 * y, right, bottom)

    def _resample(self, window: Window) -> Pixels:
        if self._x_ratio == self._y_ratio == 1:
            return self._source.read(window)
        x, y, cells = self._x_ratio, self._y_ratio, self._get_cells(window)
        target_window = Window(
            *(edge * ratio.numerator for edge, ratio in zip(cells, (x, y, x, y), strict=True))
        )

        def resize_array(array: Array) -> Array:
            if array.dtype == bool:
                return resize_array(array.astype(np.uint8) * 255) > 127
            if array.dtype not in _RESIZABLE_DTYPES:
                array = array.astype(np.float32)
            pad_bottom = cells.height * y.denominator - array.shape[0]
            pad_right = cells.width * x.denominator - array.shape[1]
            if pad_bottom or pad_right:  # The image ends inside its last cells.
                array = cv2.copyMakeBorder(array, 0, pad_bottom, 0, pad_right, cv2.BORDER_REPLICATE)
            reduced_size = (
                min(target_window.width, array.shape[1]),
                min(target_window.height, array.shape[0]),
            )
            array = cv2.resize(array, reduced_size, interpolation=cv2.INTER_AREA)
            return cv2.resize(
                array, (target_window.width, target_window.height), interpolation=cv2.INTER_LINEAR
            )

        return (
            self._source.read(self._to_source_window(cells))
            .map(resize_array)
            .crop(window, target_window)
        )
