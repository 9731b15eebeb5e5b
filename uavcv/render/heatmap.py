"""A heatmap of zones, colored by one statistic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import matplotlib
import numpy as np
import shapely
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path as MplPath

from uavcv.analysis.assessment import RISK_LEVELS
from uavcv.analysis.zonal_stats import ZonalStats
from uavcv.core.boxes import FloatArray
from uavcv.core.errors import UavcvError, format_names
from uavcv.core.polygons import GeometryArray
from uavcv.ground.enu import EnuFrame

_DEFAULT_FIELDS = ("level", "loss_t_ha", "per_ha")
_MAX_LABELED_ZONES = 120
_MIN_COVERAGE = 0.5
_NO_DATE_METADATA = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}


@dataclass(frozen=True)
class Heatmap:
    title: str
    shapes: GeometryArray
    """In meters."""
    names: Sequence[str]
    values: Any
    """Numbers, or names from `levels`. A zone without a value is gray."""
    coverage: FloatArray
    """The surveyed fraction of each zone. Zones below 0.5 are noisy, and do not set the scale."""
    levels: Sequence[str] = ()

    @classmethod
    def from_zonal_stats(
        cls, zonal_stats: ZonalStats, columns: Mapping[str, Any], field: str | None = None
    ) -> Self:
        """Color the zones by the column `field`, by default the assessment's main result."""
        field = field or next(name for name in _DEFAULT_FIELDS if name in columns)
        if field not in columns:
            raise UavcvError(f"--field {field}: choose from {format_names(columns, 20)}")
        zones, levels = zonal_stats.zones, RISK_LEVELS if field == "level" else ()
        frame = EnuFrame.from_points(shapely.get_coordinates(zones.shapes))
        shapes = frame.project_shapes(zones.shapes)
        return cls(field, shapes, zones.names, columns[field], columns["flown"], levels)

    def save(self, path: Path) -> None:
        # Names are not mathtext, and a fixed salt makes SVG ids deterministic.
        with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "uavcv"}):
            self._build_figure().savefig(
                path, dpi=130, metadata=_NO_DATE_METADATA.get(path.suffix.lower())
            )

    def _build_figure(self) -> Figure:
        values, show_labels = self._get_numeric_values(), len(self.shapes) <= _MAX_LABELED_ZONES
        colormap = matplotlib.colormaps["YlOrRd"].resampled(len(self.levels) or 256)
        zones = PatchCollection(
            list(map(_build_patch, shapely.orient_polygons(self.shapes))),
            cmap=colormap.with_extremes(bad="0.85"),
            edgecolor="0.4" if show_labels else "face",
            linewidth=0.5,
        )
        zones.set_array(np.ma.masked_invalid(values))
        max_value = np.nanmax(values, initial=0)
        color_limit = (
            len(self.levels)
            or np.nanmax(values[self.coverage >= _MIN_COVERAGE], initial=0)
            or max_value
        )
        zones.set_clim(0, color_limit or 1)
        figure = Figure(figsize=(9, 7.5), layout="constrained")
        axes = figure.subplots()
        axes.add_collection(zones)
        for row, point in enumerate(shapely.point_on_surface(self.shapes) if show_labels else ()):
            text_color = "white" if values[row] > 0.6 * color_limit else "black"
            axes.text(
                point.x,
                point.y,
                self._format_label(row),
                ha="center",
                va="center",
                size=8,
                c=text_color,
            )
        axes.autoscale_view()
        axes.set(aspect="equal", xlabel="meters east", ylabel="meters north")
        axes.set_title(self.title + "; gray was not flown" * bool(np.isnan(values).any()))
        colorbar = figure.colorbar(
            zones, shrink=0.8, extend="max" if max_value > color_limit else "neither"
        )
        if self.levels:
            colorbar.set_ticks([n + 0.5 for n in range(len(self.levels))], labels=self.levels)
        return figure

    def _get_numeric_values(self) -> FloatArray:
        if not self.levels:
            return self.values
        return np.array(
            [self.levels.index(level) + 0.5 if level else np.nan for level in self.values]
        )

    def _format_label(self, row: int) -> str:
        value = self.values[row]
        if not self.levels:
            value = "" if np.isnan(value) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        is_partial = value and self.coverage[row] < _MIN_COVERAGE
        lines = (self.names[row][:20], value, is_partial and f"({self.coverage[row]:.0%} flown)")
        return "\n".join(filter(None, lines))


def _build_patch(shape: Any) -> PathPatch:
    rings = shapely.get_rings(shapely.get_parts(shape))
    return PathPatch(MplPath.make_compound_path(*(MplPath(r.coords, closed=True) for r in rings)))
