"""Vegetation indices of multispectral and RGB images."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Self

import numpy as np
import rasterio

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError, UsageError
from uavcv.core.jobs import map_ordered
from uavcv.imagery.cog import save_cog
from uavcv.imagery.files import open_image
from uavcv.imagery.georef import Georef
from uavcv.imagery.image import RGB, BandInfo, Image, Pixels
from uavcv.imagery.physical import BandReader
from uavcv.imagery.profile import RasterProfile
from uavcv.imagery.raster import RasterImage, use_gdal_env
from uavcv.imagery.windows import Window, split_into_blocks, split_into_strips
from uavcv.imagery.writer import WindowCallback

# The parameters name the bands, in order of falling wavelength.
INDICES: dict[str, Callable[..., Array]] = {
    "ndvi": lambda nir, red: (nir - red) / (nir + red),
    "ndre": lambda nir, rededge: (nir - rededge) / (nir + rededge),
    "gndvi": lambda nir, green: (nir - green) / (nir + green),
    "savi": lambda nir, red: 1.5 * (nir - red) / (nir + red + 0.5),
    "exg": lambda red, green, blue: (2 * green - red - blue) / (red + green + blue),
    "vari": lambda red, green, blue: (green - red) / (green + red - blue),
    "gli": lambda red, green, blue: (2 * green - red - blue) / (2 * green + red + blue),
}
BAND_NAMES = ("nir", "rededge", *RGB)
_BLOCK_PX, _STRIP_ROWS, _MAX_REFLECTANCE = 512, 16, 2


@dataclass(frozen=True)
class VegetationIndex:
    name: str
    reader: BandReader

    @classmethod
    def from_file(
        cls, path: Path, name: str, numbers: Mapping[str, int], white: float | None = None
    ) -> Self:
        """Find the bands of the index `name`.

        Args:
            numbers: Band numbers from 1, by `BAND_NAMES`. They override the file's descriptions.
            white: The value of 100% reflectance, after scale and offset. Only SAVI depends on it.
        """
        if unknown := numbers.keys() - BAND_NAMES:
            raise UsageError(
                f"--bands: expected names in {', '.join(BAND_NAMES)}, got {unknown.pop()}"
            )
        band_names = list(signature(INDICES[name]).parameters)
        with open_image(path) as image:
            found = {band: numbers.get(band) or _find_band(image, band) for band in band_names}
            white = white or (None if image.bands.scales else image.metadata.white)
        if missing := [band for band, number in found.items() if not number]:
            raise UavcvError(
                f"{path}: has no band described as {' or '.join(missing)}, which {name} needs; pass"
                f" --bands {','.join(f'{band}=N' for band in missing)}"
                + (", or use an RGB index: exg, vari or gli" if len(image.band_names) < 5 else "")
            )
        if len(set(found.values())) < len(found):
            raise UavcvError(
                f"{path}: {' and '.join(found)} must be different bands; check --bands"
            )
        reader = BandReader.from_file(path, [number or 0 for number in found.values()])
        return cls(name, replace(reader, unit=1 / white) if white and name == "savi" else reader)

    def read(self, window: Window) -> Array:
        """Return the index as (H, W) float32, with NaN for nodata and for division by zero."""
        planes = self.reader.read(window)
        if self.name == "savi" and np.mean(planes[0] > _MAX_REFLECTANCE) > 0.25:
            raise UavcvError(
                f"{self.reader.image.path}: savi needs reflectance from 0 to 1, but values reach"
                f" {np.nanmax(planes[0]):g}; pass the value of 100% as --white, such as 10000"
            )
        with np.errstate(all="ignore"):
            values = INDICES[self.name](*planes).astype(np.float32)
        values[np.isinf(values)] = np.nan
        return values

    def save(self, path: Path, jobs: int = 1, on_progress: WindowCallback | None = None) -> None:
        image = self.reader.image
        windows = (
            split_into_strips(image.bounds, _BLOCK_PX**2, _STRIP_ROWS)
            if image.is_striped
            else split_into_blocks(image.bounds, _BLOCK_PX)
        )

        def iter_windows() -> Iterator[tuple[Window, Pixels]]:
            for index, values in enumerate(map_ordered(self.read, windows, jobs)):
                yield windows[index], Pixels(values[..., None])
                if on_progress:
                    on_progress(index + 1, len(windows))

        bands = BandInfo(("gray",), np.nan, descriptions=(self.name,))
        profile = RasterProfile(bands, image.declared_georef or _read_local_georef(image))
        strip_rows = _STRIP_ROWS if image.is_striped else None
        save_cog(path, image.bounds[2:], np.float32, profile, iter_windows(), strip_rows)


def _find_band(image: Image, name: str) -> int | None:
    bands = image.bands
    if (index := bands.find_index(name)) is None and name in RGB and bands.rgb_indices:
        # Three undescribed bands are RGB, unless one is known to be infrared.
        is_rgb = all(bands.find_index(other) is None for other in BAND_NAMES)
        index = bands.rgb_indices[RGB.index(name)] if is_rgb else None
    return None if index is None else index + 1


def _read_local_georef(image: Image) -> Georef | None:
    """Return the geotransform of a raster without a usable CRS, which a user may assign later."""
    if not isinstance(image, RasterImage):
        return None
    with use_gdal_env(), rasterio.open(image.path.absolute(), driver=image.format) as file:
        return (
            None
            if file.transform.is_identity
            else Georef(file.transform, file.crs, *image.stored_size)
        )
