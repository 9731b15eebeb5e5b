"""Detection and decoding of COCO files, with the spellings that exporters use for its keys."""

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import orjson

from uavcv.core.inputs import suspend_tracking
from uavcv.labels.label_files import read_bytes
from uavcv.labels.layout import get_basename

Json = dict[str, Any]

PATH_KEY = "uavcv_path"
"""The key of an image's path relative to the JSON file, in a file written without images."""
_IMAGE_NAME_KEYS = (PATH_KEY, "file_name", "filename", "fileName", "name", "path", "coco_url")
_ANNOTATION_FILE_PATTERN = re.compile(r"\.coco\.json$|^instances_")
_BATCH_SIZE = 5000


class Document(msgspec.Struct):
    """A COCO file. Annotations are decoded lazily, since a million dicts take a gigabyte."""

    images: list[Json]
    categories: list[Json]
    annotations: list[msgspec.Raw] | None = None
    annotation: list[msgspec.Raw] | None = None
    """HIT-UAV's spelling of `annotations`."""

    def __post_init__(self) -> None:
        if not self.annotations and self.annotation is not None:
            self.annotations = self.annotation
        self.images = _normalize_entries(self.images, "image")
        self.categories = _normalize_entries(self.categories, "category")


def _normalize_entries(entries: list[Json], noun: str) -> list[Json]:
    """Add the standard keys for their other spellings, and drop exact repetitions."""
    for entry in entries:
        if "id" not in entry:
            entry["id"] = entry.get(f"{noun}_id", entry.get(f"{noun}Id"))
            if entry["id"] is None:
                raise KeyError("id")
        if noun == "category" and "name" not in entry:
            entry["name"] = entry.get("label") or entry.get("category_name") or entry["name"]
    by_id = {entry["id"]: entry for entry in entries}
    is_repeated = len(by_id) < len(entries) and all(by_id[e["id"]] == e for e in entries)
    return list(by_id.values()) if is_repeated else entries


def to_document(parsed: Json) -> Document:
    lists = parsed.get("annotations"), parsed.get("annotation")
    return Document(parsed["images"], parsed["categories"], *lists)


def load_document(path: str) -> Document:
    text = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(text, type=Document)
    except msgspec.DecodeError:  # Python writes NaN, which is not JSON but affects only one row.
        return to_document(json.loads(text.decode()))


@suspend_tracking()
def is_coco_file(path: str) -> bool:
    """Detect a COCO file, including a truncated one, whose split would be silently omitted."""
    text = read_bytes(path)
    keys = [re.search(rb'"%b"\s*:\s*\[' % key, text) for key in (b"images", b"categories")]
    if all(keys):
        return True
    return (
        any(keys) or bool(_ANNOTATION_FILE_PATTERN.search(get_basename(path)))
    ) and not _is_json(text)


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=msgspec.Raw)
    except msgspec.DecodeError, RecursionError:
        return False
    return True


def build_location_keys(relative_path: str, split: str | None) -> Json:
    """Return the keys of an image that is not beside its JSON file."""
    return {PATH_KEY: relative_path} | ({"split": split} if split else {})


def get_image_name(image: Json) -> str:
    if name := next(filter(None, map(image.get, _IMAGE_NAME_KEYS)), None):
        return str(name)
    raise ValueError(f"image {image.get('id')!r} has no file_name")


def normalize_id(value: Any) -> Any:
    """Return an id as an integer if it spells one, since a file may write both 7 and "7".

    >>> [normalize_id(value) for value in (7, "7", "007", "north")]
    [7, 7, '007', 'north']
    """
    is_integer = isinstance(value, str) and re.fullmatch(r"0|[1-9][0-9]{0,17}", value)
    return int(value) if is_integer else value


def iter_batches(annotations: list[Any]) -> Iterator[tuple[int, list[Any] | bytes]]:
    """Yield the index of each batch's first annotation, and the batch, which may be JSON text."""
    for start in range(0, len(annotations), _BATCH_SIZE):
        batch = annotations[start : start + _BATCH_SIZE]
        yield start, b"[%b]" % b",".join(batch) if isinstance(batch[0], msgspec.Raw) else batch


def group_by_image(
    annotations: list[Json] | bytes, start: int = 0
) -> Iterator[tuple[Any, list[tuple[Any, Json]]]]:
    """Yield each image id with its (id, annotation) pairs. Missing ids count from `start` + 1."""
    grouped = defaultdict(list)
    parsed = orjson.loads(annotations) if isinstance(annotations, bytes) else annotations
    for index, annotation in enumerate(parsed, start + 1):
        if "imageId" in annotation:
            annotation |= {
                f"{noun}_id": annotation.pop(f"{noun}Id")
                for noun in ("image", "category")
                if f"{noun}Id" in annotation
            }
        grouped[annotation["image_id"]].append((annotation.get("id", index), annotation))
    return ((normalize_id(key), rows) for key, rows in grouped.items())
