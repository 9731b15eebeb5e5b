"""The parts that MOTChallenge and VisDrone-MOT share: one text file for each sequence.

A row starts with frame, track id, left, top, width and height. Frames are numbered from 1.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from uavcv.core.boxes import FloatArray, get_box_sizes
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, warn, wrap_read_errors
from uavcv.imagery.files import VIDEO_SUFFIXES, is_image
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.decimals import normalize_rows
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles
from uavcv.labels.label_files import read_file_head
from uavcv.labels.output_names import sanitize_name
from uavcv.labels.rows import LabelRow
from uavcv.labels.sequences import assign_frame_numbers, get_sequence_name, parse_frame_name
from uavcv.labels.tracks import get_track_ids

MAX_FRAME_NUMBER = 1_000_000
_FIELD = re.compile(r"""[^\s,;"']+""")
_EMPTY_FIELD = re.compile(r"\d *([,;])(?: *\1)+ *-?\d")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
_OTHER_SEPARATOR = re.compile(r"[;\t]|\d +-?\d")

type Row = list[float]


def _split_fields(line: str) -> list[str]:
    has_other_separator = _OTHER_SEPARATOR.search(line)
    return _FIELD.findall(_DECIMAL_COMMA.sub(".", line) if has_other_separator else line)


def _parse_line(line: str) -> Row:
    if _EMPTY_FIELD.search(line):
        raise ValueError("it has an empty value")
    values = list(map(float, _split_fields(line)))
    if not 6 <= len(values) <= 10:
        raise ValueError(f"it has {len(values)} numbers, expected 6 to 10")
    if not (values[0].is_integer() and 1 <= values[0] <= MAX_FRAME_NUMBER):
        raise ValueError(f"the frame is {values[0]:g}, expected 1 to {MAX_FRAME_NUMBER}")
    if not values[1].is_integer():
        raise ValueError(f"the track id is {values[1]:g}, expected an integer")
    return values


def _is_header(line: str) -> bool:
    """Return whether a line before the first row is a title or the column names."""
    return sum(bool(re.fullmatch(r"[-+\d.]+", field)) for field in _split_fields(line)) < 4


def sample_rows(path: str) -> list[Row]:
    """Return the first rows of a file, or none if it is not a track file of 7, 9 or 10 columns."""
    lines = read_file_head(path).decode("utf-8-sig", "replace").splitlines()
    lines = [line for line in lines if not _is_header(line)]
    with suppress(ValueError):
        rows = list(map(_parse_line, lines[:3]))
        # YOLO's polygons have normalized coordinates.
        if all(len(row) in (7, 9, 10) and max(row[2:6]) > 1.5 for row in rows):
            # A VisDrone row without its last value has a score where the width would be.
            return rows if any(len(row) > 7 or row[4] > 1 for row in rows) else []
    return []


def read_rows(path: str) -> list[tuple[int, Row]]:
    """Return each row with its line number."""
    rows: list[tuple[int, Row]] = []
    with wrap_read_errors(path, "tracks"):
        for line_number, line in enumerate(normalize_rows(Path(path).read_text("utf-8-sig")), 1):
            try:
                if _FIELD.search(line) and (rows or not _is_header(line)):
                    rows.append((line_number, _parse_line(line)))
                    if (count := len(rows[-1][1])) != len(rows[0][1]):
                        raise ValueError(f"it has {count} numbers, unlike the first row")
            except ValueError as error:
                raise UavcvError(f"{path}: line {line_number}: {error}") from None
    if not rows and read_file_head(path).strip():
        raise UavcvError(f"{path}: has no rows of frame, id, left, top, width and height")
    return rows


def build_row(row: Row, label: str, is_result: bool, **attributes: float | None) -> LabelRow:
    """Build an object. Its seventh value is a score in results, and otherwise 0 to ignore it."""
    _, track_id, left, top, width, height, confidence = (*row, 1)[:7]
    properties = {"track_id": int(track_id) if track_id >= 0 else None, **attributes}
    properties = {name: value for name, value in properties.items() if value is not None}
    return LabelRow(
        (left, top, round(left + width, 6), round(top + height, 6)),
        label,
        confidence if is_result else np.nan,
        not is_result and confidence == 0,
        record={"properties": properties},
    )


def has_scores(rows: Sequence[tuple[int, Row]]) -> bool:
    return any(row[6:7] not in ([], [-1], [0], [1]) for _, row in rows)


