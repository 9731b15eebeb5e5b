"""Writing TIFF and GeoTIFF."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from PIL import TiffImagePlugin, TiffTags
from rasterio.enums import ColorInterp

from uavcv.core.errors import UavcvError
from uavcv.core.output import check_disk_space
from uavcv.imagery import metadata
from uavcv.imagery.exif import ImageTags
from uavcv.imagery.files import open_image
from uavcv.imagery.image import RGB, Pixels
from uavcv.imagery.profile import RasterProfile
from uavcv.imagery.raster import use_gdal_env
from uavcv.imagery.windows import Window

WindowWriter = Callable[[Window, Pixels], None]

_DEFLATE = {"compress": "deflate", "zlevel": 1}
_TIE_POINT, _MATRIX = 33922, 34264
_header_cache: dict[str, bytes] = {}


@contextmanager
def open_compressed_writer(
    path: Path,
    size: tuple[int, int],
    dtype: Any,
    profile: RasterProfile,
    is_masked: bool = False,
    strip_rows: int | None = None,
) -> Iterator[WindowWriter]:
    """Yield a function that writes one window of a deflated TIFF of any size.

    `is_masked` adds a mask band if neither alpha nor a nodata value is available. The file is tiled
    unless `strip_rows` is given.
    """
    layout = {"blockysize": strip_rows} if strip_rows else {"tiled": True}
    check_disk_space(path)  # GDAL corrupts its memory if it cannot write the tags.
    path.unlink()
    with _open_gdal_writer(
        str(path.absolute()), size, dtype, profile, is_masked, True, **layout
    ) as write_window:
        yield write_window
    # GDAL writes its last blocks as it closes, and does not raise if that fails.
    try:
        with open_image(path) as image:
            image.check_complete()
    except UavcvError:
        raise OSError("the written file is incomplete; check the free disk space") from None


@contextmanager
def open_uncompressed_writer(
    path: Path, size: tuple[int, int], dtype: Any, profile: RasterProfile
) -> Iterator[WindowWriter]:
    """Yield a window writer for an uncompressed TIFF under 4 GB that keeps the camera's tags."""
    (width, height), band_count = size, len(profile.bands.names)
    tiff_header = _build_tiff_header((height, width, band_count), np.dtype(dtype), profile)
    pixel_bytes = band_count * np.dtype(dtype).itemsize

    def write_window(window: Window, pixels: Pixels) -> None:
        for row_index, rows in enumerate([pixels.rgb] if window.width == width else pixels.rgb):
            file.seek(
                len(tiff_header) + ((window.y0 + row_index) * width + window.x0) * pixel_bytes
            )
            file.write(np.ascontiguousarray(rows).data)

    with path.open("wb") as file:
        file.write(tiff_header)
        yield write_window


def encode_tiff(pixels: Pixels, profile: RasterProfile, compress: bool) -> list[Any]:
    """Return the content of a complete TIFF file, as chunks."""
    (height, width), dtype = pixels.rgb.shape[:2], pixels.rgb.dtype
    is_masked = pixels.valid_mask is not None and _needs_mask(profile, dtype)
    if not compress and not is_masked:
        return [
            _build_tiff_header(pixels.rgb.shape, dtype, profile),
            np.ascontiguousarray(pixels.rgb).data,
        ]
    with rasterio.MemoryFile() as memory:
        with _open_gdal_writer(
            memory.name, (width, height), dtype, profile, is_masked, compress
        ) as write_window:
            write_window(Window(0, 0, width, height), pixels)
        return [memory.read()]


def _build_tiff_header(
    shape: tuple[int, ...], dtype: np.dtype[Any], profile: RasterProfile
) -> bytes:
    """Return the bytes that precede the pixels of an uncompressed TIFF.

    GDAL takes ten times as long per tile as the disk write, so its tags are cached and reused for
    tiles that differ only in their origin.
    """
    georef, (height, width) = profile.georef, shape[:2]
    camera_tags = profile.tags
    profile = replace(profile, tags=ImageTags(text=profile.tags.text))
    axes = georef and (georef.crs, georef.transform.column_vectors[:2])
    key = repr((shape, dtype, axes, profile.bands, profile.metadata, profile.tags))
    if (template := _header_cache.get(key)) is None:
        with rasterio.MemoryFile() as memory:
            options = {
                "blockysize": height,
                "sparse_ok": True,
                "endianness": "little",
                "bigtiff": "no",
            }
            with _open_gdal_writer(
                memory.name, (width, height), dtype, profile, False, False, **options
            ):
                pass
            if len(_header_cache) > 16:
                _header_cache.clear()
            template = _header_cache[key] = memory.read()
    tags = TiffImagePlugin.ImageFileDirectory_v2(template[:8])
    (file := io.BytesIO(template)).seek(tags.next)
    tags.load(file)
    tags.tagtype[TiffImagePlugin.STRIPOFFSETS] = tags.tagtype[TiffImagePlugin.STRIPBYTECOUNTS] = (
        TiffTags.LONG
    )
    tag_values = {
        **camera_tags.exif,
        **tags,
        **({TiffImagePlugin.XMP: camera_tags.xmp.encode()} if camera_tags.xmp else {}),
    }
    tag_values |= {
        TiffImagePlugin.STRIPOFFSETS: 0,
        TiffImagePlugin.STRIPBYTECOUNTS: math.prod(shape) * dtype.itemsize,
    }
    if georef:
        a, b, c, d, e, f = tuple(georef.transform)[:6]
        geo_tags = {_TIE_POINT: (0, 0, 0, c, f, 0), _MATRIX: (a, b, 0, c, d, e, 0, f, *[0] * 7, 1)}
        tag_values |= {
            tag: tuple(map(float, values)) for tag, values in geo_tags.items() if tag in tag_values
        }
    tags.update(tag_values)
    tags.save(file := io.BytesIO())
    return file.getvalue()


