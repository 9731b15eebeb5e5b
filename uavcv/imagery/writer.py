"""Windowed writing of one or more output images in a single pass over their source."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from uavcv.core.errors import UavcvError
from uavcv.core.jobs import map_ordered
from uavcv.imagery.derived import Canvas
from uavcv.imagery.encoders import TIFF_SUFFIXES, ImageEncoder
from uavcv.imagery.image import RGB, BandInfo, Image, Pixels
from uavcv.imagery.nodata import choose_nodata, offset_from_nodata
from uavcv.imagery.profile import RasterProfile
from uavcv.imagery.windows import Window, split_into_blocks, split_into_strips

MAX_IN_MEMORY_PX = 250_000_000
"""The limit for PNG and JPEG, which are encoded in memory."""
_SMALL_PX, _STRIP_PX, _STRIP_ROWS, _BLOCK_PX = 2**22, 2**19, 16, 1024
_MAX_UNCOMPRESSED_BYTES = 4 * 10**9
WindowCallback = Callable[[int, int], None]
"""Receives the completed and the total window count."""


@dataclass(frozen=True)
class OutputSpec:
    image: Image
    profile: RasterProfile
    encoder: ImageEncoder
    transform: Callable[[Pixels], Pixels]
    """Computes the output's pixels from the source's."""

    @classmethod
    def from_image(
        cls,
        image: Image,
        original: Image,
        encoder: ImageEncoder,
        transform: Callable[[Pixels], Pixels] = lambda pixels: pixels,
        keep_gray: bool = False,
    ) -> Self:
        """Describe an output that marks nodata as `original` does: by alpha, value or mask."""
        original_bands, is_float = original.bands, image.dtype.kind == "f"
        is_gray = (
            keep_gray
            and not original_bands.palette
            and len(original_bands.names) - (original_bands.alpha_index is not None) == 1
        )
        nodata, names = original_bands.nodata, ("gray",) if is_gray else RGB
        if image.dtype != original.dtype or original_bands.palette or (is_float and nodata is None):
            nodata = np.nan if is_float else choose_nodata(original, image.dtype)
        alpha = (
            ("alpha",)
            if original_bands.alpha_index is not None and not (is_float and nodata)
            else ()
        )
        bands = BandInfo(
            (*names, *alpha), nodata, is_masked=original_bands.is_masked and not is_float
        )
        gsd_xy_m = None if image.declared_georef or image.camera else image.gsd_m
        metadata = replace(
            image.metadata,
            gsd_m=gsd_xy_m and gsd_xy_m[0],
            color_space=image.metadata.color_space or "srgb",
        )
        metadata = (
            metadata
            if original.orientation == 1
            else replace(metadata, turned=original.orientation)
        )
        return cls(
            image,
            RasterProfile(bands, image.declared_georef, metadata, image.tags),
            encoder,
            transform,
        )

    def to_stored_pixels(self, pixels: Pixels) -> Pixels:
        """Convert source pixels to the output file's bands."""
        pixels, bands = self.transform(pixels), self.profile.bands
        values = pixels.rgb[..., 1:2] if bands.names[0] == "gray" else pixels.rgb
        valid_mask = pixels.valid_mask
        is_float = values.dtype.kind == "f"
        if bands.nodata is not None and not is_float:
            values = offset_from_nodata(values, bands.nodata)
        if bands.alpha_index is not None:
            opaque = 255 if is_float else np.iinfo(values.dtype).max
            values = np.dstack([values, np.full(values.shape[:2], opaque, values.dtype)])
        if valid_mask is None or valid_mask.all():
            return Pixels(values)
        return Pixels(
            np.where(valid_mask[..., None], values, bands.get_fill_value(values.dtype)), valid_mask
        )


@contextmanager
def open_writer(
    path: Path,
    image: Image,
    dtype: np.dtype[Any],
    profile: RasterProfile,
    encoder: ImageEncoder,
    is_striped: bool,
) -> Iterator[Callable[[Window, Pixels], None]]:
    """Yield a function that writes one window of a file with the size of `image`."""
    size = (image.width, image.height)
    area = image.width * image.height
    if encoder.suffix not in TIFF_SUFFIXES:
        if area > MAX_IN_MEMORY_PX:
            raise UavcvError(
                f"{image.path}: {area / 1e6:.0f} MP is too large for that format; write .tif"
            )
        yield (canvas := Canvas(image.bounds)).paste
        with path.open("wb") as file:
            file.writelines(encoder.encode(canvas.pixels, profile))
        return
    from uavcv.imagery import tiff  # Deferred: photos need not wait for GDAL to load.

    is_large = area * len(profile.bands.names) * dtype.itemsize > _MAX_UNCOMPRESSED_BYTES
    is_masked = profile.bands.is_masked
    if is_large or is_masked or encoder.compress or (profile.georef and area > _SMALL_PX):
        rows = _STRIP_ROWS if is_striped else None
        writer = tiff.open_compressed_writer(path, size, dtype, profile, is_masked, rows)
    else:
        writer = tiff.open_uncompressed_writer(path, size, dtype, profile)
    with writer as write:
        yield write


def map_pixels(
    source: Image,
    jobs: int,
    function: Callable[[Pixels], Any],
    on_progress: WindowCallback | None = None,
) -> Iterator[tuple[Window, Any]]:
    """Yield each window and `function` of its pixels, in the fastest order to read."""
    source.preload()
    return _map_windows(source, jobs, lambda window: function(source.read(window)), on_progress)


def _map_windows(
    source: Image, jobs: int, read: Callable[[Window], Any], on_progress: WindowCallback | None
) -> Iterator[tuple[Window, Any]]:
    if source.block_px or (source.declared_georef and not source.is_striped):
        windows = split_into_blocks(source.bounds, source.block_px or _BLOCK_PX)
    else:
        windows = split_into_strips(source.bounds, _STRIP_PX, _STRIP_ROWS)

    results = (
        map_ordered(read, windows, jobs) if jobs > 1 and len(windows) > 1 else map(read, windows)
    )
    for completed_count, pair in enumerate(zip(windows, results, strict=True), 1):
        yield pair
        if on_progress:
            on_progress(completed_count, len(windows))


def read_output_pixels(
    source: Image, outputs: Sequence[OutputSpec], window: Window
) -> list[Pixels]:
    pixels = source.read(window)
    return [output.to_stored_pixels(pixels) for output in outputs]


def save_images(
    source: Image,
    outputs: Sequence[tuple[OutputSpec, Path]],
    jobs: int,
    on_progress: WindowCallback | None = None,
    read: Callable[[Window], list[Pixels]] | None = None,
) -> None:
    """Write all `outputs`. `read`, if given, replaces `read_output_pixels` for each window."""
    if not read:
        source.preload()
        read = partial(read_output_pixels, source, [output for output, _ in outputs])

    with ExitStack() as stack:
        writers = []
        for output, path in outputs:
            image = output.image
            is_striped = output.image.is_striped and not output.image.block_px
            writer = open_writer(
                path, image, image.dtype, output.profile, output.encoder, is_striped
            )
            writers.append(stack.enter_context(writer))
        for window, results in _map_windows(source, jobs, read, on_progress):
            for write, pixels in zip(writers, results, strict=True):
                write(window, pixels)
