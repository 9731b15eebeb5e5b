"""Building of the report's JSON data and HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import orjson
import shapely
from PIL import ImageColor

from uavcv.analysis.zones import Zones
from uavcv.core.class_names import find_missing_names, fold_keys
from uavcv.core.errors import UavcvError, UsageError, format_names
from uavcv.labels.dataset import Dataset
from uavcv.labels.legend import collect_colors, parse_color, read_legend, to_hex
from uavcv.labels.projection import get_lonlat_shapes
from uavcv.render.colors import PALETTE, get_class_color
from uavcv.render.report.error_crops import has_only_errors, iter_galleries
from uavcv.render.report.paths import hide_directories_in_message, shorten_paths
from uavcv.render.report.properties import encode_properties
from uavcv.render.report.summary import Summary
from uavcv.render.report.survey import SampledSurvey
from uavcv.render.report.views import ImageLoader, Views, flatten_rings, to_data_url
from uavcv.render.report.zone_table import ZoneTable

MAX_CROPS, _CROP_PX = 1000, 96


@dataclass(frozen=True)
class Report:
    title: str
    zones: Zones | None = None
    scores: Sequence[dict[str, Any]] = ()
    """Tables from `build_score_tables`."""
    errors: Dataset | None = None
    notes: Sequence[str] = ()
    date: str | None = None
    colors: Mapping[str, str] = field(default_factory=dict)
    color_by: str | None = None
    legend: Path | None = None
    images: Path | None = None
    jobs: int = 1

    def render_html(self, source: SampledSurvey) -> str:
        survey = source.shown
        is_error_review = has_only_errors(survey)
        errors = self.errors or (survey if is_error_review else None)
        colors = self._assign_colors(survey)
        samples = [*survey.samples, *(errors.samples if errors else ())]
        names = shorten_paths(sample.image for sample in samples if sample.image)
        table = ZoneTable.from_zones(self.zones, source, self.images) if self.zones else None
        loader = ImageLoader(self.images, self.jobs)
        color_by = self.color_by or ("error" if is_error_review else None)
        return _load_template().render(
            report=self,
            data=_build_page_data(survey, table, color_by, names, loader) | {"colors": colors},
            summary=Summary.from_survey(source, table, self.images, self.date),
            noun="errors" if is_error_review else "objects",
            colors=dict(zip(survey.classes, colors, strict=True)),
            table=table,
            is_sampled=len(survey.objects) < source.label_counts.total(),
            galleries=errors and list(iter_galleries(errors, loader)),
            image_names=names,
            failures=[
                hide_directories_in_message(s.error, s.image, names.get(str(s.image), ""))
                for s in survey.samples
                if s.error
            ],
        )

    def _assign_colors(self, survey: Dataset) -> list[str]:
        """Return each class's color: that of `colors`, of a legend, or else of the palette."""
        if unknown := find_missing_names(self.colors, survey.classes):
            raise UavcvError(
                f"--color: no class is called {format_names(unknown)};"
                f" the input has {format_names(survey.classes, 8)}"
            )
        entries = read_legend(self.legend).entries if self.legend else {}
        legend_colors = {name: key for key, name in entries.items() if isinstance(key, tuple)}
        colors = fold_keys(collect_colors(survey) | legend_colors)
        for name, text in self.colors.items():
            try:
                red, green, blue, *_ = parse_color(text) or ImageColor.getrgb(text)
            except ValueError:
                raise UsageError(f"--color {name}={text}: expected #RRGGBB or a CSS name") from None
            colors[name.casefold()] = red, green, blue
        return [
            to_hex(colors.get(name.casefold()) or get_class_color(name, survey.classes))
            for name in survey.classes
        ]


def _load_template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(str(__package__), "."), autoescape=True, trim_blocks=True
    )
    templates.policies |= {
        "json.dumps_function": lambda data: orjson.dumps(
            data, option=orjson.OPT_NON_STR_KEYS
        ).decode(),
        "json.dumps_kwargs": {},
    }
    templates.filters |= {"value": _format_value, "percent": _format_percent}
    return templates.get_template("page.html")


def _format_value(value: Any) -> str:
    if not isinstance(value, int | float) or isinstance(value, bool):
        return "\N{EN DASH}" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_percent(fraction: float | None) -> str:
    return _format_value(None) if fraction is None else f"{fraction:.1%}"


def _build_page_data(
    survey: Dataset,
    table: ZoneTable | None,
    color_by: str | None,
    image_names: Mapping[str, str],
    loader: ImageLoader,
) -> dict[str, Any]:
    objects = survey.objects
    properties = encode_properties(objects, color_by)
    if len(objects) and color_by not in (None, "label", *properties):
        raise UavcvError(
            f"--color-by {color_by}: choose from label, {format_names(properties, 20)}"
        )
    lonlat_shapes = np.concatenate([np.empty(0, object), *map(get_lonlat_shapes, survey.samples)])
    zone_shapes = table.zones.shapes if table else lonlat_shapes[:0]
    views = Views.from_survey(survey, lonlat_shapes, zone_shapes, loader)
    centroids = shapely.centroid(lonlat_shapes)
    # The page crops the other objects from its basemaps.
    by_score = np.argsort(objects.scores, kind="stable")
    extremes = np.append(by_score[: MAX_CROPS // 2], by_score[-MAX_CROPS // 2 :])
    return {
        "classes": survey.classes,
        "palette": list(map(to_hex, PALETTE)),
        "pictures": [image_names.get(str(sample.image)) for sample in survey.samples],
        "views": [v | {"name": image_names.get(v["name"], v["name"])} for v in views.basemaps],
        "zones": [
            {"rings": rings, "fields": table.zones.attributes[index]}
            for index, rings in enumerate(flatten_rings(views.zone_shapes))
            if table
        ],
        "crops": loader.render_crops(
            survey, extremes, lambda r, box: to_data_url(r.render_crop(box, _CROP_PX, 0.15))
        ),
        "properties": properties,
        "colorBy": color_by if color_by in properties else "",
        "objects": {
            "view": views.view_indices.tolist(),
            "picture": survey.image_indices.tolist(),
            "class": objects.get_class_ids(survey.classes).tolist(),
            "rings": flatten_rings(views.object_shapes),
            "longitude": shapely.get_x(centroids).round(6).tolist(),
            "latitude": shapely.get_y(centroids).round(6).tolist(),
        },
    }
