"""Windowed model input: 8-bit RGB at the model's ground sample distance."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from uavcv.imagery.files import ImageSource
from uavcv.imagery.image import Pixels
from uavcv.imagery.nodata import fill_nodata
from uavcv.imagery.view import ScaledView
from uavcv.imagery.windows import NearestSampler, Window, split_into_blocks
from uavcv.labels.formats import masks
from uavcv.labels.layout import DatasetLayout

_BLOCK_PX = 2048


@dataclass(frozen=True)
class ScaledImage:
    view: ScaledView
    white: float

    @property
    def blocks(self) -> list[Window]:
        """Windows of the source image, sized so that they stay small after upscaling."""
        enlargement = int(np.ceil(self.view.scale.max() - 0.05))
        return split_into_blocks(
            self.view.image.bounds, max(1, _BLOCK_PX // 256 // max(enlargement, 1)) * 256
        )

    def read(self, window: Window) -> Pixels:
        """Read a window in view coordinates."""
        pixels = self.view.read(window)
        rgb, valid_mask = pixels.rgb, pixels.valid_mask
        if rgb.dtype != np.uint8 or self.white != 255:
            values = rgb.astype(np.float32)
            rgb = cv2.addWeighted(values, 255 / self.white, values, 0, 0, dtype=cv2.CV_8U)
        if valid_mask is None or valid_mask.all():
            return Pixels(rgb)
        return Pixels(fill_nodata(rgb, valid_mask) if valid_mask.any() else rgb, valid_mask)

    def map_to_view(self, window: Window) -> NearestSampler:
        """Return the nearest-neighbor mapping from a window of the image into the view."""
        return NearestSampler.from_window(
            window, self.view.scale[0], self.view.scale[1], self.view.bounds
        )

    def map_to_image(self, window: Window) -> NearestSampler:
        return NearestSampler.from_window(
            window, 1 / self.view.scale[0], 1 / self.view.scale[1], self.view.image.bounds
        )


def exclude_masks(sources: Iterable[ImageSource], paths: list[str]) -> Iterator[ImageSource]:
    """Omit the mask files of each segmentation dataset in `paths`."""
    layouts = [DatasetLayout(Path(name)) for name in paths if Path(name).is_dir()]
    mask_layouts = filter(masks.is_format, layouts)
    mask_paths = {path for layout in mask_layouts for path in masks.list_mask_files(layout)}
    return (source for source in sources if source.path.as_posix() not in mask_paths)
