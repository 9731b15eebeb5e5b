"""A training run's losses and scores by epoch, as a table and a plot."""

import csv
from pathlib import Path

from matplotlib.figure import Figure

from uavcv.core.output import write_atomically

_METRIC_TITLES = {"map50": "AP50", "map": "AP", "mar": "AR", "best_f1": "best F1"}


def write_curves(rows: list[dict[str, float]], table_path: Path, plot_path: Path) -> None:
    keys = list(dict.fromkeys(key for row in (rows[0], *rows) for key in row))
    keys = ["epoch", *(k for k in keys if k not in ("epoch", *_METRIC_TITLES)), *_METRIC_TITLES]
    with (
        write_atomically(table_path) as temporary_path,
        temporary_path.open("w", newline="") as file,
    ):
        writer = csv.DictWriter(file, keys)
        writer.writeheader()
        writer.writerows({key: f"{value:.6g}" for key, value in row.items()} for row in rows)

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    losses = {key: key.replace("_", " ") for key in keys if key.endswith("loss")}
    for axes, names in ((left, losses), (right, _METRIC_TITLES)):
        for key, name in names.items():
            points = [(row["epoch"], row[key]) for row in rows if key in row]
            marker = "o" if len(points) < 30 else ""
            axes.plot([x for x, _ in points], [y for _, y in points], marker=marker, label=name)
        axes.legend()
    left.set(title="Training losses", xlabel="epoch", yscale="log")
    right.set(title="Scores on the val split", xlabel="epoch", ylim=(0, 1.02))
    with write_atomically(plot_path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
