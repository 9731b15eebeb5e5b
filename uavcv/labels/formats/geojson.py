"""GeoJSON as a dataset: a FeatureCollection with a foreign member that lists images and classes.

GIS programs ignore that member. It stores what features cannot: sizes, splits and negatives.
"""

import codecs
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import orjson

from uavcv.core.detections import Feature
from uavcv.core.serialization import check_version
from uavcv.labels import legend, stream, vector
from uavcv.labels.dataset import Dataset, Sample, merge_sample_parts
from uavcv.labels.export import DatasetExport, ExportItem, OutputFiles
from uavcv.labels.features import PART_SIZE
from uavcv.labels.formats.coco_documents import PATH_KEY
from uavcv.labels.layout import LABELS_ONLY_MARKER, DatasetLayout
from uavcv.labels.projection import attach_georef
from uavcv.labels.records import drop_geometry, to_features

CAPABILITIES = frozenset(("outlines", "points", "ignore", "regions", "scores", "attributes"))
VERSION = 1
_OBJECTS_FILE = "objects.geojson"


class _Index(msgspec.Struct):
    version: int
    classes: list[str]
    pictures: list[dict[str, Any]]


class _Collection(msgspec.Struct):
    """A FeatureCollection whose features are decoded lazily."""

    features: list[msgspec.Raw]
    crs: Any = None
    uavcv: _Index | None = None


def read_file(path: Path, layout: DatasetLayout) -> Dataset | Iterator[Sample] | None:
    """Read a FeatureCollection. Return None if the file is not a single FeatureCollection."""
    try:
        collection = msgspec.json.decode(
            path.read_bytes().removeprefix(codecs.BOM_UTF8), type=_Collection
        )
    except msgspec.DecodeError, RecursionError:
        return None
    parts = stream.group_features(_iter_features(collection), str(path))
    if not (index := collection.uavcv):
        return parts
    check_version(index.version, VERSION)
    compact_parts = (
        part if layout.read_georef or _has_map_geometry(part) else drop_geometry(part)
        for part in parts
    )
    samples_by_image = {sample.image: sample for sample in merge_sample_parts(compact_parts)}
    samples = []
    for entry in index.pictures:
        parsed_sample = samples_by_image.pop(entry["image"], Sample(None))
        image = os.path.normpath(path.parent / entry.get(PATH_KEY, entry["image"]))
        size = (entry["width"], entry["height"]) if "width" in entry else None
        sample = Sample.from_detections(
            image, parsed_sample.objects, size, split=entry.get("split")
        )
        # Without a metadata record, a geometry that was edited in a GIS overrides its box.
        sample = replace(sample, metadata={}) if _has_map_geometry(sample) else sample
        samples.append(parsed_sample if parsed_sample.error else sample)
    return Dataset(
        str(path), [*samples, *samples_by_image.values()], index.classes, format="geojson"
    )


def _iter_features(collection: _Collection) -> Iterator[Feature]:
    for start in range(0, len(collection.features), PART_SIZE):
        text = b"[%b]" % b",".join(collection.features[start : start + PART_SIZE])
        yield from vector.reproject_to_wgs84(orjson.loads(text.decode()), collection.crs)


def _has_map_geometry(sample: Sample) -> bool:
    return any(record and record.get("geometry") for record in sample.objects.records)


def get_image_path(item: ExportItem) -> str:
    return item.split_prefix + item.name


def write_dataset(export: DatasetExport) -> OutputFiles:
    for split, items in export.group_by_split().items():
        yield split + _OBJECTS_FILE, serialize_document(export, items)
    yield from legend.serialize_class_list(export.dataset)


def serialize_document(
    export: DatasetExport, items: list[ExportItem], image_extras: list[dict[str, Any]] | None = None
) -> Iterator[bytes]:
    """Yield one file as JSON chunks. `image_extras` is for files written without images."""
    entries = []
    for sample, name, _ in items:
        entries.append(
            {"image": name, **dict(zip(("width", "height"), sample.size or (), strict=False))}
        )
        entries[-1] |= {"split": sample.split} if sample.split else {}
    for entry, keys in zip(entries, image_extras or (), strict=False):
        entry.update(keys)
    index = {"version": VERSION, "classes": export.dataset.classes, "pictures": entries}
    features = (
        to_features(replace(attach_georef(sample), image=name), with_split=True)
        for sample, name, _ in items
    )
    return vector.serialize_collection(
        chain.from_iterable(features),
        **({"description": LABELS_ONLY_MARKER} if image_extras else {}),
        uavcv=index,
    )
