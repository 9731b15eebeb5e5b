"""Shared state of dataset writers: samples, output names and counts of lost information."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import orjson

from uavcv.core.boxes import FloatArray
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.points import drop_points

OutputFiles = Iterator[tuple[str, bytes | Iterable[bytes]]]
"""Pairs of a path relative to the output directory and the file's content."""

LOSS_MESSAGES = {
    "outlines": "polygons were reduced to their boxes",
    "oriented": "oriented boxes were reduced to axis-aligned boxes",
    "holes": "polygons have holes or multiple parts, now joined by zero-width cuts",
    "ignore": "objects marked as crowd, difficult or ignored were omitted",
    "regions": "ignored regions were omitted",
    "scores": "scores were omitted",
    "attributes": "objects lost attributes",
    "negatives": "images without objects were omitted",
    "fractions": "objects were rounded to whole pixels",
    "overhang": "objects were clipped to the image bounds",
    "empty": "objects with no area inside the image were omitted",
    "instances": "objects touch or overlap others, and cannot be separated again",
    "places": "objects lost their position in the image",
}
DEFAULT_SPLIT = "default"
"""CVAT's and Datumaro's name for the only split, in a layout that requires one."""
_BATCH_SIZE = 20_000


class ExportItem(NamedTuple):
    sample: Sample
    name: str
    """The image path relative to its split. Its `stem` is unique within the split."""
    subdirectory: str = ""
    """The subdirectory of its dataset, if multiple datasets are written at once."""

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def split_prefix(self) -> str:
        """The split directory with a trailing slash, or "" in a dataset without splits."""
        return f"{self.sample.split}/" if self.sample.split else ""


@dataclass(frozen=True)
class DatasetExport:
    dataset: Dataset
    image_names: list[str]
    losses: Counter[str] = field(default_factory=Counter)
    """Counts, by the keys of `LOSS_MESSAGES`."""
    jobs: int = 1

    @property
    def items(self) -> list[ExportItem]:
        return list(map(ExportItem, self.dataset.samples, self.image_names, strict=True))

    @cached_property
    def has_polygons(self) -> bool:
        return bool(self.dataset.objects.has_polygon.any())

    @cached_property
    def has_oriented_boxes(self) -> bool:
        return bool(self.dataset.objects.is_oriented.any())

    def group_by_split(self) -> dict[str, list[ExportItem]]:
        grouped = defaultdict(list)
        for item in self.items:
            grouped[item.split_prefix].append(item)
        return grouped

    def drop_unsupported(self, capabilities: frozenset[str]) -> Self:
        """Drop the objects that `capabilities` excludes, and count all losses in `losses`."""
        dataset = self.dataset
        if "points" not in capabilities:
            dataset = drop_points(dataset, "write a format that stores points, such as --to coco")
        objects = dataset.objects
        is_region = objects.labels == IGNORE_REGION_LABEL
        drop_masks = {"regions": is_region, "ignore": objects.ignore & ~is_region}
        keep = np.ones(len(objects), bool)
        for name in drop_masks.keys() - capabilities:
            self.losses[name] += int(drop_masks[name].sum())
            keep &= ~drop_masks[name]
        if "outlines" not in capabilities:
            has_outline = objects.has_polygon & ~objects.is_oriented
            self.losses["outlines"] += int((keep & has_outline).sum())
            if "oriented" not in capabilities:
                self.losses["oriented"] += int((keep & objects.is_oriented).sum())
        if "scores" not in capabilities:
            self.losses["scores"] += int((keep & ~np.isnan(objects.scores)).sum())
        if "attributes" not in capabilities:
            attribute_dicts = objects[keep & objects.records.astype(bool)].attributes
            self.losses["attributes"] += sum(
                any(
                    value and name not in capabilities for name, value in (attributes or {}).items()
                )
                for attributes in attribute_dicts
            )
        return replace(self, dataset=dataset if keep.all() else dataset.with_objects(objects, keep))


def format_columns(table: FloatArray, decimals: int) -> list[list[str]]:
    """Format each column of numbers without trailing zeros, several times as fast as `%g`.

    >>> format_columns(np.array([[1, 0.25], [30, 1 / 3]]), 2)
    [['1', '30'], ['0.25', '0.33']]
    """
    columns = np.ascontiguousarray(table.T).round(decimals) + 0.0
    texts = (orjson.dumps(column, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1] for column in columns)
    return [(text + b",").replace(b".0,", b",").decode().split(",")[: len(table)] for text in texts]


def iter_item_rows[Row](
    items: list[ExportItem], build_rows: Callable[[Detections, FloatArray], list[Row]]
) -> Iterator[tuple[ExportItem, list[Row]]]:
    """Yield each item with its rows.

    `build_rows` receives the objects of a batch of images, and their image bounds of shape (N, 4).
    """
    start = total = 0
    for stop, item in enumerate(items, 1):
        total += len(item.sample.objects)
        if total < _BATCH_SIZE and stop < len(items):
            continue
        batch, start, total, offset = items[start:stop], stop, 0, 0
        counts = [len(batch_item.sample.objects) for batch_item in batch]
        image_bounds = np.array(
            [(0, 0, *(batch_item.sample.size or (np.inf, np.inf))) for batch_item in batch], float
        )
        objects = Detections.concatenate([batch_item.sample.objects for batch_item in batch])
        rows = build_rows(objects, image_bounds.repeat(counts, axis=0))
        for batch_item, count in zip(batch, counts, strict=True):
            yield batch_item, rows[offset : offset + count]
            offset += count
