"""Photos: 8-bit JPEG, PNG, WebP and BMP files, decoded whole."""

import math
import threading
from copy import copy
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image as PilImage
from PIL import JpegImagePlugin

from uavcv.core.errors import UavcvError, format_size, wrap_read_errors
from uavcv.imagery import metadata
from uavcv.imagery.camera import Camera
from uavcv.imagery.exif import ImageTags, disable_pillow_limit, format_exif
from uavcv.imagery.image import RGB, BandInfo, Image, Pixels
from uavcv.imagery.jpeg import check_jpeg, decode_jpeg
from uavcv.imagery.metadata import ImageMetadata
from uavcv.imagery.vendor_tags import read_camera
from uavcv.imagery.windows import Window

MAX_PHOTO_PX = 500_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_BAND_NAMES = {"R": "red", "G": "green", "B": "blue", "A": "alpha", "L": "gray", "P": "palette"}
# Maximum compression: JPEG needs one bit per 8 x 8 block; PNG deflates 1-bit pixels 1,032 to 1.
_MAX_PX_PER_BYTE = {"JPEG": 512, "PNG": 8256}


def _find_size_error(pil_image: PilImage.Image, path: Path) -> str | None:
    """Return an error message if the header's size is invalid, before memory is allocated."""
    area = pil_image.width * pil_image.height
    if area > MAX_PHOTO_PX:
        return f"is over {MAX_PHOTO_PX // 10**6} MP; convert it to a TIFF"
    if area > _MAX_PX_PER_BYTE.get(str(pil_image.format), math.inf) * path.stat().st_size:
        return f"is truncated or damaged: it is too small to hold {format_size(pil_image.size)} px"
    return None


class PhotoImage(Image):
    dtype = np.dtype(np.uint8)

    def __init__(self, path: Path, bands: tuple[int, ...] | None = None) -> None:
        self._bands, self._reduction = bands, 1
        self._lock = threading.Lock()
        self._pixels: dict[bool, Pixels] = {}
        with wrap_read_errors(path, "an image"), self._open(path) as pil_image:
            self.format = "JPEG" if pil_image.format == "MPO" else str(pil_image.format)
            self.band_names = tuple(_BAND_NAMES.get(band, band) for band in pil_image.getbands())
            self._mode = "RGBA" if pil_image.has_transparency_data else pil_image.mode
            self.metadata = ImageMetadata.from_text(
                pil_image.info.get(metadata.METADATA_KEY) or pil_image.info.get("comment")
            )
            self._xmp = pil_image.info.get("xmp", b"").decode(errors="replace")
            # A PNG's own `getexif` decodes the pixels, in case the tags come after them.
            self._exif_directory = PilImage.Image.getexif(pil_image)
            self._exif = format_exif(self._exif_directory)
            self.is_subsampled = (
                self.format == "JPEG" and JpegImagePlugin.get_sampling(pil_image) > 0
            )
            orientation = self._exif.get("Orientation", "1")
            super().__init__(path, pil_image.size, int(orientation) if orientation.isdigit() else 1)

    def _open(self, path: Path) -> PilImage.Image:
        with disable_pillow_limit():
            pil_image = PilImage.open(path, formats=_FORMATS)
        if reason := _find_size_error(pil_image, path):
            pil_image.close()
            raise UavcvError(f"{path}: {reason}")
        if self._reduction > 1:
            pil_image.draft(
                None, (pil_image.width // self._reduction, pil_image.height // self._reduction)
            )
        return pil_image

    @cached_property
    def camera(self) -> Camera | None:
        has_tags = self._exif or self._xmp
        return read_camera(self._exif, self._xmp, self.stored_size) if has_tags else None

    @property
    def tags(self) -> ImageTags:
        return ImageTags.from_exif(self._exif_directory, self._xmp).rescale(
            1, (self.width, self.height)
        )

    def open_reduced(self, factor: float) -> Image:
        # libjpeg decodes at a half, a quarter or an eighth for a fraction of the cost.
        reductions = [
            reduction
            for reduction in (8, 4, 2)
            if reduction <= factor and self.width % reduction == self.height % reduction == 0
        ]
        if self.format != "JPEG" or self._reduction > 1 or not reductions:
            return self
        reduced = copy(self)  # Parsing the header again takes a third of a small tile's time.
        reduced._reduction, reduced._pixels = reductions[0], {}
        vars(reduced).pop("camera", None)
        width, height = (side // reductions[0] for side in self.stored_size)
        Image.__init__(reduced, self.path, (width, height), self.orientation)
        return reduced

    def preload(self) -> None:
        self._get_pixels()

    def check_complete(self) -> None:
        with wrap_read_errors(self.path, "an image"), self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - 8))
            has_end_marker = file.read().endswith((b"\xff\xd9", b"IEND\xaeB`\x82"))
        if not has_end_marker:  # Some cameras append vendor data.
            self.open_reduced(8).preload()

    def close(self) -> None:
        self._pixels.clear()

    @cached_property
    def bands(self) -> BandInfo:
        if self._mode == "P":
            with wrap_read_errors(self.path, "an image"), self._open(self.path) as pil_image:
                # `getpalette` would decode the pixels.
                stored = pil_image.palette if self.format == "PNG" else None
                palette_values = list(stored.getdata()[1]) if stored else pil_image.getpalette()
                colors = np.reshape(palette_values or [], (-1, 3)).tolist()
            return BandInfo(("palette",), palette=dict(enumerate(map(tuple, colors))))
        return BandInfo(
            {"L": ("gray",), "1": ("gray",), "RGBA": (*RGB, "alpha")}.get(self._mode, RGB)
        )

    def _read_stored(self, window: Window, all_bands: bool) -> Pixels:
        return self._get_pixels(all_bands).crop(window, Window(0, 0, *self.stored_size))

    def _get_pixels(self, all_bands: bool = False) -> Pixels:
        with self._lock:
            if all_bands not in self._pixels:
                self._pixels[all_bands] = self._decode(all_bands)
            return self._pixels[all_bands]

    def _decode(self, all_bands: bool) -> Pixels:
        preserved_modes = {"RGBA": "RGBA", **({"P": "P", "L": "L", "1": "L"} if all_bands else {})}
        mode = preserved_modes.get(self._mode, "RGB")
        array = None
        with wrap_read_errors(self.path, "an image"):
            if self.format == "JPEG" and mode == "RGB" and self._mode != "CMYK":
                # The same libjpeg, without Pillow's two copies.
                array = decode_jpeg(self.path.read_bytes(), self.stored_size)
            elif self.format == "JPEG":
                check_jpeg(self.path.read_bytes())
            if array is None:
                with self._open(self.path) as pil_image:
                    converted = pil_image if pil_image.mode == mode else pil_image.convert(mode)
                    array = np.atleast_3d(np.asarray(converted))
        valid_mask = array[..., 3] > 0 if mode == "RGBA" and not array[..., 3].all() else None
        if all_bands:
            return Pixels(array, valid_mask)
        if self._bands and max(self._bands) > array.shape[2]:
            raise UavcvError(f"{self.path}: has no band {max(self._bands)}; check --bands")
        rgb = array[..., np.resize(self._bands, 3) - 1] if self._bands else array[..., :3]
        return Pixels(rgb, valid_mask)
