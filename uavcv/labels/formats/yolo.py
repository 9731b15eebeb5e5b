"""YOLO labels: one text file per image, with boxes or polygons in normalized coordinates."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from uavcv.core.errors import UavcvError, format_names, warn, wrap_read_errors
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset, Defect, Severity
from uavcv.labels.entries import ImageEntry
from uavcv.labels.formats.yolo_config import find_config, find_schema, list_images
from uavcv.labels.formats.yolo_pairing import (
    LabelPair,
    iterate_images_with_labels,
    pair_label_files,
)
from uavcv.labels.formats.yolo_rows import (
    extract_track_ids,
    has_rows,
    has_scores_and_track_ids,
    mark_oriented_boxes,
    parse_box_rows,
    parse_row,
)
from uavcv.labels.label_files import group_label_files, read_bytes
from uavcv.labels.layout import DatasetLayout
from uavcv.labels.rows import LabelRow


def has_config(layout: DatasetLayout) -> bool:
    return bool(find_config(layout))


def is_format(layout: DatasetLayout) -> bool:
    return any(iterate_images_with_labels(layout))


def has_label_files(layout: DatasetLayout) -> bool:
    """Return whether a directory has text files of YOLO rows, at the cost of a few reads."""
    paths_by_directory = group_label_files(layout.list_files(".txt"), ())
    return any(map(has_rows, paths_by_directory.values()))


def read_dataset(layout: DatasetLayout, task: str | None = None) -> Dataset:
    config_path, config = find_config(layout) or (layout.path, {})
    with wrap_read_errors(config_path, "a YOLO dataset"):
        names, keypoint_config_path = find_schema(layout, config_path, config)
        listed_images, defects = list_images(layout, config_path, config)
    label_pairs, orphans = pair_label_files(layout, listed_images, has_config=bool(config))
    builder = DatasetBuilder(layout)
    builder.defects += defects if listed_images else []
    is_tracked = has_scores_and_track_ids([label for _, _, label in label_pairs if label])
    parse = partial(parse_row, names, bool(keypoint_config_path), is_tracked)
    builder.read_parallel(
        label_pairs, partial(_read_file, parse), read_batch=partial(_read_box_files, names)
    )
    builder.transform_objects(partial(mark_oriented_boxes, task or config.get("task")))
    if keypoint_config_path:
        path = str(keypoint_config_path)
        builder.defects += [
            Defect(path, f"{path}: its keypoints are not read", split, Severity.UNSUPPORTED)
            for split in {split for _, split, _ in label_pairs}
        ]
    if orphans:
        warn(f"{layout.path}: label files without an image are not read: {format_names(orphans)}")
    dataset = builder.build_dataset(
        "yolo",
        is_normalized=True,
        unmatched_labels=orphans,
        declared_classes=list(names.values()),
        orphan_labels=tuple(orphans),
    )
    dataset = extract_track_ids(dataset)
    if names:
        return dataset
    # Without names, every id up to the maximum is a class, so that ids are preserved.
    class_ids = range(max(map(int, dataset.classes), default=-1) + 1)
    return replace(dataset, declared_classes=list(map(str, class_ids)))


def _add_image(builder: DatasetBuilder, pair: LabelPair) -> ImageEntry:
    image, split, label = pair
    entry = builder.add_image(label or image, image, split)
    if not entry.size and not entry.error:
        entry.error = UavcvError(f"{image}: is listed in {builder.layout.path}, but does not exist")
    return entry


def _read_box_files(
    names: dict[int, str], builder: DatasetBuilder, pairs: Sequence[LabelPair]
) -> None:
    """Read files whose every row is a class and a box, and raise for any other."""
    files = [read_bytes(label).rstrip().splitlines() if label else [] for _, _, label in pairs]
    objects = parse_box_rows(names, list(chain.from_iterable(files)))
    indices = np.repeat([_add_image(builder, pair).index for pair in pairs], list(map(len, files)))
    builder.add_columns(indices, objects)


def _read_file(
    parse: Callable[[str], LabelRow | None], builder: DatasetBuilder, pair: LabelPair
) -> None:
    entry = _add_image(builder, pair)
    if label := pair[2]:
        with builder.capture_file_errors(label, "YOLO labels", entry):
            lines = read_bytes(label).decode("utf-8-sig").splitlines()
            builder.add_rows(entry, enumerate(lines, 1), parse)
