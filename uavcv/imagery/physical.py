"""Physical values of raster bands, such as reflectance or elevation, by window."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError
from uavcv.imagery.elevation import open_elevation_raster
from uavcv.imagery.files import open_image
from uavcv.imagery.image import Image
from uavcv.imagery.windows import Window


@dataclass(frozen=True)
class BandReader:
    """Up to three bands of an image, with scale and offset applied and NaN for nodata."""

    image: Image
    indices: tuple[int, ...]
    """Zero-based."""
    unit: float = 1
    """A further factor, such as meters per foot."""

    @classmethod
    def from_file(cls, path: Path, numbers: Sequence[int] = ()) -> Self:
        """Open the bands `numbers`, which count from 1, or else the only band."""
        with open_image(path) as image:
            names = image.band_names
        data_numbers = [number for number, name in enumerate(names, 1) if name != "alpha"]
        if not numbers and len(numbers := data_numbers) != 1:
            raise UavcvError(f"{path}: has {len(numbers)} bands; append one, as in '{path}#1'")
        if not 1 <= min(numbers) <= max(numbers) <= len(names):
            missing = next(number for number in numbers if not 1 <= number <= len(names))
            raise UavcvError(f"{path}: has no band {missing}; it has {len(names)}")
        selection = (*numbers, *numbers, *numbers)[:3]  # An image reads three bands at once.
        return cls(open_image(path, selection), tuple(number - 1 for number in numbers))

    @classmethod
    def from_elevation_file(cls, path: Path) -> Self:
        image, unit_m = open_elevation_raster(path)
        return cls(image, (0,), unit_m)

    def read(self, window: Window) -> list[FloatArray]:
        """Return an (H, W) array for each band."""
        bands = self.image.bands
        is_complete = len(bands.names) < 3
        pixels, planes = self.image.read(window, all_bands=is_complete), []
        for position, index in enumerate(self.indices):
            stored = pixels.rgb[..., index if is_complete else position]
            values = bands.to_physical(stored, index)
            if self.unit != 1:
                values *= self.unit
            if pixels.valid_mask is not None:
                values[~pixels.valid_mask] = np.nan
            if bands.nodata is not None and len(bands.names) > 1:  # It may be in one band alone.
                values[stored == stored.dtype.type(bands.nodata)] = np.nan
            planes.append(values)
        return planes
