"""Counts that are corrected for a model's errors, which `eval` measured on a labeled sample."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from uavcv.analysis.assessment import Columns
from uavcv.analysis.error_model import MIN_BLOCKS, ErrorModel
from uavcv.analysis.zonal_stats import ZonalStats
from uavcv.core.boxes import FloatArray
from uavcv.core.class_names import deduplicate_names, find_missing_names, fold_names, rename_all
from uavcv.core.errors import UavcvError, format_names, warn, wrap_read_errors
from uavcv.labels.dataset import Sample
from uavcv.labels.filters import ObjectFilter
from uavcv.metrics.comparison import read_results

_BOUNDS = ("", "_low", "_high")


@dataclass(frozen=True)
class CountCorrection:
    name: str
    classes: list[str]
    blocks: FloatArray
    """As `ErrorModel.blocks`."""
    group_blocks: dict[str, FloatArray] = field(default_factory=dict)
    conf: float = 0.0
    is_class_agnostic: bool = False
    confidence: float = 0.95

    @classmethod
    def from_file(cls, path: Path, confidence: float) -> Self:
        with wrap_read_errors(path, "a result of eval --json"):
            results = read_results(path.read_bytes(), str(path))
        if len(results) > 1:
            raise UavcvError(f"{path}: has {len(results)} results of eval, expected one")
        return cls.from_scores(results[0].scores, str(path), confidence)

    @classmethod
    def from_scores(cls, scores: Mapping[str, Any], name: str, confidence: float) -> Self:
        if (task := scores.get("task")) not in ("boxes", "oriented", "masks", "points"):
            raise UavcvError(f"{name}: is a result of --task {task}, expected one for objects")
        with wrap_read_errors(name, "a result of eval --json"):
            classes = list(map(str, scores["confusion"]["labels"][:-1]))

            def parse_blocks(result: Mapping[str, Any]) -> FloatArray:
                matrices = result.get("confusion_blocks") or [result["confusion"]["matrix"]]
                blocks = np.array(matrices, float)
                if blocks.shape[1:] != (len(classes) + 1,) * 2 or not (blocks >= 0).all():
                    raise ValueError("its confusion matrix does not hold a count for each label")
                return blocks

            groups = {key: parse_blocks(value) for key, value in scores.get("groups", {}).items()}
            options = (float(scores["conf"]), "class_recall" in scores, confidence)
            return cls(name, classes, parse_blocks(scores), groups, *options)

    def select_classes(self, labels: Sequence[str], new_names: Mapping[str, str]) -> Self:
        """Rename classes, and make those that are not in `labels`, if any, background."""
        if self.is_class_agnostic and labels:
            raise UavcvError(f"{self.name}: is class-agnostic, so it cannot correct one --label")
        names = rename_all(self.classes, new_names)
        classes = [
            n for n in deduplicate_names(names) if not labels or n.casefold() in fold_names(labels)
        ]
        ids = {name.casefold(): index for index, name in enumerate(classes)}
        mapping = np.eye(len(classes) + 1)[[*(ids.get(n.casefold(), -1) for n in names), -1]]
        groups = {key: mapping.T @ blocks @ mapping for key, blocks in self.group_blocks.items()}
        blocks = mapping.T @ self.blocks @ mapping
        return replace(self, classes=classes, blocks=blocks, group_blocks=groups)

    def apply_threshold(self, parts: Iterable[Sample]) -> Iterator[Sample]:
        """Keep the objects that `eval` would count, since its error rates describe only those."""
        for part in parts:
            if 0 < self.conf < (cutoff := part.metadata.get("cutoff", 0)):
                raise UavcvError(
                    f"{part.image}: lacks scores below {cutoff:g}, but {self.name} counted them"
                    f" from {self.conf:g}; run eval with --conf {cutoff:g}"
                )
            yield ObjectFilter(min_score=self.conf)(part)

    def compute_columns(self, stats: ZonalStats) -> Columns:
        """Return the corrected total, and each class's count and fraction, with their bounds."""
        matrix = self.blocks.sum(axis=0)
        is_detected = matrix.diagonal()[:-1] > 0
        detected = [name for name, keep in zip(self.classes, is_detected, strict=True) if keep]
        if not detected:
            raise UavcvError(f"{self.name}: has no true positive, so no count can be corrected")
        self._check_classes(stats)
        correction = self if is_detected.all() else self.select_classes(detected, {})
        values, is_own_sample = correction._estimate_rows(stats)
        values[:, ~stats.is_surveyed] = np.nan
        class_count, true_counts = len(detected), matrix[:-1].sum(axis=1)
        if (estimated_fraction := true_counts[is_detected].sum() / true_counts.sum()) < 1:
            undetected = np.array(self.classes)[~is_detected & (true_counts > 0)]
            warn(
                f"{self.name}: {format_names(undetected)} was never detected correctly,"
                " so the total assumes its frequency in the sample"
            )
        values[..., class_count] /= estimated_fraction
        values[..., class_count + 1 :] *= estimated_fraction
        counts = values[..., : class_count + 1]
        counts[:] = counts[0].round(), np.floor(counts[1]), np.ceil(counts[2])

        def get_bounds(prefix: str, index: int, suffix: str = "") -> Columns:
            return {f"{prefix}{b}{suffix}": values[n, :, index] for n, b in enumerate(_BOUNDS)}

        columns = get_bounds("corrected", class_count)
        columns["corrected_per_ha"] = columns["corrected"] / stats.surveyed_m2 * 10_000
        columns["confidence"] = np.full(len(is_own_sample), self.confidence)
        if is_own_sample.any():
            columns["sample"] = np.where(is_own_sample, "group", "all").astype(object)
        spellings = {name.casefold(): name for name in stats.classes}
        for index, name in enumerate([] if self.is_class_agnostic else detected):
            suffix = f"_{spellings.get(name.casefold(), name)}"
            columns |= get_bounds("corrected", index, suffix)
            if len(self.classes) > 1:
                columns |= get_bounds("corrected_share", class_count + 1 + index, suffix)
        return columns

    def _check_classes(self, stats: ZonalStats) -> None:
        used_classes = np.array(stats.classes, object)[stats.counts.any(axis=0)]
        if not self.is_class_agnostic and (
            unknown := find_missing_names(used_classes, self.classes)
        ):
            raise UavcvError(
                f"{self.name}: has no class {format_names(unknown)}, only"
                f" {format_names(self.classes, 8)}; evaluate the same model, or pass --rename"
            )

    def _estimate_rows(self, stats: ZonalStats) -> tuple[FloatArray, Any]:
        """Use all of the sample or, where it gives narrower intervals, a row's own group."""
        is_class = [
            [
                self.is_class_agnostic or name.casefold() == other.casefold()
                for other in self.classes
            ]
            for name in stats.classes
        ]
        counts = stats.counts @ np.reshape(is_class, (-1, len(self.classes))).astype(float)
        if not (model := ErrorModel(self.blocks)).is_solvable:
            raise UavcvError(
                f"{self.name}: its confusion matrix is singular, so the classes cannot be told"
                " apart; label more images, or merge classes with --rename"
            )
        values, is_own_sample = model.estimate(counts, self.confidence), np.zeros(len(counts), bool)
        for row, attributes in enumerate(stats.zones.attributes if self.group_blocks else ()):
            blocks = self.group_blocks.get(str(attributes.get("group")), self.blocks[:0])
            if len(blocks) >= MIN_BLOCKS and (model := ErrorModel(blocks, True)).is_solvable:
                own_values = model.estimate(counts[[row]], self.confidence)[:, 0]
                if np.ptp(own_values, axis=0).sum() < np.ptp(values[:, row], axis=0).sum():
                    values[:, row], is_own_sample[row] = own_values, True
        return values, is_own_sample
