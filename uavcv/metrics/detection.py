"""Evaluation of predicted boxes, oriented boxes, polygons or points against ground truth."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from uavcv.core.boxes import Array, FloatArray
from uavcv.core.class_names import deduplicate_names, fold_names
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.core.oriented_boxes import to_quadrilaterals
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.pairing import pair_samples
from uavcv.labels.points import drop_points
from uavcv.labels.records import DEFAULT_LABEL
from uavcv.metrics import visdrone
from uavcv.metrics.average_precision import (
    COCO_MAX_DETECTIONS,
    PrecisionRecallCurves,
    compute_curves_by_size,
    select_top_detections,
)
from uavcv.metrics.counting import THRESHOLDS, MatchCounts
from uavcv.metrics.matching import DetectionPool
from uavcv.metrics.points import Distance, PointRule

# AP integrates precision down to the lowest scores, so a higher threshold understates it.
_MAX_SCORE_THRESHOLD_FOR_AP = 0.01


@dataclass(frozen=True)
class DetectionEvaluation:
    classes: list[str]
    image_count: int
    protocol: str
    conf: float
    curves: dict[str, PrecisionRecallCurves]
    match_counts: MatchCounts
    visdrone_scores: visdrone.VisDroneScores | None = None
    """The AP and AR that replace those of `curves` under the visdrone protocol."""
    task: str = "boxes"
    agnostic_classes: list[str] | None = None
    """The classes that a class-agnostic evaluation merged."""
    sample_pairs: Sequence[tuple[Sample, Sample]] = ()
    """The (prediction, target) samples, if the evaluation is of datasets."""

    @classmethod
    def from_pairs(
        cls,
        pairs: Sequence[tuple[Detections, Detections]],
        classes: list[str],
        iou: float = 0.5,
        conf: float = 0.0,
        protocol: str = "dense",
        task: str = "boxes",
        point_rule: PointRule | None = None,
        is_class_agnostic: bool = False,
    ) -> Self:
        """Evaluate one (predictions, ground truth) pair per image. `points` needs `point_rule`."""
        pairs = (
            [visdrone.filter_ignored(*pair) for pair in pairs] if protocol == "visdrone" else pairs
        )
        predictions, targets = (
            DetectionPool.from_detections(
                [
                    _fit_oriented_boxes(pair[side]) if task == "oriented" else pair[side]
                    for pair in pairs
                ],
                classes,
                use_polygons=task in ("masks", "oriented"),
            )
            for side in (0, 1)
        )
        if agnostic_classes := classes if is_class_agnostic else None:
            predictions, targets = (
                replace(pool, class_ids=0 * pool.class_ids) for pool in (predictions, targets)
            )
            classes = [DEFAULT_LABEL]
        predictions = replace(predictions[~predictions.detections.ignore], point_rule=point_rule)
        visdrone_scores = (
            visdrone.VisDroneScores.from_pools(predictions, targets, len(classes))
            if protocol == "visdrone"
            else None
        )
        ranked = predictions = predictions[np.argsort(-predictions.scores, kind="stable")]
        if protocol == "coco":
            ranked = predictions[select_top_detections(predictions, COCO_MAX_DETECTIONS)]
        if dropped := len(predictions) - len(ranked):
            warn(
                f"the coco protocol caps each image at {COCO_MAX_DETECTIONS} predictions per class,"
                f" so AP and AR exclude {dropped}; --protocol dense has no cap"
            )
        curves = compute_curves_by_size(ranked, targets, len(classes))
        match_counts = MatchCounts(predictions, targets, len(classes), iou)
        results = (curves, match_counts, visdrone_scores)
        return cls(classes, len(pairs), protocol, conf, *results, task, agnostic_classes)

    def compute_f1_curve(self) -> FloatArray:
        """Return the mean F1 over classes with ground truth, at each of `THRESHOLDS`."""
        counts = self.match_counts.count_at_thresholds(THRESHOLDS)
        has_targets = counts.targets[:, 0] > 0
        return counts.f1[has_targets].sum(axis=0) / max(1, int(has_targets.sum()))

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics, averaged over classes with ground truth. None means undefined."""
        counts = self.match_counts.count_at_thresholds(np.array([self.conf]))
        targets, predicted = counts.targets[:, 0], counts.predicted[:, 0]

        def summarize_classes(rows: Any) -> dict[str, Any]:
            count_metrics = {
                name: compute_mean(np.where(targets > 0, getattr(counts, name)[:, 0], np.nan)[rows])
                for name in ("precision", "recall", "f1", "accuracy")
            }
            totals = {"truth": int(targets[rows].sum()), "predicted": int(predicted[rows].sum())}
            totals["count_error"] = totals["predicted"] - totals["truth"]
            sizes = {size: _average_curves(curves, rows) for size, curves in self.curves.items()}
            if self.visdrone_scores:
                sizes = {"all": self.visdrone_scores.compute_averages(rows)}
            if self.task == "points":  # They have no size, and no IoU thresholds.
                return {key: sizes["all"][key] for key in ("map", "mar")} | count_metrics | totals
            return sizes.pop("all") | count_metrics | totals | {"sizes": sizes}

        errors = np.subtract(*self.match_counts.count_per_image(self.conf, self.image_count))
        curve = self.compute_f1_curve()
        rule = self.match_counts.predictions.point_rule
        pairs = self.match_counts.pair_objects(self.conf)
        blocks = self.match_counts.compute_confusion_blocks(pairs, self.image_count)
        return {
            "task": self.task,
            "protocol": self.protocol,
            **(rule.to_dict() if rule else {"iou": self.match_counts.iou}),
            "conf": self.conf,
            "pictures": self.image_count,
            **summarize_classes(slice(None)),
            "count_mae": compute_mean(np.abs(errors)),
            "count_rmse": round(float(np.sqrt(np.mean(errors**2))), 6),
            "best_f1": compute_mean(curve.max(keepdims=True)),
            "best_conf": float(THRESHOLDS[::-1][curve[::-1].argmax()]),
            "classes": {
                name: summarize_classes([class_id]) for class_id, name in enumerate(self.classes)
            },
            **(
                {"class_recall": self._compute_class_recall(pairs)} if self.agnostic_classes else {}
            ),
            "confusion": {
                "labels": [*self.classes, "background"],
                "matrix": blocks.sum(axis=0).tolist(),
            },
            "confusion_blocks": blocks.tolist(),
        }

    def _compute_class_recall(self, pairs: Array) -> dict[str, float]:
        """Return the fraction of each ground truth class that a prediction of any class matches."""
        pairs = pairs[pairs["target"] >= 0]
        labels = self.match_counts.targets.detections.labels[pairs["target"]]
        totals, matched = Counter(labels), Counter(labels[pairs["prediction"] >= 0])
        return {name: round(matched[name] / totals[name], 6) for name in sorted(totals)}

    def evaluate_subset(self, sample_pairs: Sequence[tuple[Sample, Sample]]) -> Self:
        """Evaluate some of `self.sample_pairs` alike. They may have no ground truth objects."""
        if rule := self.match_counts.predictions.point_rule:
            targets = [target for _, target in sample_pairs]
            rule = PointRule.from_samples(targets, rule.distance if rule.use_centers else None)
        pairs = [(sample.objects, target.objects) for sample, target in sample_pairs]
        options = (self.match_counts.iou, self.conf, self.protocol, self.task)
        classes = self.agnostic_classes or self.classes
        return self.from_pairs(pairs, classes, *options, rule, bool(self.agnostic_classes))


