"""Rendering of text labels on an image."""

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from uavcv.core.class_names import Color
from uavcv.imagery.windows import Window

Canvas = NDArray[np.uint8]


@lru_cache(8)
def _load_font(size_px: int) -> ImageFont.FreeTypeFont:
    """Load DejaVu Sans, which has accents, Greek and Cyrillic, without importing matplotlib."""
    package: Any = find_spec("matplotlib")
    path = Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(path, size_px)


@lru_cache(4096)
def render_label(text: str, color: Color, size_px: int) -> Canvas:
    font, text = _load_font(size_px), " ".join(text.split())
    image = Image.new("RGB", (round(font.getlength(text)) + 4, sum(font.getmetrics())), color)
    text_color = "black" if np.dot(color, (0.3, 0.6, 0.1)) > 100 else "white"
    ImageDraw.Draw(image).text((2, 0), text, fill=text_color, font=font)
    return np.asarray(image)


def paste_patch(canvas: Canvas, patch: Canvas, x: int, y: int) -> None:
    target = Window(x, y, x + patch.shape[1], y + len(patch))
    bounds = Window(0, 0, *canvas.shape[1::-1])
    visible = target.clip_to(bounds)
    if visible.width > 0 and visible.height > 0:
        canvas[visible.get_slices(bounds)] = patch[visible.get_slices(target)]
