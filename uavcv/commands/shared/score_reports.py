"""Console output for evaluation scores and training progress."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from uavcv.commands.shared import console
from uavcv.core.output import check_distinct_files, check_format, write_atomically

_AP_COLUMNS = {"map50": "AP50", "map75": "AP75", "map": "AP", "mar": "AR"}
_AR_COLUMNS = {
    f"mar{max_detections}": f"AR{max_detections}" for max_detections in (1, 10, 100, 500)
}
_F1_COLUMNS = {"precision": "precision", "recall": "recall", "f1": "F1"}
_MAX_CONFUSION_CLASSES = 12


def _format_scores(scores: dict[str, Any], keys: dict[str, str]) -> list[str]:
    return ["-" if scores[key] is None else f"{scores[key]:.3f}" for key in keys]


def print_scores(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        console.print_json(report)
    elif report["task"] == "pixels":
        _print_pixel_scores(report)
    elif report["task"] == "labels":
        _print_label_scores(report)
    elif report["task"] == "tracks":
        _print_track_scores(report)
    else:
        _print_object_scores(report)
    if "groups" in report and not as_json:
        _print_group_scores(report)


def _print_group_scores(report: dict[str, Any]) -> None:
    names = _F1_COLUMNS | {"map50": "AP50", "miou": "mIoU"}
    columns = {key: name for key, name in names.items() if key in report}
    print()
    console.print_table(
        ["group", "truth", "predicted", *columns.values()],
        [
            [name, str(row["truth"]), str(row["predicted"]), *_format_scores(row, columns)]
            for name, row in report["groups"].items()
        ],
    )


def _print_track_scores(report: dict[str, Any]) -> None:
    counts = {"truth_tracks": "truth", "predicted_tracks": "predicted", "id_switches": "switches"}
    columns = {"hota": "HOTA", "deta": "DetA", "assa": "AssA", "idf1": "IDF1", "mota": "MOTA"}
    groups = (group for group in (report["sequences"], report["classes"]) if len(group) > 1)
    console.print_table(
        ["tracks", *counts.values(), *columns.values()],
        [
            [name, *(str(row[key]) for key in counts), *_format_scores(row, columns)]
            for name, row in [
                *(item for group in groups for item in group.items()),
                ("all", report),
            ]
        ],
        f"Frames: {report['pictures']}. IoU threshold of IDF1 and MOTA: {report['iou']:g}.",
    )


def _print_label_scores(report: dict[str, Any]) -> None:
    if report["accuracy"] is None:
        return
    validation_text = {"val": " on the val split", "folds": " in cross-validation"}.get(
        report.get("held_out", ""), ""
    )
    console.print_table(
        ["class", "truth", "predicted", *_F1_COLUMNS.values()],
        [
            [name, str(row["truth"]), str(row["predicted"]), *_format_scores(row, _F1_COLUMNS)]
            for name, row in [*report["classes"].items(), ("all", report)]
        ],
        f"Accuracy{validation_text}: {report['accuracy']:.1%} of {report['truth']}.",
    )
    _print_confusion(report)


def _print_pixel_scores(report: dict[str, Any]) -> None:
    means = report | {"iou": report["miou"], "accuracy": report["mean_accuracy"]}
    columns = _F1_COLUMNS | {"iou": "IoU", "accuracy": "accuracy"}
    console.print_table(
        ["class", "truth", "predicted", *columns.values()],
        [
            [name, f"{row['truth']:,}", f"{row['predicted']:,}", *_format_scores(row, columns)]
            for name, row in [*report["classes"].items(), ("all", means)]
        ],
        f"Images: {report['pictures']}. Pixel accuracy: {report['accuracy']:.1%}."
        f" Unlabeled pixels are {'background' if report['background'] else 'ignored'}.",
    )
    _print_confusion(report)


def _print_confusion(report: dict[str, Any]) -> None:
    names = report["confusion"]["labels"]
    matrix = report["confusion"]["matrix"]
    if 2 < len(names) <= _MAX_CONFUSION_CLASSES:
        print()
        cells = [[name, *map(str, row)] for name, row in zip(names, matrix, strict=True)]
        console.print_table(["truth \\ predicted", *names], cells)


def _describe_matching(report: dict[str, Any]) -> str:
    if "iou" in report:
        return f"IoU threshold: {report['iou']:g} ({report['task']})"
    if report["match"] == "distance":
        return f"Centers match within {report['max_distance']}"
    return f"A point matches a shape that contains it, or a point within {report['max_distance']}"


def _print_object_scores(report: dict[str, Any]) -> None:
    rows = [*report["classes"].items(), *([("all", report)] if len(report["classes"]) > 1 else [])]
    columns = _F1_COLUMNS | {key: name for key, name in _AP_COLUMNS.items() if key in report}
    console.print_table(
        ["class", "truth", "predicted", *columns.values()],
        [
            [name, str(row["truth"]), str(row["predicted"]), *_format_scores(row, columns)]
            for name, row in rows
        ],
        f"Images: {report['pictures']}. Protocol: {report['protocol']}."
        f" Score threshold: {report['conf']:g}. {_describe_matching(report)}.",
    )
    if sizes := report.get("sizes"):
        print()
        cells = [[size, *_format_scores(row, _AP_COLUMNS)] for size, row in sizes.items()]
        console.print_table(["size", *_AP_COLUMNS.values()], cells)
    elif report["protocol"] == "visdrone":
        print()
        console.print_table(list(_AR_COLUMNS.values()), [_format_scores(report, _AR_COLUMNS)])
    if len(recalls := report.get("class_recall", {})) > 1:
        print()
        cells = [[name, f"{recall:.3f}"] for name, recall in recalls.items()]
        console.print_table(["true class", "recall"], cells)
    _print_confusion(report)
    count_error = report["count_error"]
    print(
        f"\nCount error: {count_error:+d} ({count_error / report['truth']:+.1%});"
        f" mean absolute error per image: {report['count_mae']:.1f}."
        f"\nBest F1: {report['best_f1']:.3f}, at score threshold {report['best_conf']:g}."
    )


def check_output(output: Path | None, inputs: list[Path]) -> None:
    if output:
        check_format(output, (".json",))
        for source in inputs:
            check_distinct_files(output, source)


def write_json(report: dict[str, Any], output: Path) -> None:
    with write_atomically(output, lambda: not console.state.failed) as temporary_path:
        temporary_path.write_text(json.dumps(report) + "\n")


@contextmanager
def show_training_progress() -> Iterator[Callable[[float, float, float], None]]:
    """Show a progress bar on a terminal; otherwise log a line every 5% of the run."""
    losses: list[float] = []

    def report_step(fraction_done: float, epochs: float, loss: float) -> None:
        losses.append(loss)
        description = f"epoch {epochs:.1f}, loss {sum(losses[-50:]) / len(losses[-50:]):.3f}"
        on_progress(description, int(1000 * fraction_done) / 10, 100)

    with console.show_logged_progress("%") as on_progress:
        yield report_step
