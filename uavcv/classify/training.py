"""Training, calibration and held-out evaluation of a classifier."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from uavcv.classify.calibration import compute_probabilities, fit_temperature
from uavcv.classify.classifier import Classifier
from uavcv.classify.dataset import get_training_classes
from uavcv.classify.estimators import Estimator
from uavcv.classify.features import FeatureSet
from uavcv.classify.grouping import FOLD_COUNT
from uavcv.classify.heads import Head, HeadSettings
from uavcv.core.boxes import Array, BoolArray, IndexArray
from uavcv.core.class_names import deduplicate_names, fold_keys
from uavcv.core.errors import UavcvError, format_names, require_extra, warn
from uavcv.datasets.blocks import DROPPED
from uavcv.datasets.folds import assign_folds, find_testable
from uavcv.metrics.classification import ClassificationEvaluation, ImageRegion

FINETUNE = "finetune"
# Heads that are slow to fit are evaluated on fewer folds.
_MAX_FOLDS_BY_HEAD = {"xgboost": 2, FINETUNE: 1}
_REQUIRED_MODULES = {
    "svm": "sklearn",
    "rf": "sklearn",
    "xgboost": "xgboost",
    "mlp": "torch",
    FINETUNE: "timm",
}


class FitResult(NamedTuple):
    classifier: Classifier
    scores: ClassificationEvaluation
    report: dict[str, Any]


@dataclass(frozen=True)
class ClassifierTrainer:
    head_type: str | None = None
    """None selects `lda`, or the paper's `svm` for the flattened features of its VGG."""
    settings: HeadSettings = field(default_factory=HeadSettings)
    seed: int = 0
    jobs: int = 1
    device: str = "auto"

    def __post_init__(self) -> None:
        if module := _REQUIRED_MODULES.get(self.head_type or ""):
            require_extra("ml", (module,), f"--head {self.head_type}")

    def fit(self, examples: FeatureSet, on_progress: Any = None) -> FitResult:
        """Fit a classifier and score it on the `val` split, or else by cross-validation.

        Args:
            examples: The result of `group_examples`. For fine-tuning, its features are the
                preprocessed images.
            on_progress: For fine-tuning, called with the completed fraction, epoch and loss.
        """
        if not self.head_type:
            head_type = "svm" if examples.config.backbone.is_flat else "lda"
            return replace(self, head_type=head_type).fit(examples, on_progress)
        train_set, val_set = _split_train_val(examples)
        classes = get_training_classes(train_set.labels, examples.name)
        targets = _encode_labels(train_set.labels, classes)
        fold_masks = _build_fold_masks(train_set, targets, classes, not len(val_set.labels))[
            : _MAX_FOLDS_BY_HEAD.get(self.head_type)
        ]
        config = train_set.config
        test_rows = np.concatenate([targets[:0], *(np.flatnonzero(mask) for _, mask in fold_masks)])
        head: Head
        predict_logits: Callable[[Array], Array]
        with threadpool_limits(self.jobs, "blas"), ExitStack() as stack:
            if self.head_type == FINETUNE:
                from uavcv.classify.torch_estimators import FineTunedClassifier
                from uavcv.nn.devices import preserve_torch_state

                stack.enter_context(preserve_torch_state())
                network = FineTunedClassifier(
                    config.backbone.name, len(classes), self.seed, self.jobs, self.device
                )
                train_mask = fold_masks[0][0] if fold_masks else np.ones(len(targets), bool)
                network.fit(
                    train_set.features[train_mask], targets[train_mask], self.settings, on_progress
                )
                backbone, head = network.export_parts()
                config = replace(config, backbone=backbone, view_count=1)
                predict_logits = network.predict_logits
                fold_logits = [
                    predict_logits(train_set.features[test_mask]) for _, test_mask in fold_masks
                ]
            else:
                estimator = Estimator(
                    self.head_type, train_set.features, targets, self.settings, self.seed, self.jobs
                )
                fold_logits = [estimator.predict_fold(*masks) for masks in fold_masks]
                head = estimator.fit(np.ones(len(targets), bool))
                predict_logits = head
            logits = np.concatenate([np.empty((0, len(classes))), *fold_logits])
            temperature = fit_temperature(logits, targets[test_rows])
            test_set, rows = (
                (val_set, slice(None)) if len(val_set.labels) else (train_set, test_rows)
            )
            logits = predict_logits(val_set.features) if len(val_set.labels) else logits
        labels = test_set.labels[rows]
        card = replace(train_set.card, classes=tuple(classes), architecture=config.backbone.name)
        all_classes = deduplicate_names([*classes, *labels.tolist()])
        probabilities = compute_probabilities(logits, temperature)
        locations = list(
            map(ImageRegion, test_set.images[rows].tolist(), test_set.boxes[rows], strict=True)
        )
        predictions = probabilities.argmax(axis=1), probabilities.max(axis=1)
        scores = ClassificationEvaluation(
            all_classes, _encode_labels(labels, all_classes), *predictions, locations
        )
        metadata = {"held_out": "val" if len(val_set.labels) else "folds", "examples": len(targets)}
        classifier = Classifier(card, config, self.head_type, head, temperature)
        return FitResult(classifier, scores, scores.to_dict() | metadata)


def _split_train_val(examples: FeatureSet) -> tuple[FeatureSet, FeatureSet]:
    is_labeled = examples.labels != ""
    splits = set(examples.splits.tolist()) - {""}
    if len(splits) > 1 and "train" not in splits:
        raise UavcvError(
            f"{examples.name}: has no train split, but {format_names(sorted(splits))}; pass --split"
        )
    is_val = is_labeled & ~examples.is_train & (examples.splits == "val")
    if (is_leak := is_val & examples.leaks).any():
        names = format_names(np.unique(examples.images[is_leak]), 1)
        warn(
            f"{examples.name}: {is_leak.sum()} of {is_val.sum()} val examples share ground or a"
            f" source with train, and are not scored: {names}"
        )
    return examples[is_labeled & examples.is_train], examples[is_val & ~is_leak]


def _build_fold_masks(
    train_set: FeatureSet, class_ids: IndexArray, classes: list[str], is_scored: bool
) -> list[tuple[BoolArray, BoolArray]]:
    """Return a (train_mask, test_mask) per fold. An untestable class is in every train_mask."""
    folds = assign_folds(train_set.groups, class_ids, FOLD_COUNT)
    is_testable = find_testable(folds, class_ids)
    if not is_testable.any():
        warn(
            f"{train_set.name}: no class has two independent groups of examples, so there is no"
            " cross-validation and scores are not calibrated; add images of other ground"
        )
    elif is_scored and not is_testable.all():
        names = format_names((classes[index] for index in np.unique(class_ids[~is_testable])), 9)
        warn(
            f"{train_set.name}: has only one image of {names}, or images that share its ground or"
            " --group, so cross-validation scores only the other classes"
        )
    is_used = is_testable & (folds != DROPPED)
    return [
        (~is_testable | (is_used & (folds != fold)), is_used & (folds == fold))
        for fold in np.unique(folds[is_used])
    ]


def _encode_labels(labels: Array, classes: list[str]) -> IndexArray:
    index_by_name = fold_keys({name: index for index, name in enumerate(classes)})
    return np.array([index_by_name[label.casefold()] for label in labels.tolist()], np.intp)
