"""Plots of dataset statistics."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from uavcv.core.boxes import get_box_centers, get_box_sizes
from uavcv.labels.dataset import Dataset
from uavcv.render.figures import MAX_LEGEND_CLASSES, write_figures

Report = dict[str, Any]


def _plot_classes(dataset: Dataset, report: Report, axes: Axes) -> None:
    names = sorted(report["classes"], key=report["classes"].get)[-2 * MAX_LEGEND_CLASSES :]
    ends, bars = np.zeros(len(names)), []
    splits = report["splits"] or {"all": report}
    for totals in splits.values():
        counts = [totals["classes"][name] for name in names]
        bars.append(axes.barh(range(len(names)), counts, left=ends))
        ends += counts
    axes.bar_label(bars[-1], [f"{end:.0f}" for end in ends], padding=2)
    axes.set_yticks(range(len(names)), names)
    axes.legend(bars, splits, loc="lower right")
    axes.set(
        title="Objects by class and split", xlabel="objects", xlim=(0, 1.12 * ends.max(initial=1))
    )


def _plot_sizes(dataset: Dataset, report: Report, axes: Axes) -> None:
    box_sizes = np.maximum(get_box_sizes(dataset.objects.boxes[~dataset.objects.ignore]), 1)
    edges = np.geomspace(box_sizes.min(initial=32) / 1.1, box_sizes.max(initial=32) * 1.1, 50)
    mesh = axes.hist2d(
        box_sizes[:, 0], box_sizes[:, 1], bins=(edges, edges), cmap="viridis", cmin=1
    )[-1]
    axes.figure.colorbar(mesh, label="objects")
    axes.set(
        title="Sizes of boxes", xlabel="width, px", ylabel="height, px", xscale="log", yscale="log"
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def _plot_centers(dataset: Dataset, report: Report, axes: Axes) -> None:
    image_sizes = np.array([p.size or (np.nan, np.nan) for p in dataset.samples]).reshape(-1, 2)
    normalized_centers = (
        get_box_centers(dataset.objects.boxes) / image_sizes[dataset.image_indices]
    )[~dataset.objects.ignore]
    mesh = axes.hist2d(
        normalized_centers[:, 0],
        normalized_centers[:, 1],
        bins=25,
        range=((0, 1), (0, 1)),
        cmap="viridis",
        vmin=0,
    )[-1]
    axes.figure.colorbar(mesh, label="objects")
    axes.set(title="Box centers", xlabel="x / image width", ylabel="y / image height", ylim=(1, 0))


def _plot_counts(dataset: Dataset, report: Report, axes: Axes) -> None:
    object_counts = np.bincount(
        dataset.image_indices[~dataset.objects.ignore], minlength=len(dataset.samples)
    )
    max_count = object_counts.max(initial=0)
    axes.hist(
        object_counts,
        np.arange(-0.5, max_count + max_count // 50 + 1, max_count // 50 + 1).tolist(),
    )
    axes.set(title="Objects per image", xlabel="objects", ylabel="images")


def _plot_channels(dataset: Dataset, report: Report, axes: Axes) -> None:
    groups = report["channels"]["splits"] | {"all": report["channels"]}
    for band, color in enumerate(("red", "green", "blue")):
        mean, std = ([group[key][band] for group in groups.values()] for key in ("mean", "std"))
        positions = np.arange(len(groups)) + (band - 1) / 5
        axes.errorbar(positions, mean, std, fmt="o", color=f"tab:{color}", capsize=4)
    axes.set_xticks(range(len(groups)), list(groups))
    axes.set(title="Channel mean and std", ylabel="fraction of the white level", ylim=(0, 1))


def write_plots(dataset: Dataset, report: Report, path: Path, force: bool = False) -> None:
    plots = {
        "classes.png": _plot_classes,
        "sizes.png": _plot_sizes,
        "places.png": _plot_centers,
        "counts.png": _plot_counts,
    }
    if report["channels"]:
        plots["channels.png"] = _plot_channels
    write_figures(
        {name: partial(plot, dataset, report) for name, plot in plots.items()}, path, force
    )
