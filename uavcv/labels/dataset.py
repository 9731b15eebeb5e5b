"""`Sample` and `Dataset`, the in-memory representation of every label format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypedDict, cast

import numpy as np

from uavcv.core.boxes import BoolArray, IndexArray
from uavcv.core.class_names import Color, deduplicate_names, rename_all, rename_keys
from uavcv.core.detections import IGNORE_REGION_LABEL, Detections
from uavcv.core.errors import UavcvError, format_names, strip_hidden_prefixes
from uavcv.imagery.georef import Georef, to_geojson_polygon
from uavcv.labels.features import build_features
from uavcv.labels.layout import parse_split_name
from uavcv.labels.mask import MaskFile

_PER_CLASS_KEYS = ("colors", "reliability", "recall")


class LabelError(NamedTuple):
    """An invalid or repaired row of a label file."""

    location: str
    message: str
    error_type: str
    """`invalid` if it has no geometry; `unrecognized` if it cannot be parsed, and may be a valid
    label; `flipped` or `size` if it was repaired."""


class Severity(Enum):
    ERROR = auto()
    """The dataset cannot be used."""
    AUDIT = auto()
    """A warning, which also fails `stats --strict`."""
    UNSUPPORTED = auto()
    """A warning about labels that are not objects, which `clean` refuses to drop."""
    NOTE = auto()
    """A warning."""


class Defect(NamedTuple):
    """A problem of a directory or a label file as a whole."""

    path: str
    message: str
    split: str | None
    severity: Severity


class SampleMetadata(TypedDict, total=False):
    """The properties of a metadata record; see docs/formats.md. Other keys pass through."""

    kind: Literal["picture"]
    image: str | None
    status: Literal["ok", "failed"]
    error: str
    width: int
    height: int
    split: str
    footprint: dict[str, Any]
    """The ground that the image covers, as a GeoJSON Polygon in WGS 84."""
    within: dict[str, Any]
    """The part of `footprint` that `filter --within` kept, as a GeoJSON geometry."""
    pose: dict[str, Any]
    unplaced: str
    """Why the image has no `pose`."""
    registered: bool
    time_s: float
    """Seconds from the start of the video or live stream."""
    time: str
    """When a live frame was received, in ISO 8601."""
    camera_motion: list[float]
    """The homography from the previous frame's pixels, row by row."""
    classes: list[str]
    threshold: float
    """The model's default score threshold."""
    cutoff: float
    """The minimum score of the sample's objects."""
    colors: dict[str, str]
    reliability: dict[str, float]
    recall: dict[str, float]
    areas: dict[str, dict[str, Any]]
    tile_px: int
    version: int


@dataclass(frozen=True)
class Sample:
    """The objects of one image, or the `error` that prevented reading or processing it.

    A stream may yield a sample in parts; only the last has `metadata`.
    """

    image: str | None
    """The image path, or None for objects that have only map coordinates."""
    objects: Detections = field(default_factory=Detections.from_arrays)
    metadata: SampleMetadata = field(default_factory=SampleMetadata)
    """The properties of the image's metadata record; empty if it has none."""
    georef: Georef | None = None
    """Geolocates the objects that have no geometry yet."""
    split: str | None = None
    label_errors: tuple[LabelError, ...] = ()
    """Set by a lenient reader; a strict reader fails the image instead."""
    mask: MaskFile | None = None
    """Replaces `objects` if the reader has `polygonize_masks=False`."""
    source: Path | None = None
    """The path given to `uavcv.load_dataset`, whose label files no output may replace."""

    @classmethod
    def from_detections(
        cls,
        image: str,
        objects: Detections,
        size: tuple[int, int] | None,
        georef: Georef | None = None,
        split: str | None = None,
    ) -> Self:
        metadata: SampleMetadata = {"kind": "picture", "image": image, "status": "ok"}
        if size:
            metadata |= {"width": size[0], "height": size[1]}
        if georef:
            metadata["footprint"] = to_geojson_polygon(georef.footprint)
        return cls(image, objects, metadata, georef, split)

    @classmethod
    def from_error(cls, image: str | None, error: object) -> Self:
        # A file name may be invalid UTF-8, which a record cannot contain.
        name, reason = (str(text).encode(errors="replace").decode() for text in (image, error))
        metadata = SampleMetadata(
            kind="picture",
            image=image and name,
            status="failed",
            error=strip_hidden_prefixes(reason),
        )
        return cls(image, metadata=metadata)

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        """The objects as a GeoJSON FeatureCollection in WGS 84. An unknown geometry is None."""
        features = build_features(self.objects, self.image, self.georef, self.split)
        return {"type": "FeatureCollection", "features": list(features)}

    @property
    def error(self) -> str | None:
        """The reason why this image failed, or None."""
        if self.metadata.get("status") != "failed":
            return None
        return str(self.metadata.get("error") or f"{self.image}: failed in an earlier command")

    @property
    def size(self) -> tuple[int, int] | None:
        """The image's (width, height) in pixels, or None if it is unknown."""
        width = self.metadata.get("width")
        height = self.metadata.get("height")
        return (width, height) if width and height else None

    @property
    def has_image_level_label(self) -> bool:
        """Whether the only object covers the entire image."""
        return bool(self.size) and self.objects.boxes.tolist() == [[0, 0, *(self.size or ())]]

    def with_metadata(self, **updates: Any) -> Self:
        """Return a copy with `updates` merged into `metadata`, unless `metadata` is empty."""
        metadata = cast("SampleMetadata", {**self.metadata, **updates})
        return replace(self, metadata=metadata) if self.metadata else self

    def with_labels(self, labels: list[str]) -> Self:
        return replace(self, objects=replace(self.objects, labels=np.array(labels, object)))

    def rename_classes(self, names: Mapping[str, str]) -> Self:
        """Return a copy with classes renamed. The keys of `names` are case-folded."""
        if not names:
            return self
        sample = self.with_labels(rename_all(self.objects.labels, names))
        sample = replace(sample, mask=self.mask and self.mask.rename_classes(names))
        updates: dict[str, Any] = {
            key: rename_keys(values, names)
            for key in _PER_CLASS_KEYS
            if isinstance(values := self.metadata.get(key), dict)
        }
        if "classes" in self.metadata:
            updates["classes"] = deduplicate_names(rename_all(self.metadata["classes"], names))
        return sample.with_metadata(**updates)


