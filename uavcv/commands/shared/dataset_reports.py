"""Console reports for `split`, `clean` and `stats`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from uavcv.commands.shared import console, datasets
from uavcv.datasets.cleaning import ACTIONS, Change
from uavcv.datasets.statistics import SIZES_PX, compute_statistics
from uavcv.labels.dataset import Dataset

_PROBLEM_TITLES = {
    "leaks": "leaking images",
    "duplicate_pictures": "duplicate images",
    "duplicate_labels": "duplicate labels",
    "missing": "missing images",
    "unreadable": "unreadable files",
    "invalid": "unparsable label rows",
    "unlabeled": "directories without labels",
    "faulty": "invalid labels",
}
_COUNT_TITLES = {"pictures": "images", "negatives": "negatives", "objects": "objects"}
_MAX_EXAMPLES = 3


def _print_counts(columns: Mapping[str, dict[str, Any]], title: str = "") -> None:
    totals = list(columns.values())
    rows = [[title, *(str(entry[key]) for entry in totals)] for key, title in _COUNT_TITLES.items()]
    names = totals[0]["classes"] if totals else ()
    rows += [[f"  {name}", *(str(entry["classes"][name]) for entry in totals)] for name in names]
    console.print_table(["", *columns], rows, title)


def print_splits(
    source: Dataset, results: Mapping[str, Dataset], losses: dict[str, int], as_json: bool
) -> None:
    """Print split sizes. `results` has one dataset under the key "", or one per fold."""
    reports = {}
    for name, result in results.items():
        kept_images = {sample.image for sample in result.samples}
        dropped = [sample.image for sample in source.samples if sample.image not in kept_images]
        reports[name] = {"splits": compute_statistics(result)["splits"], "dropped": dropped}
        if dropped:
            prefix = f"{name}: " if name else ""
            console.log_message(
                f"{prefix}{len(dropped)} images were dropped because they overlap another split"
            )
    if as_json:
        console.print_json((reports.get("") or {"folds": reports}) | {"losses": losses})
    elif "" in reports:
        _print_counts(reports[""]["splits"])
    else:
        _print_counts(
            {name: entry["splits"]["val"] for name, entry in reports.items()}, "Val split by fold:"
        )


def print_changes(
    result: Dataset, changes: list[Change], losses: dict[str, int], as_json: bool
) -> None:
    action_counter = Counter(change.action for change in changes)
    action_counts = {action: action_counter[action] for action in ACTIONS if action_counter[action]}
    if as_json:
        change_records = [change._asdict() for change in changes]
        console.print_json(
            datasets.summarize_dataset(result)
            | {"counts": action_counts, "changes": change_records, "losses": losses}
        )
        return
    first_details = {change.action: change.detail for change in reversed(changes)}
    if changes:
        rows = [
            [str(count), ACTIONS[action], first_details[action]]
            for action, count in action_counts.items()
        ]
        console.print_table(["count", "change", "example"], rows, is_numeric=False)
    totals_text = f"{len(result.objects)} labels on {len(result.samples)} images"
    is_unchanged = not changes and not console.state.seen_warnings
    print(
        f"Nothing needed cleaning: {totals_text}."
        if is_unchanged
        else f"\nRemaining: {totals_text}."
    )


def print_stats(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        console.print_json(report)
        return
    shapes = {"Oriented boxes": report["oriented_boxes"], "Points": report["points"]}
    title = "".join(f"{name}: {count}. " for name, count in shapes.items() if count)
    title += "Polygons: {outlines}. Ignored: {ignored}.".format(**report)
    title = f"Format: {report['format']}. {title}" if report["format"] else title
    _print_counts({**report["splits"], "all": report}, title)
    class_sizes = {name: entry for name, entry in report["class_sizes"].items() if entry["area_px"]}
    if class_sizes:
        print()
        rows = [
            [
                name,
                *(str(entry[key]) for key in SIZES_PX),
                *(_format_range(entry[f"{dimension}_px"]) for dimension in ("width", "height")),
            ]
            for name, entry in class_sizes.items()
        ]
        console.print_table(
            ["class", *SIZES_PX, "width, px", "height, px"], rows, "Sizes: median (min to max)."
        )
    if channels := report["channels"]:
        print()
        rows = [
            [
                name,
                *(f"{m:.4f} ({s:.4f})" for m, s in zip(entry["mean"], entry["std"], strict=True)),
            ]
            for name, entry in {**channels["splits"], "all": channels}.items()
        ]
        white = ", ".join(f"{value:g} in {key}" for key, value in channels["white"].items())
        console.print_table(
            ["", "red", "green", "blue"], rows, f"Channels: mean (std), where 1 is {white}."
        )
    print()
    _print_audit(report["audit"])


def _format_range(statistics: dict[str, float]) -> str:
    return "{median:.0f} ({min:.0f} to {max:.0f})".format(**statistics)


def _print_audit(audit: dict[str, list[Any]]) -> None:
    def format_problem(problem: Any) -> str:
        if isinstance(problem, dict):
            return f"{' and '.join(problem['pictures'])} {problem['reason']}"
        return " and ".join(problem) if isinstance(problem, list) else problem

    rows = []
    for key, title in _PROBLEM_TITLES.items():
        for index, problem in enumerate(audit[key][:_MAX_EXAMPLES]):
            rows.append(["" if index else f"{len(audit[key])} {title}", format_problem(problem)])
    rows += [
        ["" if index else "imbalance", entry] for index, entry in enumerate(audit["imbalance"])
    ]
    if rows:
        console.print_table(
            ["problem", "example"], rows, "Audit: --json lists them all.", is_numeric=False
        )
    else:
        print("Audit: no problems found.")
