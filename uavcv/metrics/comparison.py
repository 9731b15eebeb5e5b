"""Comparison of `eval` results in one table: means over folds, and gains over a baseline."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from uavcv.core.errors import UavcvError, UsageError, format_names, warn, wrap_read_errors

CLASS_TAG, FILE_TAG, ALL_CLASSES = "class", "file", "all"
"""Two implicit tags that a result may override, and the class name for the overall scores."""
_DEFAULT_METRICS = {
    "pixels": ("accuracy", "precision", "recall", "f1", "miou"),
    "points": ("precision", "recall", "f1", "map"),
    "labels": ("accuracy", "precision", "recall", "f1"),
}
_DEFAULT_DETECTION_METRICS = ("precision", "recall", "f1", "map50", "map")
_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")

Key = tuple[str, ...]
CellKey = tuple[Key, Key, str]
"""A row, a column and a metric."""


class EvalResult(NamedTuple):
    tags: dict[str, str]
    scores: dict[str, Any]


class Cell(NamedTuple):
    mean: float
    std: float | None
    """The sample standard deviation, or None for a single result."""
    result_count: int
    gain: float | None = None
    margin: float | None = None
    """The half-width of the gain's 95% confidence interval."""


def read_results(data: bytes, name: str) -> list[EvalResult]:
    """Parse one JSON object, a concatenation of objects, or a list of them."""
    with wrap_read_errors(name, "a result of eval --json"):
        text, decoder = data.decode(), json.JSONDecoder()
        documents: list[Any] = []
        position = 0
        while start := _NON_WHITESPACE.search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            documents += document if isinstance(document, list) else [document]
        if not documents:
            raise ValueError("it is empty")
        stem = Path(name).with_suffix("").as_posix()
        files = (
            [f"{stem}#{index}" for index in range(1, len(documents) + 1)]
            if documents[1:]
            else [stem]
        )
        return list(map(_parse_result, documents, files, strict=True))


def _parse_result(scores: Any, file: str) -> EvalResult:
    if not isinstance(scores, dict) or not (keys := {"f1", "map50", "accuracy"} & scores.keys()):
        raise ValueError("it has no scores")
    if invalid_keys := [
        key for key in sorted(keys) if not isinstance(scores[key], int | float | None)
    ]:
        raise ValueError(f"its {invalid_keys[0]} is not a number")
    classes = msgspec.convert(scores.get("classes") or {}, dict[str, dict[str, Any]])
    tags = msgspec.convert(scores.get("tags") or {}, dict[str, Any])
    default_tags = {FILE_TAG: file, "task": str(scores.get("task"))}
    return EvalResult(
        default_tags | {tag: str(value) for tag, value in tags.items()},
        scores | {"classes": classes},
    )


@dataclass(frozen=True)
class Comparison:
    row_tags: Key
    column_tags: Key
    metrics: Key
    cells: dict[CellKey, Cell]
    is_relative: bool = False
    """Whether a gain is a fraction of the baseline instead of a difference."""

    @property
    def rows(self) -> list[Key]:
        """The row keys in input order, with the overall row last."""
        return sorted(
            dict.fromkeys(row for row, _, _ in self.cells),
            key=lambda row: row[:1] == (ALL_CLASSES,),
        )

    @property
    def columns(self) -> list[tuple[Key, str]]:
        columns = dict.fromkeys(column for _, column, _ in self.cells)
        return [(column, metric) for column in columns for metric in self.metrics]

    def to_records(self) -> list[dict[str, Any]]:
        """Return one JSON-serializable record per cell."""
        names = (*self.row_tags, *self.column_tags)
        return [
            {"tags": dict(zip(names, (*row, *column), strict=True)), "metric": metric}
            | {"mean": cell.mean, "std": cell.std, "count": cell.result_count, "gain": cell.gain}
            | ({} if cell.margin is None else {"margin": cell.margin})
            for (row, column, metric), cell in self.cells.items()
        ]


def compare_results(
    results: Sequence[EvalResult],
    rows: Key = (),
    columns: Key = (),
    over: Key = (),
    baseline: dict[str, str] | None = None,
    metrics: Key = (),
    relative: bool = False,
    allow_missing: bool = False,
    with_intervals: bool = False,
) -> Comparison:
    """Build a table of `metrics`, averaged over the tags in `over`.

    Any other tag that varies is added to `rows`, so nothing is averaged implicitly.
    """
    tags = list(dict.fromkeys(tag for result in results for tag in result.tags if tag != FILE_TAG))
    baseline, axis_tags = baseline or {}, (*rows, *columns, *over)
    if unknown := {*axis_tags, *baseline} - {*tags, CLASS_TAG, FILE_TAG}:
        raise UsageError(
            f"no result has the tag {format_names(sorted(unknown))};"
            f" they have {format_names(tags, 9)}"
        )
    if len(set(axis_tags)) < len(axis_tags) or baseline.keys() & set(over):
        raise UsageError("pass each tag to only one of --rows, --cols and --over")
    if with_intervals and not (baseline and over):
        raise UsageError("--interval: needs --baseline and --over, such as --over seed")
    varying = [
        tag
        for tag in tags
        if len({result.tags.get(tag) for result in results}) > 1 or tag in baseline
    ]
    rows += tuple(tag for tag in varying if tag not in axis_tags)
    distinct = {
        tuple(result.tags.get(tag) for tag in (*rows, *columns, *over)) for result in results
    }
    if (
        len(distinct) < len(results) or not (rows or columns or over)
    ) and FILE_TAG not in axis_tags:
        rows += (FILE_TAG,)
        if over:
            warn("some results have the same tags, so each file has a row; remove the duplicates")
    elif over:
        _check_averaged_results(results, (*rows, *columns), over, allow_missing)
    metrics = metrics or _get_default_metrics(results, bool(columns))
    values = defaultdict[CellKey, dict[Key, float]](dict)
    for result in results:
        for result_tags, scores in (
            _iter_class_results(result)
            if CLASS_TAG in axis_tags and CLASS_TAG not in tags
            else [result]
        ):
            row, column, replicate = (
                tuple(result_tags.get(tag, "") for tag in axis) for axis in (rows, columns, over)
            )
            for metric in metrics:
                if isinstance(value := scores.get(metric), int | float) and math.isfinite(value):
                    values[row, column, metric][replicate] = value
    if missing_metrics := set(metrics) - {metric for _, _, metric in values}:
        keys = (key for key, value in results[0].scores.items() if isinstance(value, float))
        raise UsageError(
            f"--metric {format_names(sorted(missing_metrics))}:"
            f" is not one of {format_names(keys, 12)}"
        )
    max_count = max(map(len, values.values()))
    if incomplete := {
        " ".join((*row, *column)): 0
        for (row, column, _), cell_values in values.items()
        if len(cell_values) < max_count
    }:
        warn(
            f"{format_names(incomplete)}:"
            f" means over fewer values of {format_names(over)} than the {max_count} of others"
        )
    cells = {
        key: Cell(
            statistics.fmean(cell_values.values()),
            statistics.stdev(cell_values.values()) if len(cell_values) > 1 else None,
            len(cell_values),
        )
        for key, cell_values in values.items()
    }
    table = Comparison(rows, columns, metrics, cells, relative)
    return _add_gains(table, baseline, values if with_intervals else None) if baseline else table


