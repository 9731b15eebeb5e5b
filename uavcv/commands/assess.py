"""`uavcv assess`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from uavcv.commands.shared import console, gis_options, parsers
from uavcv.commands.shared import options as opt
from uavcv.commands.shared.analysis import RowGroup
from uavcv.core.errors import UsageError, format_names

if TYPE_CHECKING:
    from uavcv.analysis.assessment import FruitLoss, Wildfire
    from uavcv.analysis.assessor import Assessment
    from uavcv.analysis.correction import CountCorrection
    from uavcv.labels.read import LabelReader

app = opt.create_app()
_FULL_COVERAGE = 0.95
_HEATMAP_SUFFIXES = (".png", ".jpg", ".svg", ".pdf")


class Model(StrEnum):
    counts = "count"
    fruit_loss = "fruit-loss"
    wildfire = "wildfire"


def _make_positive_option(metavar: str, help_text: str) -> Any:
    return Option(parser=parsers.parse_positive, metavar=metavar, help=help_text)


@app.command(
    epilog=opt.format_examples(
        "uavcv assess trees.geojsonl --grid 10 -o cells.gpkg --heatmap cells.png",
        "uavcv assess trees.geojsonl --zones plots.geojson --model fruit-loss --fruit-kg 0.18"
        " --yield 30 -o loss.csv",
        "uavcv detect dataset/images/val -m model.onnx | uavcv eval --truth dataset --split val"
        " -o sample.json",
        "uavcv detect dataset/images -m model.onnx | uavcv assess --group folder"
        " --scores sample.json -o counts.csv",
    )
)
def assess(
    objects: opt.ObjectSource = "-",
    outputs: Annotated[
        list[str] | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help=f"Output file: {gis_options.FORMATS}. May be repeated. [default: stdout]",
        ),
    ] = None,
    grid: Annotated[
        float | None, _make_positive_option("METERS", "Use square grid cells of this size.")
    ] = None,
    zones: Annotated[Path | None, Option(metavar="FILE", help="Zone polygons, in any CRS.")] = None,
    group: RowGroup = None,
    scores: Annotated[
        Path | None,
        Option(
            "--scores",
            "--eval",
            metavar="FILE",
            help="Output of eval --json on a labeled sample. Adds corrected counts with confidence"
            " intervals, which --model then uses.",
        ),
    ] = None,
    confidence: Annotated[
        float, Option(min=0.5, max=0.999, metavar="P", help="Confidence level of the intervals.")
    ] = 0.95,
    image_gsd: Annotated[
        float | None,
        Option(
            "--picture-gsd",
            parser=parsers.parse_positive,
            metavar="METERS",
            help="With --group: ground resolution of images without a location, for densities.",
        ),
    ] = None,
    model: Annotated[
        Model, Option(help="Assessment to compute in addition to count, density and cover.")
    ] = Model.counts,
    fruit_kg: Annotated[
        float | None, _make_positive_option("KG", "fruit-loss: mass of one fruit.")
    ] = None,
    yield_t_ha: Annotated[
        float | None,
        Option(
            "--yield",
            parser=parsers.parse_positive,
            metavar="T/HA",
            help="fruit-loss: expected yield.",
        ),
    ] = None,
    price: Annotated[
        float | None, _make_positive_option("PRICE", "fruit-loss: price per kilogram.")
    ] = None,
    attribute: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=NAME",
            help="fruit-loss: read each zone's KEY (fruit_kg, yield_t_ha, price_kg or found_share)"
            " from the attribute NAME.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a parameter. fruit-loss: found_share. wildfire: dead, infested, debris,"
            " levels.",
        ),
    ] = None,
    label: Annotated[
        list[str] | None, Option(metavar="L", help="Class to count. May be repeated.")
    ] = None,
    footprint: Annotated[
        Path | None,
        Option(
            "--flown",
            metavar="FILE",
            help="Polygons of the surveyed area. [default: the image footprints]",
        ),
    ] = None,
    allow_unplaced: Annotated[
        bool,
        Option("--allow-unplaced", help="Omit objects without a location instead of failing."),
    ] = False,
    heatmap: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a heatmap of the zones: .png, .jpg, .svg or .pdf."),
    ] = None,
    field: Annotated[
        str | None,
        Option(metavar="NAME", help="Field for the heatmap. [default: per_ha, loss_t_ha or level]"),
    ] = None,
    *,
    reader: Annotated[opt.Reader, opt.READER_OPTIONS.exclude_options("legend")],
) -> None:
    """Compute count, density and cover per zone or group, and fruit loss or wildfire risk.

    Each object counts once, in the zone of its center; overlapping images are merged as in dedupe.
    Statistics cover the surveyed part of a zone, and are null if none of it was surveyed. --group
    needs no locations. The loss and risk formulas are uavcv's own and have not been validated.
    """
    from uavcv.analysis.assessor import Assessor
    from uavcv.analysis.zones import Zones
    from uavcv.commands.shared import streams
    from uavcv.core.output import check_format
    from uavcv.labels.filters import read_region

    if sum(map(bool, (grid, zones, group))) != 1:
        raise UsageError("pass exactly one of --grid METERS, --zones FILE and --group REGEX")
    if (group and (heatmap or footprint)) or (image_gsd and not group):
        raise UsageError("--picture-gsd requires --group, which excludes --heatmap and --flown")
    method = _create_method(model, settings, fruit_kg, yield_t_ha, price)
    aliases, outputs = _parse_aliases(attribute, zones), outputs or ["-"]
    for output in outputs:
        streams.check_output(output, [objects, str(zones), str(footprint), str(scores)])
    if heatmap:
        check_format(heatmap, _HEATMAP_SUFFIXES)
    labels = tuple(label or ())
    assessor = Assessor(
        zones=Zones.from_file(zones).with_aliases(aliases) if zones else None,
        cell_size_m=grid,
        group=group,
        method=method,
        correction=_read_correction(scores, confidence, labels, reader) if scores else None,
        labels=labels,
        footprint=footprint and read_region(footprint),
        images=reader.images,
        allow_unplaced=allow_unplaced,
        image_gsd_m=image_gsd,
    )
    result = assessor.run(reader.read_parts(streams.open_objects(objects)), streams.report_failures)
    if result and heatmap:
        _write_heatmap(result, heatmap, field, reader.images)
    for output in outputs:
        streams.write_features(result.iter_features() if result else [], output)
    if not result:
        console.log_message("the input has no objects and no footprints, so there are no cells")
    elif zones and (
        count := (result.stats.is_surveyed & (result.columns["flown"] < _FULL_COVERAGE)).sum()
    ):
        console.log_message(f"partly flown zones, whose statistics cover only that part: {count}")


def _read_correction(
    path: Path, confidence: float, labels: tuple[str, ...], reader: LabelReader
) -> CountCorrection:
    from uavcv.analysis.correction import CountCorrection

    return CountCorrection.from_file(path, confidence).select_classes(labels, reader.rename)


def _write_heatmap(result: Assessment, path: Path, field: str | None, images: Path | None) -> None:
    from uavcv.core.output import check_distinct_files, write_atomically
    from uavcv.labels.layout import resolve_image_path
    from uavcv.render.heatmap import Heatmap

    for name in result.image_paths:
        check_distinct_files(path, resolve_image_path(name, images))
    plot = Heatmap.from_zonal_stats(result.stats, result.columns, field)
    with write_atomically(path, lambda: not console.state.failed) as temporary_path:
        plot.save(temporary_path)


def _create_method(
    model: Model,
    settings: list[str] | None,
    fruit_kg: float | None,
    yield_t_ha: float | None,
    price: float | None,
) -> FruitLoss | Wildfire | None:
    from uavcv.analysis.assessment import FruitLoss, Wildfire
    from uavcv.core.settings import apply_overrides

    if (fruit_kg or yield_t_ha or price) and model is not Model.fruit_loss:
        raise UsageError("--fruit-kg, --yield and --price require --model fruit-loss")
    if model is Model.counts:
        if settings:
            raise UsageError("--set requires --model fruit-loss or wildfire")
        return None
    overrides = parsers.parse_pairs("--set", settings)
    if model is Model.wildfire:
        return apply_overrides(Wildfire(), overrides)
    return apply_overrides(FruitLoss(fruit_kg, yield_t_ha, price), overrides)


def _parse_aliases(arguments: list[str] | None, zones: Path | None) -> dict[str, str]:
    from uavcv.analysis.assessment import FruitLoss

    aliases, keys = parsers.parse_pairs("--attribute", arguments), vars(FruitLoss()).keys()
    if aliases and not (zones and aliases.keys() <= keys):
        raise UsageError(f"--attribute: requires --zones and a key in {format_names(keys, 4)}")
    return aliases
