"""Images that are computed lazily from other images, window by window."""

from dataclasses import replace
from typing import Any

import numpy as np

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError
from uavcv.imagery.camera import Camera
from uavcv.imagery.color_spaces import COLOR_SPACES, LINEAR, SRGB, ColorSpace
from uavcv.imagery.exif import ImageTags
from uavcv.imagery.image import RGB, BandInfo, Image, Pixels
from uavcv.imagery.normalization import estimate_white_level
from uavcv.imagery.resampling import ResampleAxis, resample_area
from uavcv.imagery.windows import Window, split_into_strips

_CHUNK_PX = 2**21


class DerivedImage(Image):
    """An EXIF-transposed RGB image with the same ground extent as its source, at any size."""

    band_names = RGB

    def __init__(self, source: Image, size: tuple[int, int] | None = None) -> None:
        super().__init__(source.path, size or (source.width, source.height))
        self.source, self.format = source, source.format
        self.dtype = np.dtype(np.uint8) if source.band_names[0] == "palette" else source.dtype
        self.is_striped, self.nodata = source.is_striped, source.nodata
        self.scale = x, y = self.width / source.width, self.height / source.height
        georef, gsd_m = source.declared_georef, source.metadata.gsd_m
        self.declared_georef = georef and georef.apply_affine(
            [[x, 0, 0], [0, y, 0]], *self.stored_size
        )
        self.metadata = replace(source.metadata, gsd_m=gsd_m and gsd_m / x)

    @property
    def camera(self) -> Camera | None:
        camera = self.source.camera
        return camera and replace(
            camera, focal_px=camera.focal_px and camera.focal_px * self.scale[0]
        )

    @property
    def gsd_m(self) -> tuple[float, float] | None:
        gsd_xy_m = self.source.gsd_m
        return gsd_xy_m and (gsd_xy_m[0] / self.scale[0], gsd_xy_m[1] / self.scale[1])

    @property
    def tags(self) -> ImageTags:
        return self.source.tags.rescale(self.scale[0], self.stored_size)

    @property
    def bands(self) -> BandInfo:
        return BandInfo(RGB)

    def is_sparse_window(self, window: Window) -> bool:
        edges = np.divide(window, self.scale * 2) + np.array([-1, -1, 2, 2])
        return self.source.is_sparse_window(
            Window(*edges.astype(int).tolist()).clip_to(self.source.bounds)
        )

    def preload(self) -> None:
        self.source.preload()

    def check_complete(self) -> None:
        self.source.check_complete()

    def close(self) -> None:
        self.source.close()


def get_color_space(image: Image) -> ColorSpace:
    """Return the color space in the image's metadata, or sRGB by default."""
    if (space := COLOR_SPACES.get(image.metadata.color_space or SRGB.name)) is None:
        raise UavcvError(f"{image.path}: unknown color space {image.metadata.color_space}")
    return space


class LinearImage(DerivedImage):
    """Linear RGB in float32."""

    def __init__(self, source: Image) -> None:
        super().__init__(source)
        self._space, self._white_level = get_color_space(source), estimate_white_level(source)
        self.dtype = np.dtype(np.float32)
        self.metadata = replace(self.metadata, color_space=LINEAR.name, white=1.0)

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        pixels = self.source.read(window)
        return Pixels(self._space.decode(pixels.rgb, self._white_level), pixels.valid_mask)


class ResizedImage(DerivedImage):
    """A resampled float image. Nodata pixels are excluded from the averages."""

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        source, (x, y) = self.source, self.scale
        x_axis = ResampleAxis(window.x0 / x, 1 / x, window.width, source.width)
        chunks = split_into_strips(window, int(_CHUNK_PX * x * y))
        return Pixels.stack_rows(
            [
                self._resample_chunk(
                    ResampleAxis(chunk.y0 / y, 1 / y, chunk.height, source.height), x_axis
                )
                for chunk in chunks
            ]
        )

    def _resample_chunk(self, y_axis: ResampleAxis, x_axis: ResampleAxis) -> Pixels:
        top = y_axis.source_slice.start
        pixels = self.source.read(
            Window(
                x_axis.source_slice.start, top, x_axis.source_slice.stop, y_axis.source_slice.stop
            )
        )

        def resample_values(values: Array) -> Array:
            return resample_area(
                lambda rows: values[rows.start - top : rows.stop - top], y_axis, x_axis
            )

        if pixels.valid_mask is None:
            return Pixels(resample_values(pixels.rgb))
        coverage = resample_values(pixels.valid_mask[..., None])
        return Pixels(
            resample_values(pixels.rgb * pixels.valid_mask[..., None]) / np.maximum(coverage, 1e-6),
            coverage[..., 0] >= 0.5,
        )


class EncodedImage(DerivedImage):
    """Linear RGB encoded in a color space and a dtype."""

    def __init__(
        self, linear: Image, space: ColorSpace, dtype: Any, white_level: float | None = None
    ) -> None:
        super().__init__(linear)
        self._space = space
        self.dtype = np.dtype(dtype)
        self.nodata = None
        default_white = space.range[1] if self.dtype.kind == "f" else int(np.iinfo(self.dtype).max)
        self.metadata = replace(
            self.metadata, color_space=space.name, white=white_level or default_white
        )

    def encode_pixels(self, linear: Pixels) -> Pixels:
        return Pixels(
            self._space.encode(linear.rgb, self.dtype, self.metadata.white), linear.valid_mask
        )

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        return self.encode_pixels(self.source.read(window))


def to_linear_image(image: Image, size: tuple[int, int] | None = None) -> Image:
    """Return `image` as linear RGB, resized to `size` if given."""
    linear = image.develop_raw(size) or LinearImage(image)
    return linear if size in (None, (linear.width, linear.height)) else ResizedImage(linear, size)


def to_color_space(image: Image, space: ColorSpace) -> Image:
    """Return `image` in `space`, with values from 0 to white. A conversion produces uint16."""
    is_converted = get_color_space(image) is space and not (
        image.dtype.kind == "f" and space.range[0]
    )
    return image if is_converted else EncodedImage(to_linear_image(image), space, np.uint16)


def to_srgb8(image: Image) -> Image:
    return EncodedImage(to_linear_image(image), SRGB, np.uint8)


class InMemoryImage(DerivedImage):
    """An image backed by an array, so that its pixels are computed only once."""

    def __init__(self, source: Image, pixels: Pixels) -> None:
        super().__init__(source, (pixels.rgb.shape[1], len(pixels.rgb)))
        self.pixels, self.is_striped = pixels, False

    def _read_stored(self, window: Window, every_band: bool) -> Pixels:
        return self.pixels.crop(window, self.bounds)


class Canvas:
    """A buffer that assembles a full image from windows."""

    pixels: Pixels

    def __init__(self, bounds: Window) -> None:
        self._bounds = bounds

    def paste(self, window: Window, part: Pixels) -> None:
        if window == self._bounds:
            self.pixels = part
            return
        shape = (self._bounds.height, self._bounds.width)
        slices = window.get_slices(self._bounds)
        if not hasattr(self, "pixels"):
            self.pixels = Pixels(np.empty((*shape, part.rgb.shape[2]), part.rgb.dtype))
        self.pixels.rgb[slices] = part.rgb
        if part.valid_mask is not None:
            valid_mask = (
                np.ones(shape, bool) if self.pixels.valid_mask is None else self.pixels.valid_mask
            )
            valid_mask[slices], self.pixels = part.valid_mask, Pixels(self.pixels.rgb, valid_mask)
