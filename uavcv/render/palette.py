"""Visualization of a land-cover color table: the colors assigned to each class."""

from pathlib import Path

import cv2
import numpy as np

from uavcv.core.boxes import Array
from uavcv.landcover.model import LandCoverModel
from uavcv.render.text import paste_patch, render_label

_COLUMNS, _ROWS, _SWATCH_PX, _TEXT_PX = 128, 12, 6, 16


def _sample_swatches(packed_colors: Array) -> Array:
    """Sample colors evenly, sorted by brightness across columns and by hue within each."""
    if not len(packed_colors):
        return np.full((_ROWS, _COLUMNS, 3), 255, np.uint8)
    rgb = packed_colors.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]
    sample_indices = np.linspace(0, len(rgb) - 1, _COLUMNS * _ROWS).astype(int)
    columns = rgb[np.argsort(rgb.sum(axis=1), kind="stable")[sample_indices]].reshape(
        _COLUMNS, _ROWS, 3
    )
    order = np.argsort(cv2.cvtColor(columns, cv2.COLOR_RGB2HSV)[..., :1], axis=1, kind="stable")
    return np.take_along_axis(columns, order, axis=1).swapaxes(0, 1)


def save_palette(model: LandCoverModel, path: Path, suffix: str) -> None:
    blocks = []
    for class_id, name in enumerate(model.card.classes, 1):
        class_colors = model.color_sets.colors[model.color_sets.labels == class_id]
        title = render_label(f"{name}: {len(class_colors):,} colors", model.colors[name], _TEXT_PX)
        blocks.append(np.full((len(title) + 8, _COLUMNS * _SWATCH_PX, 3), 255, np.uint8))
        paste_patch(blocks[-1], title, 0, 8)
        blocks.append(_sample_swatches(class_colors).repeat(_SWATCH_PX, 0).repeat(_SWATCH_PX, 1))
    path.write_bytes(cv2.imencode(suffix, np.vstack(blocks)[..., ::-1])[1].data)
