"""The Image base class: windowed access to RGB pixels, as displayed and at full precision."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from uavcv.core.boxes import Array, BoolArray, FloatArray
from uavcv.core.errors import UsageError, wrap_read_errors
from uavcv.imagery.camera import Camera
from uavcv.imagery.georef import Georef
from uavcv.imagery.metadata import ImageMetadata
from uavcv.imagery.spectral import find_band_index
from uavcv.imagery.windows import Window

if TYPE_CHECKING:
    from uavcv.imagery.exif import ImageTags

MAX_SIDE_PX = 1_000_000
PAPER_CLIP_FRACTION = 1e-5
RGB = ("red", "green", "blue")

# For each EXIF orientation: flip the stored rows, flip the stored columns, then swap the two.
_ORIENTATION_FLAGS = {
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


def get_exif_transpose_matrix(orientation: int, stored_size: tuple[int, int]) -> FloatArray:
    """Return the 2 x 3 affine matrix from stored to displayed pixel coordinates.

    >>> (get_exif_transpose_matrix(6, (40, 30)) @ [0, 0, 1]).tolist()
    [30.0, 0.0]
    """
    flip_rows, flip_columns, swap = _ORIENTATION_FLAGS.get(orientation, (False, False, False))
    width, height = stored_size
    x = [-1, 0, width] if flip_columns else [1, 0, 0]
    y = [0, -1, height] if flip_rows else [0, 1, 0]
    return np.array([y, x] if swap else [x, y], np.float64)


@dataclass(frozen=True)
class Pixels:
    """An (H, W, C) array of RGB or of all bands, in the file's dtype, and its (H, W) mask."""

    rgb: Array
    valid_mask: BoolArray | None = None
    """None when every pixel is valid."""

    @staticmethod
    def stack_rows(parts: list[Pixels]) -> Pixels:
        """Concatenate `parts` vertically."""
        rgb = np.concatenate([part.rgb for part in parts])
        valid_mask = np.concatenate(
            [
                np.ones(p.rgb.shape[:2], bool) if p.valid_mask is None else p.valid_mask
                for p in parts
            ]
        )
        return Pixels(rgb, None if valid_mask.all() else valid_mask)

    def map(self, transform: Callable[[Array], Array]) -> Pixels:
        """Apply the same spatial `transform` to the pixels and their mask."""
        return Pixels(
            transform(self.rgb), None if self.valid_mask is None else transform(self.valid_mask)
        )

    def crop(self, window: Window, outer: Window) -> Pixels:
        return self.map(lambda array: array[window.get_slices(outer)])

    @property
    def is_empty(self) -> bool:
        """Whether all pixels are nodata or one color, as at the border of an orthomosaic."""
        if self.valid_mask is not None:
            return not self.valid_mask.any()
        first = self.rgb[0]
        return bool((first == first[0]).all() and (self.rgb == first).all())


@dataclass(frozen=True)
class BandInfo:
    """The interpretation of an image's stored bands, which copies must preserve."""

    names: tuple[str, ...]
    nodata: float | None = None
    bits: int | None = None
    palette: Mapping[int, tuple[int, ...]] | None = None
    descriptions: tuple[str | None, ...] = ()
    scales: tuple[float, ...] = ()
    offsets: tuple[float, ...] = ()
    is_masked: bool = False
    """Whether a separate mask band marks nodata."""
    wavelengths_nm: tuple[float | None, ...] = ()
    units: tuple[str | None, ...] = ()

    def find_index(self, name: str) -> int | None:
        """Return the zero-based index of a band of `SPECTRAL_BANDS`, such as `nir`, or None."""
        return find_band_index(name, self.names, self.wavelengths_nm)

    def to_physical(self, values: Array, index: int) -> Array:
        """Apply the scale and offset of the band at the zero-based `index`, in float64."""
        scale, offset = (self.scales[index], self.offsets[index]) if self.scales else (1, 0)
        return values * np.float64(scale) + offset

    @property
    def alpha_index(self) -> int | None:
        return self.names.index("alpha") if "alpha" in self.names else None

    def get_fill_value(self, dtype: np.dtype[Any]) -> Array:
        """Return the band values of a nodata pixel."""
        default = np.nan if dtype.kind == "f" else 0
        pixel = np.full(len(self.names), default if self.nodata is None else self.nodata, dtype)
        if self.alpha_index is not None:
            pixel[self.alpha_index] = 0
        return pixel

    def apply_palette(self, values: Array) -> Array:
        """Convert palette indices to RGB."""
        table = np.zeros((max(256, len(self.palette or ())), 3), np.uint8)
        for index, color in (self.palette or {}).items():
            table[index] = color[:3]
        return table[values[..., 0]]

    @cached_property
    def rgb_indices(self) -> list[int] | None:
        """The zero-based indices of red, green and blue, or None if they are ambiguous."""
        indices = [index for color in RGB if (index := self.find_index(color)) is not None]
        if len(indices) == 3:
            return indices
        data_indices = [index for index in range(len(self.names)) if index != self.alpha_index]
        return data_indices if len(data_indices) == 3 else None


