"""Writing of an overlay as a viewable image, or as a GeoTIFF of any size."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from uavcv.imagery.encoders import TIFF_SUFFIXES
from uavcv.imagery.image import Pixels
from uavcv.imagery.normalization import estimate_white_level
from uavcv.imagery.profile import RasterProfile
from uavcv.imagery.stretch import open_display_image
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import Window, split_into_strips
from uavcv.labels.sequences import check_image_size
from uavcv.render.annotators import Panel, PanelAnnotator
from uavcv.render.text import Canvas

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", *TIFF_SUFFIXES)
DEFAULT_MAX_SIZE_PX = 8192
"""Larger than a 45 MP photo, and small enough for image viewers."""
_MAX_SIZE_PX = 16_383  # WebP's limit, and 800 MB of canvas.
_BLOCK_PX = 256


@dataclass(frozen=True)
class OverlayWriter:
    max_size_px: int | None = None
    bands: tuple[int, ...] | None = None
    white: float | None = None

    def save(
        self,
        source: Path,
        panels: Sequence[Panel],
        size: tuple[int, int] | None,
        path: Path,
        suffix: str,
    ) -> None:
        """Write `panels` side by side. `size` is the image size that the objects refer to."""
        is_tiff = suffix in TIFF_SUFFIXES
        limits = (math.inf,) * 2 if is_tiff else (DEFAULT_MAX_SIZE_PX, _MAX_SIZE_PX // len(panels))
        with self.open_view(source, size, *limits) as (view, white):
            annotators = [PanelAnnotator(view, white, panel) for panel in panels]
            if is_tiff:
                _save_tiff(annotators, path)
            else:
                _save_image(annotators, path, suffix)

    @contextmanager
    def open_view(
        self,
        source: Path,
        size: tuple[int, int] | None,
        default_size_px: float,
        limit_px: float = _MAX_SIZE_PX,
    ) -> Iterator[tuple[ScaledView, float]]:
        """Yield the image, reduced to `max_size_px` or `default_size_px`, and its white level."""
        with open_display_image(source, self.bands, self.white) as image:
            check_image_size(source, (image.width, image.height), size)
            limit = min(self.max_size_px or default_size_px, limit_px)
            is_reduced = max(image.width, image.height) > limit
            view = ScaledView.from_max_side(image, int(limit)) if is_reduced else ScaledView(image)
            yield view, self.white or estimate_white_level(image)


def _render_strips(annotators: list[PanelAnnotator]) -> Iterator[tuple[Window, Canvas]]:
    for strip in split_into_strips(annotators[0].view.bounds, 0, _BLOCK_PX):
        yield (
            strip._replace(x1=strip.x1 * len(annotators)),
            np.hstack([annotator.render_window(strip) for annotator in annotators]),
        )


def _save_image(annotators: list[PanelAnnotator], path: Path, suffix: str) -> None:
    view = annotators[0].view
    bgr = np.empty((view.height, view.width * len(annotators), 3), np.uint8)
    for strip, canvas in _render_strips(annotators):
        cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR, bgr[strip.y0 : strip.y1])
    # 4:4:4 chroma sampling keeps thin lines sharp.
    jpeg = [cv2.IMWRITE_JPEG_QUALITY, 90]
    jpeg += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    settings = {".png": [], ".webp": [cv2.IMWRITE_WEBP_QUALITY, 90]}.get(suffix, jpeg)
    path.write_bytes(cv2.imencode(suffix, bgr, settings)[1].data)


def _save_tiff(annotators: list[PanelAnnotator], path: Path) -> None:
    from uavcv.imagery import tiff

    view = annotators[0].view
    size = (view.width * len(annotators), view.height)
    scale = np.diag(view.scale[:3])[:2]
    profile = RasterProfile(georef=view.image.georef if len(annotators) == 1 else None)
    with tiff.open_compressed_writer(
        path, size, np.uint8, profile.apply_affine(scale, *size)
    ) as write:
        for strip, canvas in _render_strips(annotators):
            write(strip, Pixels(canvas))
