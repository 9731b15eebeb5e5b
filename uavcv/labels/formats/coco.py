"""COCO: one JSON file per split."""

import re
from contextlib import suppress
from functools import cache, partial
from typing import Any

from uavcv.core.errors import UavcvError, wrap_read_errors
from uavcv.labels import legend
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.coverage import build_unlabeled_defect
from uavcv.labels.dataset import Dataset, Defect, Severity
from uavcv.labels.entries import ImageEntry
from uavcv.labels.formats.coco_annotations import AnnotationParser
from uavcv.labels.formats.coco_documents import (
    Document,
    Json,
    get_image_name,
    group_by_image,
    is_coco_file,
    iter_batches,
    load_document,
    normalize_id,
    to_document,
)
from uavcv.labels.layout import DatasetLayout, get_basename, get_stem

_OTHER_TASK = re.compile(r"(?<![^/])(?:image_info|labels|stuff|panoptic)_(?=[^/]*$)")
_MAX_FRACTION = 1.1


def is_format(layout: DatasetLayout) -> bool:
    return any(map(is_coco_file, layout.list_files(".json")))


def read_dataset(layout: DatasetLayout) -> Dataset:
    paths = [path for path in layout.list_files(".json") if is_coco_file(path)]
    # The original COCO dataset and Datumaro's exports have other tasks for the same images.
    paths = [
        path
        for path in paths
        if not get_basename(path).startswith(("captions_", "person_key"))
        and (
            (instances_path := _OTHER_TASK.sub("instances_", path)) == path
            or instances_path not in paths
        )
    ] or paths
    reader = _CocoReader(layout)
    for path in paths:
        with wrap_read_errors(path, "COCO"):
            reader.add_document(load_document(path), path)
    return reader.build_dataset()


def from_document(document: Json, name: str, layout: DatasetLayout) -> Dataset:
    reader = _CocoReader(layout)
    reader.add_document(to_document(document), name)
    return reader.build_dataset()


class _CocoReader:
    def __init__(self, layout: DatasetLayout) -> None:
        self.layout = layout
        self.builder = DatasetBuilder(layout, "annotation")
        self.declared_classes: list[str] = []
        self.orphans: list[str] = []
        self.colors: dict[str, Any] = {}
        self.image_ids: dict[str | None, Any] = {}
        self.category_ids: dict[Any, str] = {}

    def add_document(self, document: Document, path: str) -> None:
        names = {normalize_id(c["id"]): str(c["name"]).strip() for c in document.categories}
        if not all(
            category["name"] is not None and str(category["name"]).strip()
            for category in document.categories
        ):
            raise ValueError("a category has no name")
        split = self.layout.infer_split(path, by_file_name=True)
        if document.annotations is None and document.images:
            message = "has no 'annotations' list"
            self.builder.defects.append(build_unlabeled_defect(path, split, message))
            return
        # Sort by id, as pycocotools does, since the order breaks ties between scores.
        ids = [normalize_id(image["id"]) for image in document.images]
        order = sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))
        images, offset = [document.images[index] for index in order], len(self.builder.entries)
        self.builder.read_parallel(images, partial(_add_image, path))
        entries = dict(zip(map(ids.__getitem__, order), self.builder.entries[offset:], strict=True))
        if len(entries) < len(images) or len(names) < len(document.categories):
            raise ValueError("two of its images or categories have the same id")
        parser = AnnotationParser(self.builder, names)
        annotated_ids, orphans = self._add_annotations(document.annotations or [], entries, parser)
        self.orphans += [f"{path}: annotation {annotation_id}" for annotation_id, _ in orphans]
        # The image_id may be a misspelling of the id of an image that seems to be a negative.
        if orphans and (not self.layout.lenient or len(annotated_ids) < len(entries)):
            annotation_id, key = orphans[0]
            message = (
                f"{path}: annotation {annotation_id}: image_id {key!r} is not in 'images';"
                " correct it"
            )
            self.builder.defects.append(Defect(path, message, split, Severity.ERROR))
        parents = {category.get("supercategory") for category in document.categories}
        for category in document.categories:
            name = names[key := normalize_id(category["id"])]
            # Roboflow adds a parent of all classes, which no object has.
            if (key in parser.used_ids or key or name not in parents) and not category.get(
                "ignore"
            ):
                self.declared_classes.append(name)
            if color := legend.parse_color(category.get("color")):
                self.colors[name] = color
        if any(len(category.get("keypoints") or ()) > 1 for category in document.categories):
            message = f"{path}: its keypoints are not read"
            self.builder.defects.append(Defect(path, message, split, Severity.UNSUPPORTED))
        self.image_ids |= {entry.image: key for key, entry in entries.items()}
        self.category_ids |= names

    def _add_annotations(
        self, annotations: list[Any], entries: dict[Any, ImageEntry], parser: AnnotationParser
    ) -> tuple[set[Any], list[tuple[Any, Any]]]:
        """Return the ids of the annotated images, and each orphan's id and image id."""
        annotated_ids: set[Any] = set()
        orphans = []
        get_ids_by_name = cache(partial(_index_by_name, entries))
        for start, batch in iter_batches(annotations):
            if isinstance(batch, bytes):
                with suppress(ValueError, KeyError):
                    keys, objects = parser.parse_columns(batch)
                    self.builder.add_columns([entries[key].index for key in keys], objects)
                    annotated_ids.update(keys)
                    continue
            for image_id, rows in group_by_image(batch, start):
                key = image_id if image_id in entries else get_ids_by_name().get(image_id)
                if key in entries:
                    self.builder.add_rows(entries[key], rows, parser.parse_annotation)
                    annotated_ids.add(key)
                else:
                    orphans += [(annotation_id, image_id) for annotation_id, _ in rows]
        return annotated_ids, orphans

    def build_dataset(self) -> Dataset:
        ids: Json = {
            "image_ids": self.image_ids,
            "category_ids": self.category_ids,
            "orphan_labels": tuple(self.orphans),
        }
        dataset = self.builder.build_dataset(
            "coco", declared_classes=self.declared_classes, colors=self.colors, **ids
        )
        boxes = (sample.objects.boxes for sample in dataset.samples if len(sample.objects))
        if all((b <= _MAX_FRACTION).all() for b in boxes) and (dataset.objects.boxes % 1).any():
            raise UavcvError(
                f"{dataset.name}: its boxes are fractions of the image size, but COCO's are pixels"
            )
        return dataset


def _index_by_name(entries: dict[Any, ImageEntry]) -> dict[str, Any]:
    """Return the id of each file name and stem, or None if several images have it."""
    ids: dict[str, Any] = {}
    for key, entry in entries.items():
        for name in {get_basename(entry.image), get_stem(entry.image)}:
            ids[name] = None if name in ids else key
    return ids


def _add_image(path: str, builder: DatasetBuilder, image: Json) -> None:
    name = builder.layout.resolve_image(path, get_image_name(image))
    split = image.get("split") or builder.layout.infer_split(path, by_file_name=True)
    size = round(float(image.get("width") or 0)), round(float(image.get("height") or 0))
    builder.add_image(path, name, split and str(split), size)
