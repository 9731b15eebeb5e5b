"""Image encoders that preserve bands, bit depth, nodata and georeference."""

import struct
import zlib
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

from uavcv.core.boxes import Array
from uavcv.core.errors import UavcvError
from uavcv.imagery import metadata
from uavcv.imagery.georef import Georef
from uavcv.imagery.image import RGB, BandInfo, Image, Pixels
from uavcv.imagery.profile import RasterProfile

TIFF_SUFFIXES, JPEG_SUFFIXES = (".tif", ".tiff"), (".jpg", ".jpeg")
SIDECAR_SUFFIX = ".aux.xml"
_XMP_HEADER, _MAX_SEGMENT_BYTES = b"http://ns.adobe.com/xap/1.0/\0", 65_500


@dataclass(frozen=True)
class ImageEncoder:
    suffix: str
    quality: int = 95
    """JPEG quality. At 90 and above, chroma is not subsampled."""
    compress: bool = False
    """Whether to deflate a TIFF, which saves a third of the size and takes three times as long."""
    is_subsampled: bool = False
    """Whether to subsample JPEG chroma at any quality, to match the source."""

    def check_supported(self, name: Path, dtype: Any, bands: BandInfo | None = None) -> None:
        """Raise if the format would lose bit depth or bands."""
        depths = ("uint8",) if self.suffix in JPEG_SUFFIXES else ("uint8", "uint16")
        band_count = len(bands.names) - (bands.alpha_index is not None) if bands else 3
        if self.suffix not in TIFF_SUFFIXES and (
            np.dtype(dtype).name not in depths or band_count not in (1, 3)
        ):
            raise UavcvError(
                f"{name}: {self.suffix} cannot hold {band_count} bands of {np.dtype(dtype)};"
                " write .tif"
            )

    def encode(self, pixels: Pixels, profile: RasterProfile) -> list[Any]:
        """Return the file's content as chunks. PNG and JPEG need a sidecar for a georeference."""
        if self.suffix in TIFF_SUFFIXES:
            from uavcv.imagery import tiff  # Deferred: photos need not wait for GDAL to load.

            return tiff.encode_tiff(pixels, profile, self.compress)
        if self.suffix in JPEG_SUFFIXES:
            return _encode_jpeg(
                pixels.rgb, profile, self.quality, self.is_subsampled or self.quality < 90
            )
        return _encode_png(pixels, profile)


def get_default_suffix(image: Image) -> str:
    """Return the suffix for a copy: .jpg for a JPEG, .png for other photos, otherwise .tif."""
    suffix_by_format = {"JPEG": JPEG_SUFFIXES[0], "PNG": ".png", "WEBP": ".png", "BMP": ".png"}
    return (
        TIFF_SUFFIXES[0]
        if image.declared_georef
        else suffix_by_format.get(image.format, TIFF_SUFFIXES[0])
    )


def encode_sidecar(georef: Georef) -> bytes:
    """Return the GDAL `.aux.xml` content that georeferences a PNG or a JPEG."""
    coefficients = ", ".join(map(repr, georef.transform.to_gdal()))
    elements = f"<SRS>{escape(georef.crs)}</SRS><GeoTransform>{coefficients}</GeoTransform>"
    return f"<PAMDataset>{elements}</PAMDataset>\n".encode()


def _encode_jpeg(
    values: Array, profile: RasterProfile, quality: int, is_subsampled: bool
) -> list[Any]:
    bands, tags = profile.bands, profile.tags
    if bands.palette:
        values = bands.apply_palette(values)
    elif bands.names != RGB:
        values = values.take(bands.rgb_indices or [0], axis=2)
    space, sampling = (
        ("RGB", "420" if is_subsampled else "444") if values.shape[2] == 3 else ("GRAY", "Gray")
    )
    rows = (
        values
        if values[0].flags.c_contiguous and values.strides[0] > 0
        else np.ascontiguousarray(values)
    )
    jpeg = memoryview(simplejpeg.encode_jpeg(rows, quality, space, sampling))
    segments = [
        (0xE1, b"Exif\0\0", tags.exif_bytes),
        (0xE1, _XMP_HEADER, tags.xmp.encode()),
        (0xFE, b"", profile.metadata.to_text().encode()),
    ]
    inserted = [
        struct.pack(">BBH", 0xFF, marker, len(start + data) + 2) + start + data
        for marker, start, data in segments
        if 0 < len(data) < _MAX_SEGMENT_BYTES
    ]
    return [jpeg[:20], *inserted, jpeg[20:]]  # After the SOI marker and the JFIF segment.


def _encode_png(pixels: Pixels, profile: RasterProfile) -> list[Any]:
    import cv2  # Several times as fast as Pillow, and it writes 16 bits.

    values, bands, tags = pixels.rgb, profile.bands, profile.tags
    if bands.palette:
        gray = cv2.imencode(".png", values)[1].tobytes()
        png = gray[:8] + _pack_png_chunk(b"IHDR", gray[16:25] + b"\3" + gray[26:29]) + gray[33:]
        chunks = [_pack_png_chunk(b"PLTE", bands.apply_palette(np.arange(256)[:, None]).tobytes())]
    else:
        alpha = [] if bands.alpha_index is None else [values[..., bands.alpha_index]]
        if not alpha and bands.is_masked and pixels.valid_mask is not None:
            alpha = [pixels.valid_mask * values.dtype.type(np.iinfo(values.dtype).max)]
        if bands.names == RGB and not alpha:
            bgr = cv2.cvtColor(values, cv2.COLOR_RGB2BGR)
        else:
            order = bands.rgb_indices or [0] * (3 if alpha else 1)
            bgr = np.dstack([*(values[..., band] for band in order[::-1]), *alpha])
        # Aerial imagery has few repeated strings, and searching for them takes a fifth of the time.
        parameters = [cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_HUFFMAN_ONLY]
        png = cv2.imencode(".png", bgr, parameters)[1].tobytes()
        chunks = []
    chunks += [
        _pack_png_chunk(b"tEXt", f"{metadata.METADATA_KEY}\0{profile.metadata.to_text()}".encode())
    ]
    chunks += [_pack_png_chunk(b"eXIf", tags.exif_bytes)] if tags.exif else []
    chunks += (
        [_pack_png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + tags.xmp.encode())]
        if tags.xmp
        else []
    )
    return [png[:33], *chunks, png[33:]]


def _pack_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    """Pack a chunk, for insertion after the PNG's 33 bytes of signature and IHDR."""
    return (
        struct.pack(">I", len(data))
        + chunk_type
        + data
        + struct.pack(">I", zlib.crc32(chunk_type + data))
    )
