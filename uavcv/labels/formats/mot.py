"""MOTChallenge: `SEQUENCE/gt/gt.txt` beside `img1/`, or a tracker's `SEQUENCE.txt`.

After the seven common values, MOT15 and results have three world coordinates or -1. The ground
truth of MOT16 and later has a class and a visibility instead.
"""

import configparser
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.core.class_names import deduplicate_names
from uavcv.core.detections import Detections
from uavcv.core.errors import wrap_read_errors
from uavcv.imagery.files import is_image
from uavcv.labels import track_files
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles
from uavcv.labels.label_files import find_file
from uavcv.labels.layout import DatasetLayout, get_basename
from uavcv.labels.rows import LabelRow
from uavcv.labels.sequences import get_time

CLASSES = (
    *("person", "person_on_vehicle", "car", "bicycle", "motorbike", "non_mot_vehicle"),
    *("static_person", "distractor", "occluder", "occluder_on_ground", "occluder_full"),
    *("reflection", "crowd"),
)
"""Numbered from 1. A `labels.txt` beside the rows, as CVAT writes it, replaces them."""
CAPABILITIES = frozenset(("ignore", "scores", "track_id", "time_s", "visibility"))
_NUMERIC_INFO_KEYS = ("framerate", "seqlength", "imwidth", "imheight")


def _list_label_files(layout: DatasetLayout) -> list[str]:
    """Return the ground truth files, or if there are none, the detections or results."""
    paths = [
        path for path in layout.list_files(".txt") if get_basename(path).lower() != "labels.txt"
    ]
    if layout.path.is_file():
        return [layout.path.as_posix()]
    for name in ("gt.txt", "det.txt"):
        if selected := [path for path in paths if get_basename(path).lower() == name]:
            return selected
    return paths


def is_format(layout: DatasetLayout) -> bool:
    paths = _list_label_files(layout)[:5]
    is_named = layout.path.name in ("gt.txt", "det.txt")
    return is_named or any(
        p.lower().endswith(("gt/gt.txt", "det/det.txt")) or track_files.sample_rows(p)
        for p in paths
    )


def read_sequence_info(directory: Path) -> dict[str, float]:
    """Return the numbers in a sequence's `seqinfo.ini` by lowercase key, if it has that file."""
    parser = configparser.ConfigParser(interpolation=None)
    if not (path := find_file(directory, "seqinfo.ini")):
        return {}
    with wrap_read_errors(path, "sequence information"):
        parser.read(path, "utf-8-sig")
        sections = parser.values()
        return {k: float(s[k]) for s in sections for k in _NUMERIC_INFO_KEYS if s.get(k)}


def read_dataset(layout: DatasetLayout) -> Dataset:
    builder = DatasetBuilder(layout)
    for name in _list_label_files(layout):
        path = Path(name)
        directory = path.with_suffix("")
        if path.stem.lower() in ("gt", "det"):
            is_nested = path.absolute().parent.name.lower() in ("gt", "det")
            directory = Path(os.path.normpath(path.parent / "..")) if is_nested else path.parent
        candidates = [directory / "img1", directory]
        if directory == path.parent and not _has_numbered_images(directory):
            candidates.pop()
        frames = track_files.find_frames(directory.absolute().name, candidates, layout.images)
        rows = track_files.read_rows(name)
        parse_row = partial(_parse_row, _read_classes(path), track_files.has_scores(rows))
        template = f"{directory.as_posix().replace('%', '%%')}/img1/%06d.jpg"
        info = read_sequence_info(directory)
        track_files.add_sequence(builder, name, rows, frames, template, parse_row, info)
    return builder.build_dataset("mot")


def _has_numbered_images(directory: Path) -> bool:
    """Return whether the names of the images beside a label file differ only in their digits."""
    patterns = {re.sub(r"\d+", "#", path.name) for path in directory.iterdir() if is_image(path)}
    return len(patterns) == 1 and "#" in Path(patterns.pop()).stem


def _read_classes(label_path: Path) -> list[str]:
    if not (path := find_file(label_path.parent, "labels.txt")):
        return list(CLASSES)
    with wrap_read_errors(path, "a list of classes"):
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _parse_row(classes: list[str], is_result: bool, row: track_files.Row) -> LabelRow:
    class_id, visibility = row[7:] if len(row) == 9 else (-1, -1)
    if class_id != -1 and class_id not in range(1, len(classes) + 1):
        raise ValueError(f"the class is {class_id:g}, expected 1 to {len(classes)}")
    label = classes[max(int(class_id), 1) - 1]
    return track_files.build_row(
        row, label, is_result, visibility=visibility if visibility >= 0 else None
    )


def get_image_path(item: ExportItem) -> str:
    return track_files.get_frame_path(item, "{sequence}/img1/{name}")


def serialize_label_file(export: DatasetExport) -> Iterator[bytes]:
    return track_files.select_single_file(write_dataset(export))


def write_dataset(export: DatasetExport) -> OutputFiles:
    objects = export.dataset.objects
    classes = deduplicate_names(sorted(set(objects.labels)))
    if is_standard := set(classes) <= set(CLASSES):
        classes = list(CLASSES)
    has_class_column = objects.get_class_ids(classes).any() or not (
        np.isnan(objects.get_numeric_property("visibility")).all()
    )

    def build_columns(objects: Detections) -> FloatArray:
        if not has_class_column:
            return np.full((len(objects), 3), -1.0)
        visibilities = np.nan_to_num(objects.get_numeric_property("visibility"), nan=1)
        return np.column_stack([objects.get_class_ids(classes) + 1, visibilities])

    for prefix, name, frames in track_files.iter_sequences(export):
        yield f"{prefix}{name}/gt/gt.txt", track_files.format_rows(frames, build_columns)
        yield f"{prefix}{name}/seqinfo.ini", _format_sequence_info(name, frames).encode()
        if not is_standard:
            lines = (" ".join(label.split()) + "\n" for label in classes)
            yield f"{prefix}{name}/gt/labels.txt", "".join(lines).encode()


def _format_sequence_info(name: str, frames: dict[int, ExportItem]) -> str:
    (first_number, first), (last_number, last) = min(frames.items()), max(frames.items())
    duration_s = (get_time(last.sample) or 0) - (get_time(first.sample) or 0)
    source_fps = read_sequence_info(Path(str(first.sample.image)).parent.parent).get("framerate")
    fps = (last_number - first_number) / duration_s if duration_s else source_fps
    width, height = first.sample.size or (None, None)
    fields = {"name": name, "imDir": "img1", "frameRate": fps and f"{fps:.4g}"}
    fields |= {"seqLength": last_number, "imWidth": width, "imHeight": height}
    fields |= {"imExt": Path(get_image_path(first)).suffix}
    return "[Sequence]\n" + "".join(f"{key}={value}\n" for key, value in fields.items() if value)