def evaluate_detections(
    predicted: Dataset,
    ground_truth: Dataset,
    iou: float = 0.5,
    conf: float | None = None,
    protocol: str = "dense",
    only_processed: bool = False,
    task: str = "boxes",
    max_distance: Distance | None = None,
    is_class_agnostic: bool = False,
) -> DetectionEvaluation:
    """Match images and classes by name, and evaluate.

    Args:
        conf: The score threshold for counts. Defaults to the one recorded in `predicted`.
        protocol: `dense`, `coco` or `visdrone`.
        only_processed: If True, skip ground truth images that are not in `predicted`.
        task: `boxes`, `oriented`, `masks` or `points`.
        max_distance: For points, match centers within it, instead of by containment.
        is_class_agnostic: If True, all classes are one.
    """
    if task != "points":
        predicted, ground_truth = (
            drop_points(dataset, "pass --task points") for dataset in (predicted, ground_truth)
        )
    elif ground_truth.classes == [DEFAULT_LABEL] and len(predicted.classes) == 1:
        # A stem map has no class attribute.
        ground_truth = ground_truth.rename_classes({DEFAULT_LABEL: predicted.classes[0]})
    sample_pairs = list(pair_samples(predicted, ground_truth, only_processed))
    pairs = [(sample.objects, target.objects) for sample, target in sample_pairs]
    if not any((~detections.ignore).any() for _, detections in pairs):
        raise UavcvError(
            f"{ground_truth.name}: has no objects for these images, so nothing is scored"
        )
    classes = (
        deduplicate_names([*ground_truth.classes, *predicted.classes])
        if is_class_agnostic
        else merge_class_names(predicted, ground_truth)
    )
    for dataset in (predicted, ground_truth) if task == "masks" else ():
        if len(dataset.objects) and not dataset.objects.has_polygon.any():
            raise UavcvError(f"{dataset.name}: has no polygons for --task masks; pass --task boxes")
    score_threshold = max(
        (sample.metadata.get("cutoff", 0) for sample in predicted.samples), default=0
    )
    if score_threshold > _MAX_SCORE_THRESHOLD_FOR_AP:
        warn(
            f"{predicted.name}: was filtered at score {score_threshold:g}, which lowers AP;"
            " detect with --conf 0.01"
        )
    if not predicted.samples:
        warn(f"{predicted.name}: is empty, so every object counts as missed")
    conf = get_score_threshold(predicted) if conf is None else conf
    targets = [target for _, target in sample_pairs]
    rule = PointRule.from_samples(targets, max_distance) if task == "points" else None
    evaluation = DetectionEvaluation.from_pairs(
        pairs, classes, iou, conf, protocol, task, rule, is_class_agnostic
    )
    return replace(evaluation, sample_pairs=sample_pairs)


