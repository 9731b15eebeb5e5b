"""A trained classifier and its self-contained `.clf` file format."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from uavcv.classify.calibration import compute_probabilities
from uavcv.classify.extractor import FeatureConfig
from uavcv.classify.heads import HEAD_TYPES, Head
from uavcv.core.archive import load_archive, save_archive, select_by_prefix
from uavcv.core.boxes import Array
from uavcv.core.errors import wrap_read_errors
from uavcv.core.jobs import register_worker_factory
from uavcv.core.model_card import ModelCard
from uavcv.models.backbone import Backbone
from uavcv.models.upscaler import UpscalerWeights

CLASSIFIER_VERSION = 1
CLASSIFIER_SUFFIX = ".clf"


@dataclass(frozen=True)
class Classifier:
    card: ModelCard
    config: FeatureConfig
    head_type: str
    head: Head
    temperature: float

    def __call__(self, features: Array) -> Array:
        """Return (N, class_count) probabilities for (N, feature_count) `features`."""
        return compute_probabilities(self.head(features), self.temperature)

    def save(self, path: Path) -> None:
        config = self.config
        networks = {"backbone": config.backbone, "upscaler": config.upscaler}
        metadata = {
            "version": CLASSIFIER_VERSION,
            "card": json.loads(self.card.to_json()),
            **config.metadata,
        }
        arrays: dict[str, Any] = {
            **{
                name: np.frombuffer(item.graph, np.uint8) for name, item in networks.items() if item
            },
            **{f"head/{item.name}": getattr(self.head, item.name) for item in fields(self.head)},
        }
        save_archive(
            path, metadata | {"head": self.head_type, "temperature": self.temperature}, arrays
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        with wrap_read_errors(path, "a classifier"):
            metadata, arrays = load_archive(path, CLASSIFIER_VERSION, "uavcv train classifier")
            if "head" not in metadata:
                raise ValueError("it is not from uavcv train classifier")
            backbone = Backbone(**metadata["backbone"], graph=arrays["backbone"].tobytes())
            upscaler = metadata["upscaler"] and UpscalerWeights(
                **metadata["upscaler"], graph=arrays["upscaler"].tobytes()
            )
            config = FeatureConfig(backbone, metadata["views"], tuple(metadata["steps"]), upscaler)
            card = ModelCard.from_json(json.dumps(metadata["card"]))
            head = HEAD_TYPES[metadata["head"]](**select_by_prefix(arrays, "head"))
            loaded = cls(card, config, metadata["head"], head, metadata["temperature"])
        register_worker_factory(config, lambda: cls.load(path).config)
        return register_worker_factory(loaded, cls.load, path)
