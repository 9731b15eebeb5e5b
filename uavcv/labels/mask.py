"""Masks and their legends: color-coded masks and uavcv's class rasters."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.class_names import Color, deduplicate_names, rename_all, rename_keys
from uavcv.core.errors import UavcvError
from uavcv.imagery.image import Image
from uavcv.imagery.windows import Window

NODATA = 255
"""The nodata value of a class raster. Class ids start at 1, and 0 is unlabeled."""


def pack_rgb(rgb: Array) -> Array:
    """Pack each 8-bit RGB color into a uint32, with red in the lowest byte."""
    import cv2  # Imported lazily: box labels do not need it.

    packed_colors = cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA).view("<u4")[..., 0]
    packed_colors &= 0xFFFFFF
    return packed_colors


def compute_histogram(values: Array) -> Array:
    """Count at most 2**24 uint8 values, the limit of OpenCV's float32 counters."""
    import cv2

    return cv2.calcHist([values], [0], None, [256], [0, 256]).ravel().astype(np.int64)


@lru_cache(8)  # Each class raster has its own legend, but most are identical.
def _build_lookup_table(entries: tuple[tuple[Color | int, str], ...]) -> Array:
    """Map packed colors or pixel values to class ids. The last entry is for out-of-range values."""
    folded_names = [name.casefold() for name in deduplicate_names(name for _, name in entries)]
    lookup_table = np.zeros(2**24 + 1, np.min_scalar_type(len(folded_names)))
    for key, name in entries:
        value = int.from_bytes(bytes(key), "little") if isinstance(key, tuple) else key
        lookup_table[value] = folded_names.index(name.casefold()) + 1
    return lookup_table


@dataclass(frozen=True)
class Legend:
    entries: Mapping[Color | int, str]
    """The class name of each color or pixel value."""

    @cached_property
    def names(self) -> list[str]:
        return deduplicate_names(self.entries.values())

    @cached_property
    def colors(self) -> dict[str, Color]:
        return {
            name: key
            for key, name in reversed(list(self.entries.items()))
            if isinstance(key, tuple)
        }

    @property
    def _lookup_table(self) -> Array:
        return _build_lookup_table(tuple(self.entries.items()))

    def read_class_ids(self, mask: Image, window: Window) -> Array:
        """Return each pixel's 1-based index in `names`, or 0 if the legend lacks its value."""
        if not self.colors:
            values = mask.read(window, all_bands=True).rgb[..., 0]
            if values.dtype.kind != "u" or values.itemsize > 2:
                values = np.nan_to_num(values.astype(float), nan=-1).clip(-1, 2**24).astype(int)
            return self._lookup_table.take(values)
        if mask.bands.palette:
            palette_rgb = mask.bands.apply_palette(
                np.arange(max(256, len(mask.bands.palette)))[None, :, None]
            )
            values = mask.read(window, all_bands=True).rgb[..., 0]
            return self._lookup_table.take(pack_rgb(palette_rgb)[0]).take(values)
        pixels = mask.read(window)
        if pixels.rgb.dtype != np.uint8:
            raise UavcvError(
                f"{mask.path}: has dtype {pixels.rgb.dtype}, but its legend has colors"
            )
        class_ids = self._lookup_table.take(pack_rgb(pixels.rgb))
        return (
            class_ids
            if pixels.valid_mask is None or mask.nodata is not None
            else class_ids * pixels.valid_mask
        )


@dataclass(frozen=True)
class MaskFile:
    """A mask file whose regions have not been polygonized."""

    path: Path
    legend: Legend
    colors: Mapping[str, Color] = field(default_factory=dict)

    def rename_classes(self, names: Mapping[str, str]) -> Self:
        entries = self.legend.entries
        legend = Legend(dict(zip(entries, rename_all(entries.values(), names), strict=True)))
        return replace(self, legend=legend, colors=rename_keys(self.colors, names))