@dataclass(frozen=True)
class RawOptions:
    """Options for developing camera RAW to linear RGB."""

    stops: float = 0.0
    """Exposure compensation. At 0, white is the sensor's saturation level."""
    clip_fraction: float | None = None
    """If set, each image is brightened until this fraction of its pixels clip."""
    use_ahd: bool = False
    """Whether to demosaic with LibRaw's AHD algorithm."""

    @property
    def exposure(self) -> tuple[float, float | None]:
        return self.stops, self.clip_fraction


class Image(ABC):
    """A photo or a raster. Opening one reads only its header. Instances are thread-safe."""

    format: str
    dtype: np.dtype[Any]
    band_names: tuple[str, ...]
    bits: int | None = None
    """The significant bits per value, if the file declares fewer than `dtype` has."""
    nodata: float | None = None
    declared_georef: Georef | None = None
    metadata: ImageMetadata = ImageMetadata()
    is_striped: bool = False
    """Whether reading any pixel decodes whole rows."""
    block_px: int | None = None
    """The side of the aligned windows in which it must be read to avoid repeated work."""
    is_raw: bool = False
    is_subsampled: bool = False
    """Whether it is a JPEG with chroma subsampling."""

    def __init__(self, path: Path, stored_size: tuple[int, int], orientation: int = 1) -> None:
        self.path = path
        self.stored_size = stored_size
        self.orientation = orientation
        self._orientation_flags = _ORIENTATION_FLAGS.get(orientation, (False, False, False))
        self.width, self.height = stored_size[::-1] if self._orientation_flags[2] else stored_size

    @property
    def files(self) -> list[Path]:
        return [self.path]

    @cached_property
    def georef(self) -> Georef | None:
        """The validated georeference. It loads PROJ; use `declared_georef` only to copy it."""
        with wrap_read_errors(self.path, "an image"):
            if self.declared_georef and not all(size > 0 for size in self.declared_georef.gsd_m):
                raise ValueError("its coordinates lie outside its CRS; correct the georeference")
        return self.declared_georef

    @property
    def bounds(self) -> Window:
        return Window(0, 0, self.width, self.height)

    @property
    @abstractmethod
    def camera(self) -> Camera | None: ...

    @property
    def gsd_m(self) -> tuple[float, float] | None:
        """Meters per pixel along x and y, from the georeference or else the camera's height."""
        if self.georef:
            return self.georef.gsd_m
        size = self.metadata.gsd_m or (self.camera and self.camera.gsd_m)
        return (size, size) if size else None

    def read(
        self, window: tuple[int, int, int, int] | None = None, all_bands: bool = False
    ) -> Pixels:
        """Read `window`, or the whole image. It is (x0, y0, x1, y1), exclusive of x1 and y1.

        With `all_bands`, return the stored values that `bands` describes instead of RGB.
        """
        x0, y0, x1, y1 = window = Window(*window or self.bounds)
        if not (0 <= x0 <= x1 <= self.width and 0 <= y0 <= y1 <= self.height):
            raise UsageError(
                f"{self.path}: expected a window (x0, y0, x1, y1) within {tuple(self.bounds)},"
                f" got {tuple(window)}"
            )
        flip_rows, flip_columns, swap = self._orientation_flags
        pixels = self._read_stored(self._to_stored_window(window), all_bands)
        pixels = pixels.map(lambda a: a[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1])
        return pixels.map(lambda array: array.swapaxes(0, 1)) if swap else pixels

    @property
    @abstractmethod
    def bands(self) -> BandInfo: ...

    @property
    @abstractmethod
    def tags(self) -> ImageTags: ...

    def develop_raw(self, size: tuple[int, int] | None) -> Image | None:
        """Return linear RGB from RAW data, at `size` if possible, or None for other formats."""
        return None

    def is_sparse_window(self, window: Window) -> bool:
        """Return whether the file's block index shows that `window` has no stored data."""
        return False

    def open_reduced(self, factor: float) -> Image:
        """Return a version up to `factor` times smaller, if that is faster to decode."""
        return self

    def preload(self) -> None:
        """Do the one-time decoding that the first read would otherwise do."""
        return

    @abstractmethod
    def check_complete(self) -> None:
        """Raise if the file is truncated, reading as little of it as the format allows."""

    def close(self) -> None:
        return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @abstractmethod
    def _read_stored(self, window: Window, all_bands: bool) -> Pixels: ...

    def _to_stored_window(self, window: Window) -> Window:
        flip_rows, flip_columns, swap = self._orientation_flags
        x0, y0, x1, y1 = (window.y0, window.x0, window.y1, window.x1) if swap else window
        width, height = self.stored_size
        if flip_columns:
            x0, x1 = width - x1, width - x0
        if flip_rows:
            y0, y1 = height - y1, height - y0
        return Window(x0, y0, x1, y1)
