"""A RAW file as an Image: 16-bit sRGB by default, or linear RGB from `develop_raw`."""

import io
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import rawpy
from PIL import ExifTags
from PIL import Image as PilImage

from uavcv.core.errors import wrap_read_errors
from uavcv.imagery.camera import Camera
from uavcv.imagery.color_spaces import LINEAR, SRGB
from uavcv.imagery.exif import ImageTags, disable_pillow_limit, format_exif, read_tiff_exif
from uavcv.imagery.image import RGB, BandInfo, Image, Pixels, RawOptions
from uavcv.imagery.metadata import ImageMetadata
from uavcv.imagery.raw.decoder import RawDecoder
from uavcv.imagery.vendor_tags import read_camera
from uavcv.imagery.windows import Window


class RawImage(Image):
    band_names = RGB
    is_raw = True
    dtype = np.dtype(np.uint16)

    def __init__(self, path: Path, raw_options: RawOptions | None = None) -> None:
        self._decoder = decoder = RawDecoder(path, raw_options or RawOptions())
        self.format = "DNG" if decoder.dng else "RAW"
        self.metadata = ImageMetadata(SRGB.name, white=65535, exposure=decoder.options.exposure)
        self.block_px = 768 if decoder.is_dewarped else None  # A warped strip spans many rows.
        super().__init__(path, (decoder.crop.width, decoder.crop.height), decoder.orientation)

    @property
    def bands(self) -> BandInfo:
        return BandInfo(RGB)

    @cached_property
    def _exif_and_xmp(self) -> tuple[PilImage.Exif, str]:
        """Tags from the TIFF structure, or from the JPEG preview for non-TIFF formats."""
        with wrap_read_errors(self.path, "camera RAW"), self.path.open("rb") as file:
            if file.read(4) in (b"II*\0", b"MM\0*"):
                exif = read_tiff_exif(file)
                return exif, bytes(exif.get(ExifTags.Base.XMLPacket, b"")).decode(errors="replace")
        with (
            suppress(rawpy.LibRawError, OSError, TypeError),
            disable_pillow_limit(),
            rawpy.imread(str(self.path)) as raw,
        ):
            preview = PilImage.open(io.BytesIO(raw.extract_thumb().data), formats=["JPEG"])
            return preview.getexif(), preview.info.get("xmp", b"").decode(errors="replace")
        return PilImage.Exif(), ""

    @property
    def camera(self) -> Camera | None:
        return read_camera(format_exif(self._exif_and_xmp[0]), self.tags.xmp, self.stored_size)

    @property
    def tags(self) -> ImageTags:
        tags = ImageTags.from_exif(*self._exif_and_xmp).rescale(
            self.stored_size[0] / self._decoder.crop.width, (self.width, self.height)
        )
        return tags.mark_dewarped() if self._decoder.is_dewarped else tags

    def develop_raw(self, size: tuple[int, int] | None) -> Image:
        linear = self._with_size(size)
        linear.dtype = np.dtype(np.float32)
        linear.metadata = replace(self.metadata, color_space=LINEAR.name, white=1.0)
        return linear

    def open_reduced(self, factor: float) -> Image:
        reductions = (
            n for n in range(int(factor), 1, -1) if self.width % n == self.height % n == 0
        )
        reduction = next(reductions, 1)
        return self._with_size((self.width // reduction, self.height // reduction))

    def _with_size(self, size: tuple[int, int] | None) -> RawImage:
        """Return a copy at `size` if the sensor can be binned to it, and otherwise unresized."""
        resized = copy(self)
        target_size = size and (size[::-1] if self.orientation > 4 else size)
        if target_size and target_size != self.stored_size and self._decoder.can_bin(target_size):
            Image.__init__(resized, self.path, target_size, self.orientation)
        return resized

    def preload(self) -> None:
        self._decoder.load_sensor()

    def check_complete(self) -> None:
        if not self._decoder.dng:  # A DNG's length was checked on opening.
            self._decoder.load_sensor()

    def close(self) -> None:
        self._decoder.close()

    def _read_stored(self, window: Window, all_bands: bool) -> Pixels:
        linear = self._decoder.read_linear(window, self.stored_size)
        return Pixels(linear if self.dtype.kind == "f" else SRGB.encode(linear, self.dtype))
