"""A table of examples' features, and its `.npz` file format."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from uavcv.classify.extractor import FeatureConfig
from uavcv.core.archive import load_archive, save_archive
from uavcv.core.boxes import Array, BoolArray
from uavcv.core.class_names import rename_all
from uavcv.core.errors import UavcvError, wrap_read_errors
from uavcv.core.model_card import ModelCard
from uavcv.labels.dataset import Sample
from uavcv.labels.layout import parse_split_name
from uavcv.models.backbone import Backbone
from uavcv.models.upscaler import UpscalerWeights

FEATURES_VERSION = 1
FEATURES_SUFFIX = ".npz"
_COLUMNS = ("features", "labels", "images", "boxes", "splits", "groups", "leaks")


@dataclass(frozen=True)
class FeatureSet:
    """Arrays with a row for each example. An unknown label or split is empty."""

    name: str
    card: ModelCard
    config: FeatureConfig
    features: Array
    labels: Array
    images: Array
    boxes: Array
    splits: Array
    groups: Array
    """No two groups of a split share ground. -1 marks an example that no fold may use."""
    leaks: Array
    """True for a held-out example that shares ground with a training example."""
    is_grouped: bool = False
    """Whether `group_examples` has computed `groups` and `leaks`."""

    @classmethod
    def from_results(
        cls,
        name: str,
        card: ModelCard,
        config: FeatureConfig,
        results: Iterable[tuple[Sample, list[Array | None]]],
        on_sample: Callable[[Sample], None],
    ) -> Self:
        """Collect features. `on_sample` is called for every sample, including failed ones."""
        rows = []
        for sample, features in results:
            on_sample(sample)
            rows += [
                (vector, label, sample.image, box, sample.split or "")
                for vector, label, box in zip(
                    features, sample.objects.labels, sample.objects.boxes, strict=True
                )
                if vector is not None
            ]
        if not rows:
            raise UavcvError(f"{name}: contains no usable image")
        vectors, labels, images, boxes, splits = map(np.array, zip(*rows, strict=True))
        groups, leaks = np.unique(images, return_inverse=True)[1], np.zeros(len(rows), bool)
        return cls(name, card, config, vectors, labels, images, boxes, splits, groups, leaks)

    @property
    def is_train(self) -> BoolArray:
        """The rows of the train split or of no split; all rows if there is only one split."""
        return np.isin(self.splits, ["", "train"]) | (len(set(self.splits.tolist()) - {""}) < 2)

    def __getitem__(self, rows: Array) -> Self:
        if rows.all():
            return self
        return replace(self, **{key: getattr(self, key)[rows] for key in _COLUMNS})

    def select_split(self, split: str | None, names: Mapping[str, str]) -> Self:
        """Select `split` (None: all rows) and rename classes by `names`, keyed in folded case."""
        labels = np.array(rename_all(self.labels.tolist(), names))
        if not (
            rows := (self.splits == (parse_split_name(split or "") or split)) | (not split)
        ).any():
            raise UavcvError(f"{self.name}: has no split '{split}'")
        return replace(self, labels=labels)[rows]

    def save(self, path: Path) -> None:
        """Write the table. Networks are referenced by name and digest, not embedded."""
        metadata = {
            "version": FEATURES_VERSION,
            "card": json.loads(self.card.to_json()),
            **self.config.metadata,
        }
        metadata["grouped"] = self.is_grouped
        save_archive(path, metadata, {key: getattr(self, key) for key in _COLUMNS})

    @classmethod
    def load(cls, path: Path) -> Self:
        with wrap_read_errors(path, "features"):
            metadata, arrays = load_archive(path, FEATURES_VERSION, "uavcv features")
            backbone = Backbone.open(
                metadata["backbone"]["name"], metadata["backbone"].get("version", 1)
            )
            upscaler = metadata["upscaler"] and UpscalerWeights.open(metadata["upscaler"]["name"])
            for current, stored in (
                (backbone, metadata["backbone"]),
                (upscaler, metadata["upscaler"]),
            ):
                if stored and current.digest != stored["digest"]:
                    raise ValueError(f"{current.name} has changed since; run uavcv features again")
            config = FeatureConfig(backbone, metadata["views"], tuple(metadata["steps"]), upscaler)
            is_grouped = metadata.get("grouped", False) and {"groups", "leaks"} <= arrays.keys()
            arrays.setdefault("groups", np.arange(len(arrays["labels"])))
            arrays.setdefault("leaks", np.zeros(len(arrays["labels"]), bool))
            if len({len(arrays[key]) for key in _COLUMNS}) > 1:
                raise ValueError("its arrays differ in length")
            card = ModelCard.from_json(json.dumps(metadata["card"]))
            columns = {key: arrays[key] for key in _COLUMNS}
            return cls(str(path), card, config, **columns, is_grouped=is_grouped)