def _fit_oriented_boxes(objects: Detections) -> Detections:
    """Replace each polygon with its minimum-area rectangle, except for ignored regions."""
    if not (is_fitted := objects.has_polygon & ~objects.is_oriented & ~objects.ignore).any():
        return objects
    return objects.with_geometry(
        objects.boxes, to_quadrilaterals(objects.oriented_boxes), is_fitted
    )


def merge_class_names(predicted: Dataset, ground_truth: Dataset) -> list[str]:
    """Return the union of both class lists. Fail if they are disjoint."""
    if predicted.classes and not fold_names(predicted.classes) & fold_names(ground_truth.classes):
        raise UavcvError(
            f"{predicted.name} and {ground_truth.name} share no class: predictions have"
            f" {format_names(predicted.classes, 8)};"
            f" ground truth has {format_names(ground_truth.classes, 8)};"
            " pass --rename OLD=NEW, or --class-agnostic for objects"
        )
    return deduplicate_names([*ground_truth.classes, *predicted.classes])


def get_score_threshold(predicted: Dataset) -> float:
    keys: tuple[Literal["cutoff", "threshold"], ...] = ("cutoff", "threshold")
    return max(
        (sample.metadata.get(key, 0.0) for sample in predicted.samples for key in keys), default=0.0
    )


def _average_curves(curves: PrecisionRecallCurves, rows: Any) -> dict[str, Any]:
    precision = curves.precision[rows]
    return {
        "map50": compute_mean(precision[:, 0]),
        "map75": compute_mean(precision[:, 5]),
        "map": compute_mean(precision),
        "mar": compute_mean(curves.recall[rows]),
    }


def compute_mean(values: FloatArray) -> float | None:
    defined = values[~np.isnan(values)]
    return round(float(defined.mean()), 6) if len(defined) else None