def _check_averaged_results(
    results: Sequence[EvalResult], cell_tags: Key, over: Key, allow_missing: bool
) -> None:
    """Fail unless each mean covers equally many results, all with the same settings."""
    results_by_cell = defaultdict(list)
    for result in results:
        cell = " ".join(f"{tag}={result.tags[tag]}" for tag in cell_tags if tag in result.tags)
        results_by_cell[cell or ALL_CLASSES].append(result)
    max_count = max(map(len, results_by_cell.values()))
    for cell, members in results_by_cell.items():
        if len(members) < max_count and not allow_missing:
            raise UavcvError(
                f"{cell}: has results for {len(members)} values of {format_names(over)},"
                " and others have"
                f" {max_count}; add the missing results, or pass --allow-missing"
            )
        for key in ("protocol", "iou"):
            values = {str(result.scores[key]) for result in members if key in result.scores}
            if len(values) > 1 and key not in over:
                raise UavcvError(
                    f"{cell}: its results differ in {key} ({format_names(sorted(values))}), so they"
                    f" cannot be averaged; score them with one --{key}"
                )


def _get_default_metrics(results: Sequence[EvalResult], has_columns: bool) -> Key:
    tasks = {result.scores.get("task") for result in results}
    defaults = (
        _DEFAULT_METRICS.get(str(tasks.pop()), _DEFAULT_DETECTION_METRICS)
        if len(tasks) == 1
        else _DEFAULT_DETECTION_METRICS
    )
    available = tuple(
        metric
        for metric in defaults
        if any(result.scores.get(metric) is not None for result in results)
    )
    return ("f1",) if has_columns and "f1" in available else available or ("f1",)


def _iter_class_results(result: EvalResult) -> Iterator[EvalResult]:
    """Yield per-class and overall results. Accuracy is one-vs-rest, so overall it is the mean."""
    for name, scores in result.scores["classes"].items():
        yield EvalResult(result.tags | {CLASS_TAG: name}, {"miou": scores.get("iou")} | scores)
    means = {"accuracy": result.scores["mean_accuracy"]} if "mean_accuracy" in result.scores else {}
    yield EvalResult(result.tags | {CLASS_TAG: ALL_CLASSES}, result.scores | means)


def _compute_margin(values: dict[Key, float], baseline_values: dict[Key, float]) -> float | None:
    """Return the half-width of the paired 95% t interval of the mean difference."""
    from scipy.special import stdtrit  # Deferred: a table without intervals does not need SciPy.

    if values.keys() != baseline_values.keys() or len(values) < 2:
        warn("--interval: needs two or more values of --over, the same as the baseline's")
        return None
    std = statistics.stdev(value - baseline_values[key] for key, value in values.items())
    return float(stdtrit(len(values) - 1, 0.975)) * std / math.sqrt(len(values))


def _add_gains(
    table: Comparison, baseline: dict[str, str], replicates: dict[CellKey, dict[Key, float]] | None
) -> Comparison:
    """Add each cell's gain and, if the `replicates` of its mean are given, the gain's margin."""

    def to_baseline_key(tags: Key, values: Key) -> Key:
        return tuple(baseline.get(tag, value) for tag, value in zip(tags, values, strict=True))

    cells, is_found = dict(table.cells), False
    for key, cell in table.cells.items():
        baseline_key = (
            to_baseline_key(table.row_tags, key[0]),
            to_baseline_key(table.column_tags, key[1]),
            key[2],
        )
        is_found |= baseline_key == key
        if baseline_key != key and baseline_key in table.cells:
            denominator = table.cells[baseline_key].mean if table.is_relative else 1
            if denominator:
                margin = replicates and _compute_margin(replicates[key], replicates[baseline_key])
                cells[key] = cell._replace(
                    gain=(cell.mean - table.cells[baseline_key].mean) / denominator,
                    margin=margin / abs(denominator) if isinstance(margin, float) else None,
                )
    if not is_found:
        baseline_text = " and ".join(map("=".join, baseline.items()))
        raise UavcvError(f"--baseline: no result has {baseline_text}")
    return replace(table, cells=cells)
