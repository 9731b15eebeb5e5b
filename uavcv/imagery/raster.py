"""Rasters: anything that GDAL reads, at any size, depth and layout, by window."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import product, zip_longest
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
from PIL import Image as PilImage
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning

from uavcv.core.errors import UavcvError, wrap_read_errors
from uavcv.core.inputs import record_input
from uavcv.core.runtime import ignore_warnings
from uavcv.imagery import metadata
from uavcv.imagery.camera import Camera
from uavcv.imagery.exif import ImageTags, disable_pillow_limit, format_exif, read_tiff_exif
from uavcv.imagery.georef import Georef
from uavcv.imagery.image import MAX_SIDE_PX, RGB, BandInfo, Image, Pixels
from uavcv.imagery.jpeg import check_gdal_jpeg_warnings, check_jpeg
from uavcv.imagery.metadata import ImageMetadata
from uavcv.imagery.nodata import compute_valid_masks
from uavcv.imagery.sidecars import find_crs_sidecars, find_world_file
from uavcv.imagery.spectral import classify_band, parse_wavelength_nm
from uavcv.imagery.vendor_tags import read_camera
from uavcv.imagery.windows import Window

_COPIED_TAG_PREFIXES = ("EXIF_", "TIFFTAG_COPYRIGHT", "TIFFTAG_ARTIST", "TIFFTAG_DATETIME")
_LARGE_SIZE, _MAX_COMPRESSION_RATIO = 2**28, 10_000
_DRIVERS = ["GTiff", "VRT", "PNG", "JPEG", "JP2OpenJPEG", "WEBP", "BMP", "HFA"]


@contextmanager
def use_gdal_env(is_jpeg_checked: bool = False) -> Iterator[None]:
    gdal_env = rasterio.Env(
        GDAL_CACHEMAX=64 * 2**20,  # The default is a twentieth of the machine's memory.
        GDAL_ERROR_ON_LIBJPEG_WARNING=not is_jpeg_checked,  # Or lost data reads as gray.
        GDAL_PNG_WHOLE_IMAGE_OPTIM=False,  # That code path does not detect a truncated PNG.
        CPL_VSIL_CURL_ALLOWED_FILENAME="none",  # A VRT may name a URL as its source.
    )
    with gdal_env, ignore_warnings(NotGeoreferencedWarning):
        yield


def _read_wavelengths_nm(file: Any) -> tuple[float | None, ...]:
    wavelengths_nm = tuple(
        parse_wavelength_nm(description or "", file.tags(band, "IMAGERY") | file.tags(band))
        for band, description in enumerate(file.descriptions, 1)
    )
    return wavelengths_nm if any(wavelengths_nm) else ()


def _read_band_names(file: Any, wavelengths_nm: tuple[float | None, ...]) -> tuple[str, ...]:
    """Return band names. Descriptions take priority: GDAL marks any four bytes as RGBA."""
    descriptions = [(text or "").strip() for text in file.descriptions]
    band_types = list(map(classify_band, descriptions))
    has_color_names = any(band_type in RGB for band_type in band_types)
    return tuple(
        (text.lower() if (has_color_names or band_type) and color.name != "palette" else "")
        or (f"{wavelength_nm:g} nm" if wavelength_nm else color.name)
        for text, band_type, wavelength_nm, color in zip_longest(
            descriptions, band_types, wavelengths_nm, file.colorinterp
        )
    )


class RasterImage(Image):
    def __init__(self, path: Path, bands: tuple[int, ...] | None = None) -> None:
        self._selected_bands, self._xmp = bands, ""
        self._lock, self._read_error = threading.Lock(), ""
        self._is_jpeg_checked = False
        with (
            wrap_read_errors(path, "an image"),
            use_gdal_env(path.suffix.lower() in (".jpg", ".jpeg")),
        ):
            self._file = file = rasterio.io.DatasetReader(str(path.absolute()), driver=_DRIVERS)
            self.format = file.driver
            self.dtype = np.dtype(file.dtypes[0])
            self._check_header(path)
            for name in file.files if file.driver == "VRT" else [path]:
                record_input(name)
            self.nodata = file.nodata
            self._wavelengths_nm = _read_wavelengths_nm(file)
            self.band_names = _read_band_names(file, self._wavelengths_nm)
            self.bits = int(file.tags(1, "IMAGE_STRUCTURE").get("NBITS", 0)) or None
            self.metadata = ImageMetadata.from_text(
                file.tags().get(metadata.METADATA_KEY) or file.tags().get("COMMENT")
            )
            self.is_striped = file.block_shapes[0][1] >= file.width
            self.declared_georef = self._read_georef(path)
            self._exif_directory = (
                PilImage.Exif() if self.declared_georef else self._read_exif(path)
            )
            self._exif = format_exif(self._exif_directory)
        orientation = self._exif.get("Orientation", "1")
        super().__init__(path, file.shape[::-1], int(orientation) if orientation.isdigit() else 1)

    def _check_header(self, path: Path) -> None:
        """Reject an excessive or implausible size before memory is allocated for it."""
        file = self._file
        if max(file.shape) > MAX_SIDE_PX:
            raise UavcvError(f"{path}: is over {MAX_SIDE_PX:,} px on a side; cut it into parts")
        block_bytes = math.prod(file.block_shapes[0]) * file.count * self.dtype.itemsize
        if block_bytes > max(_LARGE_SIZE, _MAX_COMPRESSION_RATIO * path.stat().st_size):
            raise ValueError("it is damaged: it is too small to hold one of its blocks")
        if file.width * file.height > _LARGE_SIZE:
            file.read(1, window=((0, 1), (0, 1)))

    @property
    def files(self) -> list[Path]:
        with use_gdal_env():
            return [Path(name) for name in self._file.files]

    @property
    def gsd_m(self) -> tuple[float, float] | None:
        file = self._file
        if not self.georef and file.crs and not file.transform.is_identity:  # A local CRS.
            meters_per_unit = file.crs.units_factor[1]
            return file.res[0] * meters_per_unit, file.res[1] * meters_per_unit
        return super().gsd_m

    def _read_georef(self, path: Path) -> Georef | None:
        file = self._file
        crs, transform = file.crs, file.transform
        for sidecar in () if crs else find_crs_sidecars(path):
            text = sidecar.read_text("utf-8-sig")
            if sidecar.suffix.lower() == ".xml":  # GDAL opens only the lowercase .aux.xml.
                root = ElementTree.fromstring(text)
                text = root.findtext("SRS", "")
                if transform.is_identity and (numbers := root.findtext("GeoTransform")):
                    transform = rasterio.Affine.from_gdal(*map(float, numbers.split(",")))
            crs = crs or (text.strip() and rasterio.CRS.from_wkt(text.strip()))
        if crs and transform.is_identity and (world_file := find_world_file(path)):
            raise ValueError(f"{world_file.name} is not six lines of numbers in plain ASCII")
        if not (crs and (crs.is_projected or crs.is_geographic)) or transform.is_identity:
            return None
        return Georef(transform, crs.to_wkt(), file.width, file.height)

    def _read_exif(self, path: Path) -> PilImage.Exif:
        """Read EXIF with Pillow, since GDAL omits the orientation and sometimes other tags."""
        if self.format in ("PNG", "JPEG"):
            with disable_pillow_limit(), PilImage.open(path, formats=[self.format]) as pil_image:
                self._xmp = pil_image.info.get("xmp", b"").decode(errors="replace")
                return PilImage.Image.getexif(pil_image)
        with path.open("rb") as file:  # Cameras do not write BigTIFF.
            return read_tiff_exif(file) if file.read(4) in (b"II*\0", b"MM\0*") else PilImage.Exif()

    @cached_property
    def tags(self) -> ImageTags:
        with self._lock, use_gdal_env():
            dataset_tags = self._file.tags()
            xmp = "".join(self._file.tags(ns="xml:XMP").values())
        text = {
            key: value
            for key, value in dataset_tags.items()
            if key.startswith(_COPIED_TAG_PREFIXES)
        }
        tags = replace(ImageTags.from_exif(self._exif_directory, xmp or self._xmp), text=text)
        return tags.rescale(1, (self.width, self.height))

    @cached_property
    def camera(self) -> Camera | None:
        if self.declared_georef:
            return None
        copied_tags = {key.removeprefix("EXIF_"): text for key, text in self.tags.text.items()}
        return read_camera(copied_tags | self._exif, self.tags.xmp, self.stored_size)

    @cached_property
    def bands(self) -> BandInfo:
        file = self._file
        is_scaled = set(self._file.scales) != {1} or any(self._file.offsets)
        palette = file.colormap(1) if self.band_names[0] == "palette" else None
        scales, offsets = (file.scales, file.offsets) if is_scaled else ((), ())
        is_masked = file.mask_flag_enums[0] == [MaskFlags.per_dataset]
        properties = (
            self.nodata,
            self.bits,
            palette,
            file.descriptions,
            scales,
            offsets,
            is_masked,
            self._wavelengths_nm,
            file.units if any(file.units) else (),
        )
        return BandInfo(self.band_names, *properties)

    @cached_property
    def _rgb_bands(self) -> list[int]:
        """The one-based indices of the red, green and blue bands, or of the one gray band."""
        names = self.band_names
        if self.dtype.kind not in "uif":
            raise UavcvError(f"{self.path}: expected integer or float pixels, got {self.dtype}")
        if self._selected_bands:
            if max(self._selected_bands) > len(names):
                raise UavcvError(
                    f"{self.path}: has no band {max(self._selected_bands)}; check --bands"
                )
            return list(self._selected_bands)
        if rgb_indices := self.bands.rgb_indices:
            return [index + 1 for index in rgb_indices]
        if len(self._data_bands) == 1:
            return self._data_bands
        raise UavcvError(
            f"{self.path}: it is unclear which of its {len(names)} bands are red, green and blue;"
            " pass --bands, such as --bands 1,2,3"
        )

    @cached_property
    def _data_bands(self) -> list[int]:
        return [band for band in self._file.indexes if band != self._alpha_band]

    @cached_property
    def _alpha_band(self) -> int | None:
        masks = (band for band, name in enumerate(self.band_names, 1) if name == "alpha")
        return next((band for band in masks if band not in (self._selected_bands or ())), None)

    @contextmanager
    def _lock_for_read(self) -> Iterator[None]:
        """Serialize reads. An error is permanent, since GDAL may cache partly decoded blocks."""
        with self._lock:
            if self._read_error:
                raise UavcvError(self._read_error)
            try:
                with wrap_read_errors(self.path, "an image"), use_gdal_env(self.format == "JPEG"):
                    if self.format == "JPEG" and not self._is_jpeg_checked:
                        check_jpeg(self.path.read_bytes())
                        self._is_jpeg_checked = True
                    with nullcontext() if self._is_jpeg_checked else check_gdal_jpeg_warnings():
                        yield
            except UavcvError as error:
                self._read_error = str(error)
                raise

    def check_complete(self) -> None:
        width, height = self.stored_size
        with self._lock_for_read():
            self._file.read(window=((height - 1, height), (width - 1, width)))

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def is_sparse_window(self, window: Window) -> bool:
        if self.format != "GTiff":
            return False
        x0, y0, x1, y1 = self._to_stored_window(window)
        with self._lock:
            height, width = self._file.block_shapes[0]
            blocks = product(
                self._data_bands,
                range(x0 // width, math.ceil(x1 / width)),
                range(y0 // height, math.ceil(y1 / height)),
            )
            # GDAL presents a file of one huge strip as rows, and only the first has an offset.
            is_absent = height > 1 and not any(
                self._file.get_tag_item(f"BLOCK_OFFSET_{x}_{y}", "TIFF", bidx=band)
                for band, x, y in blocks
            )
        return is_absent and self._has_block_index

    @cached_property
    def _has_block_index(self) -> bool:
        """True, or raises if the block index is corrupt, which makes every block appear sparse."""
        self.check_complete()
        return True

    def _read_stored(self, window: Window, all_bands: bool) -> Pixels:
        ranges = ((window.y0, window.y1), (window.x0, window.x1))
        with self._lock_for_read():
            bands = self._file.indexes if all_bands else self._rgb_bands
            values = np.empty((window.height, window.width, len(bands)), self.dtype)
            self._file.read(bands, window=ranges, out=values.transpose(2, 0, 1))
            masks = []
            if self._alpha_band:
                alpha = (
                    values[..., self._alpha_band - 1]
                    if all_bands
                    else self._file.read(self._alpha_band, window=ranges)
                )
                masks.append(alpha > 0)
            elif self.bands.is_masked:
                masks.append(self._file.read_masks(1, window=ranges) > 0)
            palette = self.bands.palette
        planes = zip(bands, values.transpose(2, 0, 1), strict=True)
        masks += compute_valid_masks(
            [plane for band, plane in planes if band != self._alpha_band], self.nodata
        )
        valid_mask = np.logical_and.reduce(masks) if not all(mask.all() for mask in masks) else None
        if all_bands:
            return Pixels(values, valid_mask)
        if palette is not None:
            return Pixels(self.bands.apply_palette(values), valid_mask)
        if valid_mask is not None and self.dtype != np.uint8:
            values[~valid_mask] = 0  # NaN or -9999 would spread when resampled.
        return Pixels(values if values.shape[2] == 3 else values.repeat(3, axis=2), valid_mask)
