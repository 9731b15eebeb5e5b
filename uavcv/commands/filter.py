"""`uavcv filter`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import options as opt
from uavcv.commands.shared import parsers

app = opt.create_app()


class Preset(StrEnum):
    yolo_c3 = "yolo-c3"
    paper = "paper"


@app.command(
    name="filter",
    epilog=opt.format_examples(
        "uavcv detect ortho.tif | uavcv filter --min-score 0.5 --min-area 2m2",
        "uavcv filter trees.geojsonl --label tree --within plots.geojson -o inside.gpkg",
        "uavcv measure trees.geojsonl --dsm dsm.tif | uavcv filter --where 'height_m>=2'",
    ),
)
def filter_(
    objects: opt.ObjectSource = "-",
    output: opt.ObjectFileOrDirectory = "-",
    min_score: Annotated[
        float | None, Option(parser=parsers.parse_fraction, metavar="S", help="Minimum score.")
    ] = None,
    min_area: Annotated[
        str | None, Option(metavar="AREA", help="Minimum area, such as 15000px or 2m2.")
    ] = None,
    max_area: Annotated[str | None, Option(metavar="AREA", help="Maximum area.")] = None,
    label: Annotated[
        list[str] | None, Option(metavar="L", help="Class to keep. May be repeated.")
    ] = None,
    where: Annotated[
        list[str] | None,
        Option(
            metavar="CONDITION",
            help="Test a property with <, <=, >, >=, = or !=, as in 'height_m>=2' or"
            " change=added,removed. May be repeated.",
        ),
    ] = None,
    within: Annotated[
        Path | None,
        Option(metavar="FILE", help="Keep objects whose centers lie in these polygons."),
    ] = None,
    allow_unplaced: Annotated[
        bool,
        Option("--allow-unplaced", help="With --within or m2, drop objects that have no location."),
    ] = False,
    preset: Annotated[
        Preset | None,
        Option(help="Use the YOLO-C3 paper's --min-score 0.45 and --min-area 15000px."),
    ] = None,
    *,
    reader: opt.Reader,
) -> None:
    """Keep the objects that match all filters.

    Metadata records and unknown properties pass through. Without filters, only the format changes.
    """
    from uavcv.commands.shared import streams
    from uavcv.labels.conditions import Condition
    from uavcv.labels.filters import AreaLimit, ObjectFilter, read_region
    from uavcv.labels.projection import project_dataset

    streams.check_output(output, [objects, str(within)], allow_directory=True)
    if preset:
        min_score = 0.45 if min_score is None else min_score
        min_area = min_area or "15000px"
    lower_bound, upper_bound = (
        AreaLimit(*parsers.parse_area(text)) if text else None for text in (min_area, max_area)
    )
    region = read_region(within) if within else None
    selection = ObjectFilter(
        min_score,
        lower_bound,
        upper_bound,
        tuple(label or ()),
        region,
        allow_unplaced=allow_unplaced,
        conditions=tuple(map(Condition.from_text, where or ())),
    )
    source = streams.open_objects(objects)
    streams.protect_labels(Path(output), reader, objects)
    parts = (
        project_dataset(reader.read_dataset(source), reader.images).samples
        if reader.images
        else reader.read_parts(source)
    )
    streams.write_samples(selection.filter_samples(parts), output)
