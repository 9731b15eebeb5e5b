"""Selection of the evaluation task, and quality gates on its metrics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uavcv.core.errors import UavcvError, UsageError, format_names
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.filters import find_partially_labeled
from uavcv.labels.pairing import pair_samples
from uavcv.labels.read import LabelReader, LabelSource
from uavcv.metrics.classification import ClassificationEvaluation
from uavcv.metrics.detection import DetectionEvaluation, evaluate_detections
from uavcv.metrics.groups import Evaluation, GroupedEvaluation, select_pairs
from uavcv.metrics.inputs import are_class_rasters, filter_by_area, read_eval_inputs
from uavcv.metrics.points import Distance

GATE_METRICS = (
    "map50",
    "map75",
    "map",
    "mar",
    "precision",
    "recall",
    "f1",
    "accuracy",
    "miou",
    "hota",
    "idf1",
    "mota",
)


@dataclass(frozen=True)
class Evaluator:
    """The options of `uavcv eval`. If `task` is None, it is selected from the inputs."""

    task: str | None = None
    iou: float = 0.5
    conf: float | None = None
    protocol: str = "dense"
    background: bool | None = None
    within: Path | None = None
    is_fully_labeled: bool = False
    only_processed: bool = False
    only_matched: bool = False
    jobs: int = 1
    max_distance: Distance | None = None
    is_class_agnostic: bool = False
    group: str | None = None

    def run(
        self,
        reader: LabelReader,
        prediction_source: LabelSource | Dataset,
        truth_source: Path | Dataset,
        on_error: Callable[[str], None],
    ) -> Evaluation:
        """Read both inputs and evaluate. `on_error` receives the error of each failed sample."""
        task = self.task or ("pixels" if are_class_rasters(reader, prediction_source) else None)
        reader = replace(reader, polygonize_masks=task != "pixels")
        datasets = read_eval_inputs(reader, prediction_source, truth_source, on_error)
        task = task or ("points" if self.max_distance else _infer_task(*datasets))
        if self.max_distance and task != "points":
            raise UsageError(f"--max-distance: applies to --task points, not {task}")
        if self.protocol == "visdrone" and task in ("oriented", "points"):
            raise UsageError(f"--protocol visdrone: applies to --task boxes, not {task}")
        if self.is_class_agnostic and task in ("pixels", "labels", "tracks"):
            raise UsageError(f"--class-agnostic: does not apply to --task {task}; use --rename")
        if self.group and task == "tracks":
            raise UsageError("--group: does not apply to --task tracks, which scores each sequence")
        predictions, truth = self._select_labeled_area(*datasets, task)
        overall = self._evaluate(predictions, truth, task)
        return self._evaluate_groups(overall, predictions, truth, task) if self.group else overall

    def _evaluate_groups(
        self, overall: Evaluation, predictions: Dataset, truth: Dataset, task: str
    ) -> GroupedEvaluation:
        pattern = str(self.group)
        if isinstance(overall, DetectionEvaluation):
            pairs = list(overall.sample_pairs)
            return GroupedEvaluation.from_pairs(overall, pairs, pattern, overall.evaluate_subset)
        report = overall.to_dict()
        evaluator = replace(self, conf=report.get("conf"), background=report.get("background"))

        def evaluate_pairs(pairs: list[tuple[Sample, Sample]]) -> Evaluation:
            group_predictions, group_truth = select_pairs((predictions, truth), pairs)
            return evaluator._evaluate(group_predictions, group_truth, task)

        pairs = pair_samples(predictions, truth, self.only_processed)
        return GroupedEvaluation.from_pairs(overall, pairs, pattern, evaluate_pairs)

    def _evaluate(self, predictions: Dataset, truth: Dataset, task: str) -> Evaluation:
        if task == "labels":
            return ClassificationEvaluation.from_datasets(
                predictions, truth, self.iou, self.only_processed, self.only_matched
            )
        if task == "tracks":
            from uavcv.metrics.tracks import TrackEvaluation  # It loads SciPy.

            return TrackEvaluation.from_datasets(
                predictions, truth, self.iou, self.conf, self.only_processed
            )
        if task == "pixels":
            from uavcv.metrics.segmentation import SegmentationEvaluation  # It loads OpenCV.

            return SegmentationEvaluation.from_datasets(
                predictions, truth, self.conf, self.background, self.only_processed, self.jobs
            )
        return evaluate_detections(
            predictions,
            truth,
            self.iou,
            self.conf,
            self.protocol,
            self.only_processed,
            task,
            self.max_distance,
            self.is_class_agnostic,
        )

    def _select_labeled_area(
        self, predictions: Dataset, ground_truth: Dataset, task: str
    ) -> list[Dataset]:
        if self.within and task == "pixels":
            raise UsageError("--within: applies to objects; for pixels, pass --no-background")
        if self.within:
            return filter_by_area(self.within, predictions, ground_truth)
        needs_check = task not in ("pixels", "tracks") and not self.is_fully_labeled
        if needs_check and (names := [*find_partially_labeled(ground_truth)]):
            raise UavcvError(
                f"{format_names(names)}: is labeled in one part,"
                " so predictions elsewhere would count as false"
                " positives; pass --within AREA, or --fully-labelled if the rest has no objects"
            )
        return [predictions, ground_truth]


def _infer_task(predictions: Dataset, ground_truth: Dataset) -> str:
    if any("areas" in sample.metadata for sample in predictions.samples):
        return "pixels"
    if ground_truth.format == "folders":
        return "labels"
    sides = [d.objects[~d.objects.ignore] for d in (predictions, ground_truth)]
    if any(len(objects) and objects.is_point.all() for objects in sides):
        return "points"
    return "oriented" if all(objects.is_oriented.any() for objects in sides) else "boxes"


def find_missed_gates(report: Mapping[str, Any], gates: Mapping[str, float]) -> list[str]:
    """Describe each metric of `report` that is undefined or below its minimum in `gates`."""
    if missing_metrics := gates.keys() - report.keys():
        raise UsageError(
            f"--require {format_names(missing_metrics)}: is not a metric of --task {report['task']}"
        )
    return [
        f"{name} is {report[name]}, below {minimum:g}"
        for name, minimum in gates.items()
        if (report[name] or 0) < minimum
    ]
