"""The land cover model (land color table) and its `.lct` file format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from uavcv.core.archive import load_archive, save_archive, select_by_prefix
from uavcv.core.boxes import Array, BoolArray
from uavcv.core.class_names import Color
from uavcv.core.errors import wrap_read_errors
from uavcv.core.jobs import register_worker_factory
from uavcv.core.model_card import ModelCard
from uavcv.labels.legend import to_hex
from uavcv.landcover.color_voting import ColorSets, ColorVotingClassifier, VotingConfig
from uavcv.landcover.lookup import LookupClassifier

VERSION = 1
SUFFIX = ".lct"
DEFAULT_PRESET, PAPER_PRESET = "default", "paper"


class PixelClassifier(Protocol):
    """Output is exact beyond `halo` pixels from the edge of a window aligned to `alignment`."""

    @property
    def alignment(self) -> int: ...

    @property
    def halo(self) -> int: ...

    def __call__(self, rgb: Array, valid_mask: BoolArray | None = None) -> Array: ...


@dataclass(frozen=True)
class LandCoverModel:
    card: ModelCard
    colors: Mapping[str, Color]
    """The display color of each class."""
    lookup: LookupClassifier
    color_sets: ColorSets
    preset: str
    """The default method."""
    reliability: Mapping[str, list[float | None]]
    """The held-out precision by method and class; None if the class was never predicted."""
    training_stats: Mapping[str, Any]
    """`pictures` and `rules`, and counts by class ID: `pixels`, `black` pixels, `seen` colors."""
    recall: Mapping[str, list[float | None]]
    """The held-out recall, as `reliability`. It is empty in a table from version 0.3.0."""

    @property
    def has_black_class(self) -> bool:
        """Whether over a tenth of some class's training pixels were pure black."""
        counts = zip(
            self.training_stats["black"][1:], self.training_stats["pixels"][1:], strict=True
        )
        return any(black > pixels / 10 for black, pixels in counts)

    def get_classifier(self, preset: str, steps: VotingConfig | None = None) -> PixelClassifier:
        if preset == PAPER_PRESET:
            return ColorVotingClassifier(
                self.color_sets, steps or VotingConfig(), len(self.card.classes)
            )
        return self.lookup

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable summary, with the paper's Table 4 under `classes`."""
        card = self.card
        kept = np.bincount(self.color_sets.labels, minlength=256).tolist()
        classes = {}
        for class_id, name in enumerate(card.classes, 1):
            seen = self.training_stats["seen"][class_id]
            classes[name] = {
                "color": to_hex(self.colors[name]),
                "pixels": self.training_stats["pixels"][class_id],
                "seen": seen,
                "removed": seen - kept[class_id],
                "kept": kept[class_id],
                "retention": round(kept[class_id] / seen, 6) if seen else None,
                "reliability": self.reliability[self.preset][class_id - 1],
                "paper_reliability": self.reliability[PAPER_PRESET][class_id - 1],
            }
        return {
            "version": VERSION,
            "preset": self.preset,
            "pictures": self.training_stats["pictures"],
            "background": 0 in self.lookup.candidate_ids,
            **{key: getattr(card, key) for key in ("color_space", "steps", "gsd_m")},
            "rules": self.training_stats["rules"],
            "unassigned": kept[-1],
            "tables": list(self.lookup.scores),
            "classes": classes,
        }

    def save(self, path: Path) -> None:
        """Write a zip archive of NumPy arrays, one of which contains JSON metadata."""
        lookup = self.lookup
        metadata = {
            "version": VERSION,
            "card": json.loads(self.card.to_json()),
            "colors": self.colors,
            "contenders": lookup.candidate_ids,
            "preset": self.preset,
            "reliability": self.reliability,
            "recall": self.recall,
            "census": self.training_stats,
        }
        is_labeled = np.zeros(2**24, bool)
        is_labeled[self.color_sets.colors] = True
        arrays: dict[str, Any] = {
            "colors": lookup.color_scores,
            **{f"borders/{name}": array for name, array in lookup.bin_edges.items()},
            **{f"scores/{name}": array for name, array in lookup.scores.items()},
            "paper/colors": np.packbits(is_labeled),
            "paper/marks": self.color_sets.labels,
        }
        save_archive(path, metadata, arrays, compress=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        with wrap_read_errors(path, "a color table"):
            return register_worker_factory(
                cls._from_archive(*load_archive(path, VERSION, "uavcv lct build")), cls.load, path
            )

    @classmethod
    def _from_archive(cls, metadata: Any, arrays: dict[str, Array]) -> Self:
        if "census" not in metadata:
            raise ValueError("it is not from uavcv lct build")
        bin_edges = select_by_prefix(arrays, "borders")
        scores = select_by_prefix(arrays, "scores")
        labeled_colors = np.flatnonzero(np.unpackbits(arrays["paper/colors"]).view(bool))
        return cls(
            ModelCard.from_json(json.dumps(metadata["card"])),
            {name: (r, g, b) for name, (r, g, b) in metadata["colors"].items()},
            LookupClassifier(bin_edges, scores, arrays["colors"], metadata["contenders"]),
            ColorSets(labeled_colors, arrays["paper/marks"]),
            metadata["preset"],
            metadata["reliability"],
            metadata["census"],
            metadata.get("recall", {}),
        )
