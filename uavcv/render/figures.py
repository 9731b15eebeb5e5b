"""Writing of plots to an output directory."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL.Image import Image

from uavcv.core.output_directory import OutputDirectory

MAX_LEGEND_CLASSES = 20


def write_figures(
    plots: Mapping[str, Callable[[Axes], None] | Image],
    path: Path,
    force: bool,
    size_inches: float = 5,
) -> None:
    directory = OutputDirectory(path, force)
    with matplotlib.rc_context({"text.parse_math": False}):  # Class names are not mathtext.
        for name, plot in plots.items():
            write = partial(_save_plot, plot, size_inches)
            directory.write_if_stale(path / name, "", write, refresh=True)
    directory.write_manifest()


def _save_plot(plot: Callable[[Axes], None] | Image, size_inches: float, path: Path) -> None:
    if isinstance(plot, Image):
        return plot.save(path)
    figure = Figure(figsize=(size_inches + 1, size_inches), layout="constrained")
    plot(figure.subplots())
    figure.savefig(path, dpi=130)