def _needs_mask(profile: RasterProfile, dtype: Any) -> bool:
    return (
        profile.bands.alpha_index is None
        and profile.bands.nodata is None
        and np.dtype(dtype).kind != "f"
    )


@contextmanager
def _open_gdal_writer(
    name: str,
    size: tuple[int, int],
    dtype: Any,
    profile: RasterProfile,
    is_masked: bool,
    compress: bool,
    **options: Any,
) -> Iterator[WindowWriter]:
    def write_window(window: Window, pixels: Pixels) -> None:
        ranges = ((window.y0, window.y1), (window.x0, window.x1))
        file.write(pixels.rgb.transpose(2, 0, 1), window=ranges)
        if is_masked and _needs_mask(profile, dtype):
            valid_mask = (
                np.ones(pixels.rgb.shape[:2], bool)
                if pixels.valid_mask is None
                else pixels.valid_mask
            )
            file.write_mask(valid_mask, window=ranges)

    gdal_profile = _make_gdal_profile(profile, size, np.dtype(dtype), compress) | options
    with use_gdal_env(), rasterio.io.DatasetWriter(name, "w", **gdal_profile) as file:
        _write_metadata(file, profile)
        yield write_window


def _make_gdal_profile(
    profile: RasterProfile, size: tuple[int, int], dtype: Any, compress: bool
) -> dict[str, Any]:
    bands = profile.bands
    is_rgb = bands.rgb_indices == [0, 1, 2] or bands.names[:3] == RGB
    gdal_profile: dict[str, Any] = {
        "driver": "GTiff",
        "width": size[0],
        "height": size[1],
        "bigtiff": "if_safer",
    }
    gdal_profile |= {"count": len(bands.names), "dtype": dtype, "nodata": bands.nodata}
    gdal_profile["photometric"] = "palette" if bands.palette else "rgb" if is_rgb else "minisblack"
    # By default, GDAL marks a fourth band as alpha, even if it is near infrared.
    gdal_profile["alpha"] = "yes" if bands.alpha_index == (3 if is_rgb else 1) else "unspecified"
    if profile.georef:
        gdal_profile |= {"crs": profile.georef.crs, "transform": profile.georef.transform}
    if compress:
        gdal_profile |= _DEFLATE | {"predictor": 3 if dtype.kind == "f" else 2}
    return gdal_profile


def _write_metadata(file: Any, profile: RasterProfile) -> None:
    bands, image_metadata = profile.bands, profile.metadata
    if bands.bits and not image_metadata.white:  # Most TIFF readers do not support packed bits.
        image_metadata = replace(image_metadata, white=2**bands.bits - 1)
    file.update_tags(**profile.tags.gdal_tags, **{metadata.METADATA_KEY: image_metadata.to_text()})
    if "=" in profile.tags.xmp:  # rasterio joins a key and its value with that sign.
        key, _, value = profile.tags.xmp.partition("=")
        file.update_tags(ns="xml:XMP", **{key: value})
    if bands.palette:
        file.write_colormap(1, bands.palette)
    elif bands.names not in (RGB, (*RGB, "alpha")):
        file.colorinterp = [
            ColorInterp.__members__.get(name, ColorInterp.undefined) for name in bands.names
        ]
    if any(bands.descriptions):
        file.descriptions = bands.descriptions
    if bands.units:
        file.units = [unit or "" for unit in bands.units]
    for band, wavelength_nm in enumerate(bands.wavelengths_nm, 1):
        if wavelength_nm:
            file.update_tags(band, wavelength=wavelength_nm, wavelength_units="Nanometers")
    if bands.scales:
        file.scales, file.offsets = bands.scales, bands.offsets
