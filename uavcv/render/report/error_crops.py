"""The report's gallery of the errors that `eval --errors` wrote."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from PIL import ImageDraw

from uavcv.core.boxes import FloatArray, clip_boxes
from uavcv.core.class_names import Color
from uavcv.core.errors import UavcvError
from uavcv.labels.dataset import Dataset
from uavcv.metrics.error_review import CONFUSION, FALSE_POSITIVE, MISS
from uavcv.metrics.matching import rank_within_groups
from uavcv.render.colors import GROUND_TRUTH_COLOR, PALETTE
from uavcv.render.report.views import ImageLoader, to_data_url
from uavcv.render.thumbnails import ThumbnailRenderer

_TITLES = {MISS: "Missed", FALSE_POSITIVE: "False positives", CONFUSION: "Wrong class"}
_MAX_CROPS, _CROP_PX, _MIN_CONTEXT_PX = 24, 160, 24


def _get_error_types(dataset: Dataset) -> list[Any]:
    return [record and record["properties"].get("error") for record in dataset.objects.records]


def has_only_errors(dataset: Dataset) -> bool:
    types = _get_error_types(dataset)
    return bool(types) and all(value in list(_TITLES) for value in types)


def iter_galleries(errors: Dataset, loader: ImageLoader) -> Iterator[dict[str, Any]]:
    """Yield for each type of error examples of each of its classes, the most confident first."""
    if len(errors.objects) and not has_only_errors(errors):
        raise UavcvError(f"{errors.name}: is not an output of eval --errors")
    objects, types = errors.objects, np.array(_get_error_types(errors), object)
    for error_type, title in _TITLES.items():
        rows = np.flatnonzero(types == error_type)
        captions = {row: _describe_error(errors, row) for row in rows.tolist()}
        # Without scores, the shuffle spreads the examples over the images.
        rows = np.random.default_rng(0).permutation(rows)
        rows = rows[np.argsort(-objects.scores[rows], kind="stable")]
        texts = np.array([captions[row] for row in rows.tolist()], str)
        ranks = rank_within_groups(np.unique(texts, return_inverse=True)[1])
        shown = rows[np.argsort(ranks, kind="stable")[:_MAX_CROPS]]
        color = GROUND_TRUTH_COLOR if error_type == MISS else PALETTE[1]
        crops = loader.render_crops(errors, shown, partial(_render_crop, color=color))
        figures = [
            {
                "source": crops[row],
                "caption": captions[row],
                "score": "" if np.isnan(objects.scores[row]) else f"{objects.scores[row]:.2f}",
                "image": errors.samples[image_index].image,
            }
            for row, image_index in zip(shown.tolist(), errors.image_indices[shown], strict=True)
            if row in crops
        ]
        counts = Counter(captions.values()).most_common(8)
        yield {"title": title, "count": len(rows), "counts": counts, "figures": figures}


def _describe_error(errors: Dataset, row: int) -> str:
    label, properties = errors.objects.labels[row], errors.objects.records[row]["properties"]
    is_confusion = properties["error"] == CONFUSION
    return f"{properties.get('true_label')} as {label}" if is_confusion else label


def _render_crop(renderer: ThumbnailRenderer, box: FloatArray, color: Color) -> str:
    half_size = max(*(box[2:] - box[:2]), _MIN_CONTEXT_PX) * np.array([-1, -1, 1, 1])
    context = np.tile((box[:2] + box[2:]) / 2, 2) + half_size
    window = np.ceil(clip_boxes(context[None], renderer.image.bounds)[0])
    crop = renderer.render_crop(window, _CROP_PX)
    corners = (box - np.tile(window[:2], 2)) * crop.width / (window[2] - window[0])
    ImageDraw.Draw(crop).rectangle((corners + np.array([-2, -2, 2, 2])).tolist(), None, color, 2)
    return to_data_url(crop)
