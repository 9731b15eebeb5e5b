"""8-bit sRGB thumbnails of an image and of its objects."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError
from uavcv.imagery.image import Pixels
from uavcv.imagery.normalization import estimate_white_level, to_float_image
from uavcv.imagery.stretch import open_display_image
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window
from uavcv.render.text import Canvas


class ThumbnailRenderer:
    def __init__(self, path: Path) -> None:
        self.image = open_display_image(path)
        self._white_level = estimate_white_level(self.image)

    def render_image(self, size_px: int) -> tuple[Pixels, FloatArray]:
        """Return the image downscaled to at most `size_px`, and the scale factors for its boxes."""
        view = ScaledView.from_max_side(self.image, min(size_px, max(self.image.bounds)))
        pixels = view.read(view.bounds)
        return Pixels(self._to_uint8(pixels), pixels.valid_mask), view.scale

    def render_crop(self, box: FloatArray, size_px: int, margin: float = 0) -> Image.Image:
        """Crop `box` and resize its longer side to `size_px`.

        A nonzero `margin`, as a fraction of the box size, gives a padded square crop.
        """
        if margin:
            half_size = (0.5 + margin) * max(*(box[2:] - box[:2]), 8)
            box = np.tile((box[:2] + box[2:]) / 2, 2) + np.array([-1, -1, 1, 1]) * half_size
        scale = min(1, 8 * size_px / max(1, *(box[2:] - box[:2])))
        view = ScaledView(self.image, (scale, scale))
        window = Window(*np.ceil(box * view.scale).astype(int).tolist()).clip_to(view.bounds)
        if min(window.width, window.height) < 1:
            raise UavcvError(f"{self.image.path}: the box is outside the image")
        crop = Image.fromarray(self._to_uint8(view.read(window)))
        size = [max(1, side * size_px // max(crop.size)) for side in crop.size]
        return crop.resize(size, Image.Resampling.LANCZOS)

    def _to_uint8(self, pixels: Pixels) -> Canvas:
        if pixels.rgb.dtype == np.uint8 and self._white_level == 255:
            return np.ascontiguousarray(pixels.rgb)
        return np.rint(to_float_image(pixels, self._white_level, self.image.nodata) * 255).astype(
            np.uint8
        )


def encode_jpeg(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "JPEG", quality=82)
    return content.getvalue()
