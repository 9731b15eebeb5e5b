"""Dataset statistics, as JSON-serializable data."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from uavcv.core.boxes import BoolArray, FloatArray, get_box_sizes
from uavcv.core.errors import UavcvError
from uavcv.core.forks import map_images
from uavcv.core.jobs import ProgressCallback
from uavcv.core.oriented_boxes import to_cxcywhr, to_long_edge
from uavcv.imagery.files import open_image
from uavcv.imagery.normalization import estimate_white_level, list_data_windows
from uavcv.labels.dataset import Dataset, Sample

SIZES_PX = {"small": 32**2, "medium": 96**2, "large": np.inf}


def compute_statistics(dataset: Dataset) -> dict[str, Any]:
    detections, image_indices = dataset.objects, dataset.image_indices
    class_ids, is_counted = detections.get_class_ids(dataset.classes), ~detections.ignore
    splits = np.array([sample.split or "" for sample in dataset.samples], str)
    object_counts = np.bincount(image_indices[is_counted], minlength=len(splits))

    def count_subset(is_selected: BoolArray) -> dict[str, Any]:
        class_counts = np.bincount(
            class_ids[is_counted & is_selected[image_indices]], minlength=len(dataset.classes)
        )
        return {
            "pictures": int(is_selected.sum()),
            "negatives": int((is_selected & (object_counts == 0)).sum()),
            "objects": int(class_counts.sum()),
            "classes": dict(zip(dataset.classes, class_counts.tolist(), strict=True)),
        }

    areas, box_sizes = detections.areas_px, get_box_sizes(detections.boxes)
    has_size, oriented = is_counted & ~detections.is_point, detections[detections.is_oriented]
    box_sizes[detections.is_oriented] = to_long_edge(to_cxcywhr(oriented.oriented_boxes))[:, 2:4]

    def summarize_sizes(rows: BoolArray) -> dict[str, Any]:
        size_counts = np.bincount(
            np.searchsorted(list(SIZES_PX.values()), areas[rows]), minlength=3
        )
        dimensions = {
            "width": box_sizes[rows, 0],
            "height": box_sizes[rows, 1],
            "area": areas[rows],
        }
        return dict(zip(SIZES_PX, size_counts.tolist(), strict=True)) | {
            f"{name}_px": _summarize_range(values) for name, values in dimensions.items()
        }

    image_sizes = np.array(
        [sample.size for sample in dataset.samples if sample.size], float
    ).reshape(-1, 2)
    return {
        "format": dataset.format,
        **count_subset(np.ones(len(splits), bool)),
        "outlines": int((is_counted & detections.has_polygon & ~detections.is_oriented).sum()),
        "oriented_boxes": int((is_counted & detections.is_oriented).sum()),
        "points": int((is_counted & detections.is_point).sum()),
        "ignored": int((~is_counted).sum()),
        "splits": {split: count_subset(splits == split) for split in sort_splits(dataset.splits)},
        "sizes": summarize_sizes(has_size),
        "class_sizes": {
            name: summarize_sizes(has_size & (class_ids == class_id))
            for class_id, name in enumerate(dataset.classes)
        },
        "objects_a_picture": _summarize_range(object_counts),
        "picture_width_px": _summarize_range(image_sizes[:, 0]),
        "picture_height_px": _summarize_range(image_sizes[:, 1]),
    }


def sort_splits(splits: list[str]) -> list[str]:
    standard = [split for split in ("train", "val", "test") if split in splits]
    return standard + [split for split in splits if split not in standard]


def _summarize_range(values: Any) -> dict[str, float] | None:
    if not len(values):
        return None
    percentiles = np.percentile(values, [0, 50, 100]).round(2).tolist()
    return dict(zip(("min", "median", "max"), percentiles, strict=True))


class _ChannelSums(NamedTuple):
    dtype_name: str
    white_level: float
    moments: FloatArray
    """(3, 3): the count, sum and sum of squares (rows) of each channel (columns)."""


def compute_channel_statistics(
    dataset: Dataset, bands: tuple[int, ...] | None, jobs: int, on_progress: ProgressCallback
) -> tuple[dict[str, Any] | None, dict[str, str | None]]:
    """Compute the RGB mean and std over all valid pixels, as fractions of the white level.

    Returns:
        The statistics (None if no image is readable), and each image's error or None.
    """

    def try_sum_channels(sample: Sample) -> _ChannelSums | UavcvError:
        try:
            return _sum_channels(Path(str(sample.image)), bands)
        except UavcvError as error:
            return error

    split_sums, white_levels = [], defaultdict[str, float](float)
    errors = dict.fromkeys(str(sample.image) for sample in dataset.samples)
    results = zip(dataset.samples, map_images(try_sum_channels, dataset.samples, jobs), strict=True)
    for done, (sample, sums) in enumerate(results, 1):
        if isinstance(sums, UavcvError):
            errors[str(sample.image)] = str(sums)
        else:
            split_sums.append((sample.split, sums))
            white_levels[sums.dtype_name] = max(white_levels[sums.dtype_name], sums.white_level)
        on_progress("channels", done, len(dataset.samples))

    def summarize_split(split: str | None) -> dict[str, Any]:
        selected = (sums for sample_split, sums in split_sums if split in (None, sample_split))
        scaled = (
            sums.moments / white_levels[sums.dtype_name] ** np.arange(3.0)[:, None]
            for sums in selected
        )
        count, total, squares = sum(scaled, np.zeros((3, 3)))
        mean = total / np.maximum(count, 1)
        std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
        return {"mean": mean.round(6).tolist(), "std": std.round(6).tolist()}

    by_split = {split: summarize_split(split) for split in sort_splits(dataset.splits)}
    return (
        summarize_split(None) | {"white": dict(white_levels), "splits": by_split}
        if split_sums
        else None
    ), errors


def _sum_channels(path: Path, bands: tuple[int, ...] | None) -> _ChannelSums:
    moments = np.zeros((3, 3))
    with open_image(path, bands) as image:
        for pixels in map(image.read, list_data_windows(image)):
            values = pixels.rgb if pixels.rgb.itemsize < 4 else pixels.rgb.astype(np.float64)
            mask = None if pixels.valid_mask is None else pixels.valid_mask.astype(np.uint8)
            mean, std = (column[:, 0] for column in cv2.meanStdDev(values, mask=mask))
            count = values[..., 0].size if mask is None else np.count_nonzero(mask)
            moments += count * np.array([np.ones(3), mean, mean**2 + std**2])
        return _ChannelSums(image.dtype.name, estimate_white_level(image), moments)
