"""Frame order and camera motion in a sequence: a video, or the images of one directory."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError, format_size, wrap_read_errors
from uavcv.core.output import get_format_suffix
from uavcv.imagery.files import VIDEO_SUFFIXES
from uavcv.labels import stream
from uavcv.labels.dataset import Sample, merge_sample_parts
from uavcv.labels.records import HAS_SUCCESSOR

_NUMBER_PATTERN = re.compile(r"(\d+)")
_FRAME_NAME_PATTERN = re.compile(r"(.*)#(\d{1,9})", re.DOTALL)
_NUMBERED_FILE_PATTERN = re.compile(r"(?:[a-z]+[_-]?)?(0\d{1,8}|\d{1,5})(?:\.\w+)?", re.IGNORECASE)


class FramePosition(NamedTuple):
    sequence: str
    """The video, stream or directory."""
    number: int | None
    """A video frame's zero-based index, or the number in a file name such as `000012.jpg`."""
    is_video: bool


def parse_frame_name(image: str | None) -> FramePosition:
    """Return the sequence and frame number of a record's `image`.

    >>> tuple(parse_frame_name("a/b.mp4#12")), tuple(parse_frame_name("a/img0012.jpg"))
    (('a/b.mp4', 12, True), ('a', 12, False))
    """
    if match := _FRAME_NAME_PATTERN.fullmatch(image or ""):
        return FramePosition(match[1], int(match[2]), True)
    directory, name = os.path.split(image or "")
    match = _NUMBERED_FILE_PATTERN.fullmatch(name)
    return FramePosition(directory, int(match[1]) if match else None, False)


def sort_frames(samples: Iterable[Sample]) -> list[Sample]:
    """Sort by sequence and then by name, comparing numbers by value."""
    return sorted(samples, key=lambda sample: _get_sort_key(sample.image or ""))


def _get_sort_key(image: str) -> tuple[str, list[str]]:
    parts = [part.zfill(24) if part.isdecimal() else part for part in _NUMBER_PATTERN.split(image)]
    return parse_frame_name(image).sequence, parts


def group_sequences(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    """Return the sorted frames of each sequence."""
    sequences: dict[str, list[Sample]] = {}
    for sample in sort_frames(samples):
        sequences.setdefault(parse_frame_name(sample.image).sequence, []).append(sample)
    return sequences


def get_sequence_name(sequence: str) -> str:
    """Return the name that MOTChallenge would give a video or a directory of frames.

    >>> get_sequence_name("mot/Venice-2/img1"), get_sequence_name("flights/a.MP4")
    ('Venice-2', 'a')
    """
    path = Path(sequence).absolute()
    path = path.parent if path.name == "img1" else path
    return path.stem if path.suffix.lower() in VIDEO_SUFFIXES else path.name


def assign_frame_numbers(images: Iterable[str]) -> dict[int, str]:
    """Number the frames of a sequence from 1, by their names if these allow it, or in order."""
    images = sorted(images, key=_get_sort_key)
    positions = list(map(parse_frame_name, images))
    numbers = [(position.number or 0) + position.is_video for position in positions]
    is_numbered = len(set(numbers)) == len(numbers) and None not in (p.number for p in positions)
    offset = int(0 in numbers)
    numbers = [n + offset for n in numbers] if is_numbered else list(range(1, len(images) + 1))
    return dict(zip(numbers, images, strict=True))


def check_frame_order(previous: Sample, sample: Sample) -> None:
    """Reject video frames that are out of order, and numbered files that were sorted as text."""
    before, after = parse_frame_name(previous.image), parse_frame_name(sample.image)
    if before.number is None or after.number is None or after.number > before.number:
        return
    if after.is_video or len(str(sample.image)) < len(str(previous.image)):
        raise UavcvError(
            f"{sample.image}: follows {previous.image}, so the frames are not in order;"
            " sort them with uavcv track --sort"
        )


def get_time(sample: Sample) -> float | None:
    """Return the recorded seconds from the start of the sequence."""
    time_s = sample.metadata.get("time_s")
    if time_s is None and len(sample.objects):
        time_s = sample.objects[:1].get_numeric_property("time_s").item()
    return time_s if isinstance(time_s, int | float) and math.isfinite(time_s) else None


def get_camera_motion(sample: Sample) -> FloatArray | None:
    """Return the recorded homography from the previous frame's pixels to those of `sample`."""
    if not (values := sample.metadata.get("camera_motion")):
        return None
    with wrap_read_errors(f"{sample.image}: camera_motion", "nine numbers"):
        return np.asarray_chkfinite(values, np.float64).reshape(3, 3)


def with_camera_motion(sample: Sample, homography: FloatArray | None) -> Sample:
    if homography is None:
        return sample
    return sample.with_metadata(camera_motion=[float(f"{v:.6g}") for v in homography.flat])


def check_image_size(path: Path, size: tuple[int, int], expected: tuple[int, int] | None) -> None:
    """Raise if an image does not have the `expected` size, which its objects refer to."""
    if expected not in (None, size):
        raise UavcvError(
            f"{path}: is {format_size(size)}, but its objects were found in"
            f" {format_size(expected)}; check --images"
        )


def order_frames(parts: Iterable[Sample], source: object, sort: bool = False) -> Iterable[Sample]:
    """Return complete samples: those of a stream as they arrive, and any others sorted.

    Args:
        parts: The samples that were read from `source`, a path or an open pipe.
    """
    samples = merge_sample_parts(parts)
    is_stream = not isinstance(source, Path) or (
        get_format_suffix(source) in stream.SUFFIXES or source.is_fifo()
    )
    if is_stream and not sort:
        return samples
    return [sample.with_metadata(**{HAS_SUCCESSOR: False}) for sample in sort_frames(samples)]