def find_frames(name: str, candidates: Sequence[Path], images: Path | None) -> dict[int, str]:
    """Return the frames, by number, of the first directory or video that exists.

    Args:
        name: The name of the sequence.
        candidates: Directories, each of which may instead be a video with that stem.
        images: The `--images` path, which is searched instead if it is given.
    """
    if images:
        candidates = [images / name / "img1", images / name, images / "img1", images]
    for candidate in candidates:
        if candidate.is_dir() and (paths := list(filter(is_image, candidate.iterdir()))):
            return assign_frame_numbers([path.as_posix() for path in paths])
        videos = [candidate, *candidate.parent.glob("*")] if candidate.parent.is_dir() else []
        for path in videos:
            is_named = candidate.name in (path.name, path.stem)
            if is_named and path.suffix.lower() in VIDEO_SUFFIXES and path.is_file():
                from uavcv.imagery.video import open_video  # Deferred: it loads FFmpeg.

                indices = range(len(open_video(path).timeline))
                return {index + 1: f"{path.as_posix()}#{index}" for index in indices}
    return {}


def add_sequence(
    builder: DatasetBuilder,
    path: str,
    rows: Sequence[tuple[int, Row]],
    frames: dict[int, str],
    name_template: str,
    parse_row: Callable[[Row], LabelRow],
    info: dict[str, float] | None = None,
) -> None:
    """Add all frames of a sequence. A frame without a file is named by `name_template`."""
    rows_by_frame = defaultdict(list)
    for line_number, row in rows:
        rows_by_frame[int(row[0])].append((line_number, row))
    info = info or {}
    last_number = max([*rows_by_frame, min(int(info.get("seqlength", 1)), MAX_FRAME_NUMBER)])
    size = (int(info.get("imwidth", 0)), int(info.get("imheight", 0)))
    split = builder.layout.infer_split(path)
    for number in sorted({*(frames or range(1, last_number + 1)), *rows_by_frame}):
        image = frames.get(number) or name_template % number
        entry = builder.add_image(path, image, split, None if frames else size)
        builder.add_rows(entry, rows_by_frame.get(number, ()), parse_row)


def get_frame_path(item: ExportItem, template: str) -> str:
    """Return the output path of a frame. `template` has the fields `sequence` and `name`."""
    position = parse_frame_name(item.sample.image)
    name = f"{(position.number or 0) + 1:06}.jpg" if position.is_video else Path(item.name).name
    sequence = sanitize_name(get_sequence_name(position.sequence))
    return item.split_prefix + template.format(sequence=sequence, name=name)


def iter_sequences(export: DatasetExport) -> Iterator[tuple[str, str, dict[int, ExportItem]]]:
    """Yield the split prefix, the name and the numbered frames of each sequence."""
    groups: dict[tuple[str, str], dict[str, ExportItem]] = defaultdict(dict)
    sources: dict[tuple[str, str], str] = {}
    for item in export.items:
        sequence = parse_frame_name(item.sample.image).sequence
        key = (item.split_prefix, sanitize_name(get_sequence_name(sequence)))
        if sources.setdefault(key, sequence) != sequence:
            raise UavcvError(f"{sources[key]} and {sequence}: have the same name; rename one")
        groups[key][str(item.sample.image)] = item
    for (prefix, name), items in groups.items():
        yield (
            prefix,
            name,
            {n: items[image] for n, image in assign_frame_numbers(list(items)).items()},
        )


def format_rows(
    frames: dict[int, ExportItem], build_columns: Callable[[Detections], FloatArray]
) -> bytes:
    """Format a sequence. `build_columns` returns the values after the seventh."""
    objects = Detections.concatenate([item.sample.objects for item in frames.values()])
    table = np.column_stack(
        [
            np.repeat(list(frames), [len(item.sample.objects) for item in frames.values()]),
            np.nan_to_num(get_track_ids(objects), nan=-1),
            objects.boxes[:, :2],
            get_box_sizes(objects.boxes).round(6),
            np.where(np.isnan(objects.scores), ~objects.ignore, objects.scores),
            build_columns(objects),
        ]
    )
    template = ",".join(["%.10g"] * table.shape[1]) + "\n"
    return "".join(template % tuple(row) for row in (table + 0.0).tolist()).encode()


def select_single_file(files: OutputFiles) -> Iterator[bytes]:
    """Yield the rows of the only sequence among a dataset's `files`."""
    contents = {name: content for name, content in files if not name.endswith(".ini")}
    for name in [name for name in contents if name.endswith(("labels.txt", "categories.txt"))]:
        del contents[name]
        warn("a single file has no class names; end -o in / to keep them")
    if len(contents) > 1:
        raise UavcvError(f"a .txt holds one sequence, but there are {len(contents)}; end -o in /")
    for content in contents.values():
        yield from [content] if isinstance(content, bytes) else content
