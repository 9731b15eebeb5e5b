"""`DatasetBuilder`, which validates the rows that format readers parse and builds a `Dataset`.

A reader parses a batch of regular labels as columns, which is several times faster. If that raises,
it parses the batch row by row, which accepts every variant and locates each error.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import batched
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import shapely
from numpy.typing import ArrayLike

from uavcv.core.boxes import IndexArray
from uavcv.core.detections import Detections, Feature
from uavcv.core.errors import UavcvError, describe_error, format_size, wrap_read_errors
from uavcv.core.forks import map_forked
from uavcv.core.polygons import COORDINATE_DECIMALS
from uavcv.imagery.files import open_image, read_image_size
from uavcv.imagery.image import get_exif_transpose_matrix
from uavcv.labels.alignment import compute_raw_transform, compute_resize_transform
from uavcv.labels.coverage import validate_negatives
from uavcv.labels.dataset import Dataset, Defect, LabelError, Sample, Severity
from uavcv.labels.entries import ImageEntry, Size, drop_duplicate_samples
from uavcv.labels.layout import DatasetLayout, get_directory
from uavcv.labels.rows import (
    InvalidGeometry,
    LabelRow,
    TruncatedRow,
    UnsupportedShape,
    to_detections,
)

_BATCH_SIZE = 20_000
_BATCH_FILE_COUNT = 100
_MAX_COORDINATE_PX = 1e9


# Tuples pickle several times faster than dataclasses.
_get_entry_fields = attrgetter(*ImageEntry.__slots__)


class DatasetBuilder:
    def __init__(self, layout: DatasetLayout, row_noun: str = "line") -> None:
        self.layout, self.row_noun = layout, row_noun
        self.entries: list[ImageEntry] = []
        self._rows: list[LabelRow] = []
        self._batches: list[Detections] = []
        self._entry_indices: list[IndexArray] = []  # For each row of `_batches`.
        self._row_counts: list[tuple[int, int]] = []  # For `_rows`: entry indices and row counts.
        self._records: dict[bytes, Feature] = {}
        self.defects: list[Defect] = []

    def read_parallel[Raw](
        self,
        items: Sequence[Raw],
        read_item: Callable[[DatasetBuilder, Raw], object],
        min_chunk_size: int = 250,
        read_batch: Callable[[DatasetBuilder, Sequence[Raw]], object] | None = None,
    ) -> None:
        """Call `read_item` on each item in `layout.jobs` processes, preserving the order.

        `read_batch` is tried first on several items. Its last call must be `add_columns`.
        """

        def read_chunk(chunk: Sequence[Raw]) -> tuple[Any, ...]:
            builder = DatasetBuilder(self.layout, self.row_noun)
            for batch in batched(chunk, _BATCH_FILE_COUNT, strict=False):
                entry_count = len(builder.entries)
                if read_batch:
                    with suppress(Exception):
                        read_batch(builder, batch)
                        continue
                del builder.entries[entry_count:]
                for item in batch:
                    read_item(builder, item)
            builder._flush_rows()
            entries = list(map(_get_entry_fields, builder.entries))
            return entries, builder._batches, builder._entry_indices

        chunk_size = max(min_chunk_size, math.ceil(len(items) / self.layout.jobs))
        chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
        self._flush_rows()
        for entries, batches, entry_indices in map_forked(read_chunk, chunks, fork=True):
            offset = len(self.entries)
            self.entries += [ImageEntry(offset + index, *fields) for index, *fields in entries]
            self._entry_indices += [offset + indices for indices in entry_indices]
            self._batches += batches

    def add_image(
        self, label_path: str, image: str, split: str | None, stated_size: Size | None = None
    ) -> ImageEntry:
        """Add an image. A missing file is not an error, since pixel labels do not need it."""
        entry = ImageEntry(
            len(self.entries),
            label_path,
            image,
            split,
            stated_size if stated_size and all(stated_size) else None,
        )
        self.entries.append(entry)
        try:
            self._read_image_size(entry)
        except UavcvError as error:
            entry.error = error if os.path.isfile(image) else None
        return entry

    def _read_image_size(self, entry: ImageEntry) -> None:
        stated_size = entry.size
        if not self.layout.read_georef:
            entry.size = read_image_size(entry.image)
            if stated_size in (None, entry.size):
                return
        with open_image(Path(entry.image)) as image:
            entry.size = (image.width, image.height)
            entry.georef = image.georef
        if stated_size and stated_size != entry.size and stated_size == image.stored_size:
            entry.transform = get_exif_transpose_matrix(
                image.orientation, stated_size
            )  # The tool ignored the orientation.
        elif stated_size and stated_size != entry.size and image.is_raw:
            entry.transform = compute_raw_transform(stated_size, entry.size, entry.image)
        elif stated_size and stated_size != entry.size:
            entry.stated_size = stated_size

    @contextmanager
    def capture_file_errors(
        self, path: str, description: str, entry: ImageEntry | None = None
    ) -> Iterator[None]:
        """Record an error in reading a label file as a failure of its image."""
        entry_count = len(self.entries)
        try:
            with wrap_read_errors(path, description):
                yield
        except UavcvError as error:
            if not entry and len(self.entries) == entry_count:
                image = None
                with suppress(UavcvError):
                    image = self.layout.find_image(path, path)
                self.entries.append(
                    ImageEntry(
                        entry_count, path, image or path, self.layout.infer_split(path), None
                    )
                )
            entry = entry or self.entries[-1]
            entry.error = error
            entry.label_errors = [
                LabelError(path, str(error).removeprefix(f"{path}: "), "unrecognized")
            ]

    def add_rows[Raw](
        self,
        entry: ImageEntry,
        rows: Iterable[tuple[Any, Raw]],
        parse: Callable[[Raw], LabelRow | None],
        format_row_id: Callable[[Any], object] = str,
    ) -> None:
        """Parse and add the (row id, raw row) pairs of an image.

        `parse` raises for an invalid row, and `format_row_id` formats its id for the message.
        """
        pending_rows, initial_count = self._rows, len(self._rows)
        truncated = []

        def record_error(row_id: Any, reason: str, error_type: str) -> None:
            entry.label_errors.append(
                LabelError(
                    f"{entry.label_path}: {self.row_noun} {format_row_id(row_id)}",
                    reason,
                    error_type,
                )
            )

        for row_id, raw in rows:
            try:
                if (row := parse(raw)) is None:
                    continue
                x0, y0, x1, y1 = row[0]
                if not (
                    -_MAX_COORDINATE_PX
                    < x0
                    <= x1
                    < _MAX_COORDINATE_PX
                    > y1
                    >= y0
                    > -_MAX_COORDINATE_PX
                ):
                    if not all(abs(value) < _MAX_COORDINATE_PX for value in row.box):
                        raise InvalidGeometry("its box is not finite")
                    record_error(row_id, "its box has a negative size", "flipped")
                    row = row._replace(box=(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)))
                pending_rows.append(row)
            except UnsupportedShape as shape:
                location = f"{entry.label_path}: {self.row_noun} {format_row_id(row_id)}"
                entry.unsupported_rows.append((location, shape.shape_type, shape.label))
            except InvalidGeometry as error:
                record_error(row_id, describe_error(error), "invalid")
            except TruncatedRow as error:
                truncated.append((row_id, describe_error(error)))
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                record_error(row_id, describe_error(error), "unrecognized")
        for row_id, message in truncated:
            record_error(
                row_id, message, "invalid" if len(pending_rows) > initial_count else "unrecognized"
            )
        self._row_counts.append((entry.index, len(pending_rows) - initial_count))
        if len(pending_rows) >= _BATCH_SIZE:
            self._flush_rows()

    def add_columns(self, entry_indices: ArrayLike, objects: Detections) -> None:
        """Add `objects`, given the index of each one's entry. Raises if any box is invalid."""
        boxes = objects.boxes
        if not ((abs(boxes) < _MAX_COORDINATE_PX).all() and (boxes[:, :2] <= boxes[:, 2:]).all()):
            raise InvalidGeometry("a box is not finite or has a negative size")
        self._flush_rows()
        self._batches.append(objects)
        self._entry_indices.append(np.asarray(entry_indices, np.intp))

    def get_shared_record(self, attributes: dict[str, Any]) -> Feature | None:
        """Return a record of `attributes`, shared by all objects with equal attributes."""
        if not attributes:
            return None
        return self._records.setdefault(orjson.dumps(attributes), {"properties": attributes})

    def add_negatives(self) -> None:
        """Add the images without a label file in labeled directories, as negatives."""
        known_paths = {path for entry in self.entries for path in (entry.image, entry.label_path)}
        directories = {get_directory(entry.image) for entry in self.entries}
        for image in self.layout.image_paths:
            if image not in known_paths and get_directory(image) in directories:
                self.add_image(image, image, self.layout.infer_split(image))

    def _flush_rows(self) -> None:
        if self._rows:
            self._batches.append(to_detections(self._rows))
            self._entry_indices.append(np.repeat(*np.array(self._row_counts, np.intp).T))
        self._rows.clear()
        self._row_counts.clear()

    def transform_objects(self, transform: Callable[[Detections], Detections]) -> None:
        """Apply `transform`, which keeps the rows and their order, to all objects added so far."""
        self._flush_rows()
        self._batches = [transform(Detections.concatenate(self._batches))]

    def build_dataset(
        self,
        format_name: str,
        is_normalized: bool = False,
        unmatched_labels: Mapping[str, str | None] | None = None,
        **fields: Any,
    ) -> Dataset:
        """Build the dataset.

        Args:
            is_normalized: If True, coordinates are fractions of each image's size.
            unmatched_labels: The split of each label file that has no image, and so no entry.
        """
        self._flush_rows()
        image_indices = np.concatenate([np.empty(0, np.intp), *self._entry_indices])
        objects, self._batches = Detections.concatenate(self._batches), []
        if is_normalized:
            sizes = np.array([entry.size or (1, 1) for entry in self.entries]).reshape(-1, 2)
            objects = _denormalize_objects(
                objects, sizes[image_indices], clip=not self.layout.lenient
            )
        counts = np.bincount(image_indices, minlength=len(self.entries)).tolist()
        parts = objects[np.argsort(image_indices, kind="stable")].split(counts)
        self._check_unsupported_rows(objects, counts)
        samples = list(map(self.build_sample, self.entries, parts, strict=True))
        entries, samples = drop_duplicate_samples(self.entries, samples)
        dataset = Dataset(
            str(self.layout.path),
            samples,
            format=format_name,
            defects=tuple(self.defects),
            **fields,
        )
        if format_name == "folders":  # It has no label files.
            return dataset
        implicit_indices = {
            index
            for index, entry in enumerate(entries)
            if entry.label_path == entry.image and not entry.label_errors
        }
        unmatched = {
            entry.label_path: entry.split
            for entry in (entries if implicit_indices else ())
            if entry.label_path != entry.image and not os.path.isfile(entry.image)
        }
        return validate_negatives(
            dataset,
            implicit_indices,
            {**unmatched, **(unmatched_labels or {})},
            requires_label_file=format_name in ("masks", "visdrone"),
        )

    def _check_unsupported_rows(self, objects: Detections, object_counts: list[int]) -> None:
        """Fail an image if omitting a point or a line would turn an object into background."""
        if not (entries := [entry for entry in self.entries if entry.unsupported_rows]):
            return
        object_classes = {label.casefold() for label in set(objects.labels)}
        omitted_counts = Counter[tuple[str, str | None]]()
        for entry in entries:
            for location, shape_type, label in entry.unsupported_rows:
                if label is not None and (
                    label.casefold() in object_classes or not object_counts[entry.index]
                ):
                    message = f"'{label}' is a {shape_type}, expected a box or a polygon"
                    entry.label_errors.append(LabelError(location, message, "unrecognized"))
                else:
                    omitted_counts[shape_type, entry.split] += 1
        for (shape_type, split), count in omitted_counts.items():
            path = str(self.layout.path)
            message = f"{path}: {count} labels of type {shape_type} have no area and are not read"
            self.defects.append(Defect(path, message, split, Severity.UNSUPPORTED))

    def _scale_to_image(self, entry: ImageEntry, objects: Detections) -> Detections:
        """Scale labels that were drawn before the image was resized, or else fail the entry."""
        if not (entry.stated_size and entry.size) or entry.error or not len(objects):
            return objects
        mismatch = (
            f"is {format_size(entry.size)},"
            f" but {entry.label_path} states {format_size(entry.stated_size)}"
        )
        transform = compute_resize_transform(entry.stated_size, entry.size, objects.boxes)
        if transform is None:
            message = (
                f"{mismatch}, and the labels do not fit a resized copy;"
                " restore the image, or correct the stated size"
            )
            entry.error = UavcvError(f"{entry.image}: {message}")
            entry.label_errors.append(LabelError(entry.image, message, "unrecognized"))
            return objects
        if self.layout.lenient:
            entry.label_errors.append(LabelError(entry.image, mismatch, "size"))
        else:
            message = f"{entry.image}: {mismatch}, so its labels are scaled"
            self.defects.append(Defect(entry.image, message, entry.split, Severity.NOTE))
        return objects.apply_affine(transform)

    def build_sample(self, entry: ImageEntry, objects: Detections) -> Sample:
        objects = self._scale_to_image(entry, objects)
        error: object = entry.error
        if entry.label_errors and not error and not self.layout.lenient:
            (location, reason, _), extra_count = entry.label_errors[0], len(entry.label_errors) - 1
            is_repairable = all(
                label_error.error_type == "flipped" for label_error in entry.label_errors
            )
            hint = "correct it, or repair it with uavcv clean" if is_repairable else "correct it"
            error = (
                f"{location}: {reason}{f' (and {extra_count} more)' if extra_count else ''}; {hint}"
            )
        if error:
            failed = Sample.from_error(entry.image, error)
            return replace(failed, split=entry.split, label_errors=tuple(entry.label_errors))
        objects = objects if entry.transform is None else objects.apply_affine(entry.transform)
        sample = Sample.from_detections(entry.image, objects, entry.size, entry.georef, entry.split)
        return (
            replace(sample, label_errors=tuple(entry.label_errors))
            if entry.label_errors
            else sample
        )


def _denormalize_objects(objects: Detections, sizes: Any, clip: bool) -> Detections:
    """Scale fractions to pixels. An oriented box is never clipped, which would change its angle."""
    is_clipped = (~objects.is_oriented & clip)[:, None]

    def scale_points(points: Any, rows: Any = slice(None)) -> Any:
        points = np.where(is_clipped[rows], points.clip(0, 1), points)
        return (points * sizes[rows]).round(COORDINATE_DECIMALS) + 0.0

    vertices = scale_points(*shapely.get_coordinates(objects.polygons, return_index=True))
    return replace(
        objects,
        boxes=np.hstack([scale_points(objects.boxes[:, :2]), scale_points(objects.boxes[:, 2:])]),
        polygons=shapely.set_coordinates(objects.polygons.copy(), vertices),
        points=scale_points(objects.points),
    )
