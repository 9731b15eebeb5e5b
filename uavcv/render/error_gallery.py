"""A gallery of misclassified examples."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from uavcv.core.errors import UavcvError
from uavcv.labels.layout import require_image_path
from uavcv.metrics.classification import ClassificationEvaluation, ImageRegion
from uavcv.render.text import Canvas, paste_patch, render_label
from uavcv.render.thumbnails import ThumbnailRenderer

MAX_THUMBNAILS = 96
_COLUMNS, _THUMBNAIL_PX, _GAP_PX, _TEXT_PX, _LINE_PX = 8, 192, 6, 13, 17
_BACKGROUND_COLOR, _ERROR_COLOR = (255, 255, 255), (255, 200, 200)


def _render_thumbnail(location: ImageRegion, images: Path | None) -> Canvas:
    renderer = ThumbnailRenderer(require_image_path(location.image, images))
    with renderer.image:
        return np.asarray(renderer.render_crop(location.box, _THUMBNAIL_PX))


def render_error_gallery(scores: ClassificationEvaluation, images: Path | None) -> Image.Image:
    """Render errors by decreasing confidence. An unreadable image has only its captions."""
    rows = scores.error_indices[:MAX_THUMBNAILS]
    names = [*scores.classes, "no prediction"]
    width = _THUMBNAIL_PX + _GAP_PX
    height = _THUMBNAIL_PX + 3 * _LINE_PX + _GAP_PX
    shape = (
        _LINE_PX + _GAP_PX + -(-len(rows) // _COLUMNS) * height,
        np.clip(len(rows), 2, _COLUMNS) * width,
    )
    canvas = np.full((*shape, 3), 255, np.uint8)
    title = f"Errors: {len(scores.error_indices)} of {len(scores.target_ids)}. Shown: {len(rows)}."
    paste_patch(canvas, render_label(title, _BACKGROUND_COLOR, _TEXT_PX), 0, 0)
    for index, row in enumerate(rows):
        x = index % _COLUMNS * width
        y = _LINE_PX + _GAP_PX + index // _COLUMNS * height
        with suppress(UavcvError):
            paste_patch(canvas, _render_thumbnail(scores.regions[row], images), x, y)
        score = "" if np.isnan(scores.scores[row]) else f"{scores.scores[row]:.2f} "
        captions = (
            (f"is {names[scores.target_ids[row]]}", _BACKGROUND_COLOR),
            (f"{score}{names[scores.predicted_ids[row]]}", _ERROR_COLOR),
            (Path(scores.regions[row].image).name, _BACKGROUND_COLOR),
        )
        for line, (text, color) in enumerate(captions):
            paste_patch(
                canvas,
                render_label(text, color, _TEXT_PX)[:, :_THUMBNAIL_PX],
                x,
                y + _THUMBNAIL_PX + line * _LINE_PX,
            )
    return Image.fromarray(canvas)
