"""Plots of evaluation results."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from uavcv.metrics.average_precision import RECALL_THRESHOLDS
from uavcv.metrics.classification import ClassificationEvaluation
from uavcv.metrics.counting import THRESHOLDS
from uavcv.metrics.detection import DetectionEvaluation
from uavcv.render.error_gallery import render_error_gallery
from uavcv.render.figures import MAX_LEGEND_CLASSES, write_figures

_MAX_CONFUSION_LABELS = 50


def _format_title(subject: str, scores: DetectionEvaluation, iou: float) -> str:
    return subject if scores.task == "points" else f"{subject} at IoU {iou:g}"


def _plot_precision_recall(scores: DetectionEvaluation, axes: Axes) -> None:
    curves = zip(scores.classes, scores.curves["all"].precision[:, 0], strict=True)
    defined = [(name, curve) for name, curve in curves if not np.isnan(curve[0])]
    lines = [axes.plot(RECALL_THRESHOLDS, curve)[0] for _, curve in defined]
    if len(lines) <= MAX_LEGEND_CLASSES:
        axes.legend(lines, [f"{name}: AP {curve.mean():.3f}" for name, curve in defined])
    axes.set(
        title=_format_title("Precision and recall", scores, 0.5),
        xlabel="recall",
        ylabel="precision",
    )
    axes.set(xlim=(0, 1), ylim=(0, 1.02))


def _plot_thresholds(scores: DetectionEvaluation, axes: Axes) -> None:
    counts = scores.match_counts.count_at_thresholds(THRESHOLDS)
    has_targets = counts.targets[:, 0] > 0
    has_predictions = counts.predicted.sum(axis=0) > 0
    for name, values in (
        ("precision", counts.precision),
        ("recall", counts.recall),
        ("F1", counts.f1),
    ):
        axes.plot(
            THRESHOLDS[has_predictions],
            values[has_targets].mean(axis=0)[has_predictions],
            label=name,
        )
    axes.axvline(scores.conf, color="gray", linestyle=":", label=f"threshold {scores.conf:g}")
    axes.set(
        title=_format_title("Scores by threshold", scores, scores.match_counts.iou),
        xlabel="threshold",
    )
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.legend()


def _plot_confusion(report: dict[str, Any], axes: Axes) -> None:
    """Plot the confusion matrix. Pixel counts are too long to print, so fractions are shown."""
    matrix = np.array(report["confusion"]["matrix"])
    names = report["confusion"]["labels"]
    fractions = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    if len(names) <= _MAX_CONFUSION_LABELS:
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(matrix):
            text_color = "white" if fractions[row, column] > 0.5 else "black"
            text = (
                f"{fractions[row, column]:.2f}"
                if report["task"] == "pixels"
                else str(matrix[row, column])
            )
            axes.text(column, row, text, ha="center", va="center", color=text_color)
    axes.set(title="Confusion matrix, shaded by row fraction", xlabel="predicted", ylabel="true")


def _plot_counts(scores: DetectionEvaluation, axes: Axes) -> None:
    predicted_counts, target_counts = scores.match_counts.count_per_image(
        scores.conf, scores.image_count
    )
    limits = (0, 1.05 * max(predicted_counts.max(), target_counts.max()))
    axes.plot(limits, limits, color="gray", linestyle=":")
    axes.scatter(target_counts, predicted_counts, alpha=0.6)
    axes.set(title="Objects per image", xlabel="ground truth", ylabel="predicted")
    axes.set(xlim=limits, ylim=limits)


PLOTS: dict[str, Callable[[DetectionEvaluation, Axes], None]] = {
    "precision-recall.png": _plot_precision_recall,
    "thresholds.png": _plot_thresholds,
    "counts.png": _plot_counts,
}


def write_plots(
    scores: DetectionEvaluation | ClassificationEvaluation | None,
    report: dict[str, Any],
    path: Path,
    force: bool,
    images: Path | None = None,
) -> None:
    """Write the confusion matrix, and the detection curves or the classification error gallery."""
    plots: dict[str, Any] = {"confusion.png": partial(_plot_confusion, report)}
    if isinstance(scores, ClassificationEvaluation):
        plots["mistakes.png"] = render_error_gallery(scores, images)
    elif scores:
        plots |= {name: partial(plot, scores) for name, plot in PLOTS.items()}
    class_count = min(len(report["confusion"]["labels"]), _MAX_CONFUSION_LABELS)
    write_figures(plots, path, force, size_inches=max(5, class_count / 2.5))
