"""VisDrone-MOT: `annotations/SEQUENCE.txt`, with the frames in `sequences/SEQUENCE/`.

After the seven common values come a category, a truncation and an occlusion, as in VisDrone-DET.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.labels import track_files
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles
from uavcv.labels.formats import visdrone
from uavcv.labels.layout import DatasetLayout, get_basename, get_directory
from uavcv.labels.rows import LabelRow

CAPABILITIES = visdrone.CAPABILITIES | {"track_id", "time_s"}
_LEVELS = {-1, 0, 1, 2}


def _list_label_files(layout: DatasetLayout) -> list[str]:
    paths = [p for p in layout.list_files(".txt") if get_basename(p) != visdrone.CATEGORIES_FILE]
    return [p for p in paths if f"/{get_directory(p)}".lower().endswith("/annotations/")] or paths


def is_format(layout: DatasetLayout) -> bool:
    """Tell it from MOTChallenge by the last three of ten values, which there are -1 or meters."""

    def has_categories(path: str) -> bool:
        rows = [] if Path(path).stem in ("gt", "det") else track_files.sample_rows(path)
        return bool(rows) and all(
            len(row) == 10 and row[7] in range(1000) and set(row[8:]) <= _LEVELS for row in rows
        )

    return any(map(has_categories, _list_label_files(layout)[:5]))


def read_dataset(layout: DatasetLayout) -> Dataset:
    names, declared_classes = visdrone.read_categories(layout)
    builder = DatasetBuilder(layout)
    for path in _list_label_files(layout):
        name = Path(path).stem
        directory = Path(os.path.normpath(Path(path).parent / "../sequences" / name))
        frames = track_files.find_frames(name, [directory, Path(path[:-4])], layout.images)
        rows = track_files.read_rows(path)
        template = f"{directory.as_posix().replace('%', '%%')}/%07d.jpg"
        parse_row = partial(_parse_row, names, track_files.has_scores(rows))
        track_files.add_sequence(builder, path, rows, frames, template, parse_row)
    return builder.build_dataset("visdrone-mot", declared_classes=declared_classes)


def _parse_row(names: dict[int, str], is_result: bool, row: track_files.Row) -> LabelRow:
    if len(row) != 10:
        raise ValueError(f"it has {len(row)} numbers, not 10")
    if row[7] not in names:
        raise ValueError(f"{row[7]:g} is not one of VisDrone's categories")
    truncation, occlusion = (int(level) if level > 0 else None for level in row[8:])
    label_row = track_files.build_row(
        row, names[int(row[7])], is_result, truncation=truncation, occlusion=occlusion
    )
    return label_row._replace(ignore=label_row.ignore or label_row.label == IGNORE_REGION_LABEL)


def get_image_path(item: ExportItem) -> str:
    return track_files.get_frame_path(item, "sequences/{sequence}/{name}")


def serialize_label_file(export: DatasetExport) -> Iterator[bytes]:
    return track_files.select_single_file(write_dataset(export))


def write_dataset(export: DatasetExport) -> OutputFiles:
    names = yield from visdrone.write_categories(export.dataset)

    def build_columns(objects: Detections) -> FloatArray:
        return np.column_stack([objects.get_class_ids(names), *visdrone.get_levels(objects)])

    for prefix, name, frames in track_files.iter_sequences(export):
        yield f"{prefix}annotations/{name}.txt", track_files.format_rows(frames, build_columns)
