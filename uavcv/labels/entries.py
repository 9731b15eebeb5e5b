"""`ImageEntry`, the state of one image while its labels are read."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from uavcv.core.errors import UavcvError
from uavcv.imagery.georef import Georef
from uavcv.labels.conflicts import are_objects_equal
from uavcv.labels.dataset import LabelError, Sample

Size = tuple[int, int]


@dataclass(slots=True)
class ImageEntry:
    """An image and its label file."""

    index: int
    label_path: str
    image: str
    split: str | None
    size: Size | None
    georef: Georef | None = None
    error: UavcvError | None = None
    transform: Any = None
    label_errors: list[LabelError] = field(default_factory=list)
    stated_size: Size | None = None
    """The image size in the label file, if the image has another."""
    unsupported_rows: list[tuple[str, str, str | None]] = field(default_factory=list)
    """The location, the shape type and the class of each row that has no area."""


def drop_duplicate_samples(
    entries: list[ImageEntry], samples: list[Sample]
) -> tuple[list[ImageEntry], list[Sample]]:
    """Keep one sample of an image in each split, and fail it if its label files disagree."""
    if len({entry.image for entry in entries}) == len(entries):
        return entries, samples
    indices_by_image = defaultdict(list)
    for index in sorted(range(len(entries)), key=lambda index: entries[index].split is None):
        indices_by_image[entries[index].image].append(index)
    duplicate_indices = set()
    for indices in indices_by_image.values():
        first_by_split: dict[str | None, int] = {}
        for index in indices:
            entry = entries[index]
            first = first_by_split.setdefault(entry.split, index) if entry.split else indices[0]
            if first == index or samples[first].error or samples[index].error:
                continue
            duplicate_indices.add(index)
            if not are_objects_equal(samples[first].objects, samples[index].objects):
                files = " and ".join(dict.fromkeys((entries[first].label_path, entry.label_path)))
                message = (
                    f"has two different sets of labels, in {files}; merge them, or name one file"
                )
                samples[first] = replace(
                    Sample.from_error(entry.image, f"{entry.image}: {message}"),
                    split=entries[first].split,
                    label_errors=(LabelError(entry.image, message, "unrecognized"),),
                )
    kept_indices = [index for index in range(len(entries)) if index not in duplicate_indices]
    return [entries[index] for index in kept_indices], [samples[index] for index in kept_indices]