def merge_sample_parts(parts: Iterable[Sample]) -> Iterator[Sample]:
    """Merge the parts of each image. Images without a metadata record are yielded last."""
    pending_parts: dict[str | None, list[Sample]] = {}

    def merge_parts(image: str | None) -> Sample:
        group = pending_parts.pop(image)
        if len(group) == 1:
            return group[0]
        objects = Detections.concatenate([part.objects for part in group])
        label_errors = tuple(label_error for part in group for label_error in part.label_errors)
        return replace(group[-1], objects=objects, label_errors=label_errors)

    for part in parts:
        pending_parts.setdefault(part.image, []).append(part)
        if part.metadata:
            yield merge_parts(part.image)
    yield from map(merge_parts, list(pending_parts))


@dataclass(frozen=True)
class Dataset:
    """A list of samples, with their class names and splits."""

    name: str
    samples: list[Sample]
    declared_classes: list[str] = field(default_factory=list)
    """Class names in the order of the source format, including unused classes."""
    image_ids: Mapping[str | None, Any] = field(default_factory=dict)
    category_ids: Mapping[Any, str] = field(default_factory=dict)
    """COCO ids, by which a results list refers to images and categories."""
    format: str | None = None
    """The source format, if it is a dataset format."""
    colors: Mapping[str, Color] = field(default_factory=dict)
    """The mask color of each class that has one."""
    orphan_labels: tuple[str, ...] = ()
    """Label files that could not be read because their images are missing."""
    defects: tuple[Defect, ...] = ()
    is_val_train: bool = False
    """Whether the source lists the images of `train` as `val` too."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(
            ", ".join(part.name for part in parts),
            [sample for part in parts for sample in part.samples],
            [name for part in parts for name in part.classes],
            colors={name: color for part in parts[::-1] for name, color in part.colors.items()},
        )

    @cached_property
    def objects(self) -> Detections:
        """The objects of all samples, concatenated in order."""
        return Detections.concatenate([sample.objects for sample in self.samples])

    @cached_property
    def classes(self) -> list[str]:
        """The class names, excluding labels that only ignored objects have."""
        metadata_classes = {tuple(sample.metadata.get("classes", ())): 0 for sample in self.samples}
        used_classes = sorted(set(self.objects.labels[~self.objects.ignore]))
        names = deduplicate_names(
            [*self.declared_classes, *chain.from_iterable(metadata_classes), *used_classes]
        )
        return [name for name in names if name != IGNORE_REGION_LABEL]

    def with_objects(self, objects: Detections, keep: BoolArray) -> Self:
        """Return a copy with `objects[keep]`. `objects` is aligned with `self.objects`."""
        counts = np.bincount(self.image_indices[keep], minlength=len(self.samples)).tolist()
        parts = zip(self.samples, objects[keep].split(counts), strict=True)
        samples = [replace(sample, objects=part) for sample, part in parts]
        return replace(self, samples=samples, declared_classes=self.classes)

    def drop_polygons(self) -> Self:
        objects = self.objects
        box_objects = objects.with_geometry(
            objects.boxes, np.full(len(objects), None), objects.has_polygon
        )
        return self.with_objects(box_objects, np.ones(len(objects), bool))

    @property
    def image_indices(self) -> IndexArray:
        """The index in `samples` of each row of `objects`."""
        return np.repeat(
            np.arange(len(self.samples)), [len(sample.objects) for sample in self.samples]
        )

    @property
    def splits(self) -> list[str]:
        """The sorted split names, or an empty list if the dataset has no splits."""
        return sorted({sample.split for sample in self.samples if sample.split})

    def select_train_split(self) -> Self:
        """Return the train split, or the entire dataset if it has fewer than two splits."""
        if len(self.splits) < 2:
            return self
        if "train" not in self.splits:
            raise UavcvError(
                f"{self.name}: has no train split, but {format_names(self.splits)}; pass --split"
            )
        return self.select_split("train")

    def select_split(self, name: str) -> Self:
        """Return the samples of one split. Synonyms such as `valid` and `val` are equivalent."""
        selected = name if name in self.splits else parse_split_name(name) or name
        selected = "train" if selected == "val" and self.is_val_train else selected
        if not self.splits and selected in map(parse_split_name, Path(self.name).parts[-3:]):
            return self  # The path given was already that of the split.
        defects = tuple(defect for defect in self.defects if defect.split == selected)
        if selected not in self.splits:
            if defects:
                raise UavcvError(defects[0].message)
            raise UavcvError(
                f"{self.name}: has no split '{name}'; it has {format_names(self.splits, 9)}"
            )
        samples = [sample for sample in self.samples if sample.split == selected]
        return replace(self, samples=samples, defects=defects)

    def raise_for_defects(self) -> None:
        for defect in self.defects:
            if defect.severity is Severity.ERROR:
                raise UavcvError(defect.message)

    def rename_classes(self, names: Mapping[str, str]) -> Self:
        if not names:
            return self
        return replace(
            self,
            colors=rename_keys(self.colors, names),
            samples=[sample.rename_classes(names) for sample in self.samples],
            declared_classes=rename_all(self.declared_classes, names),
        )
