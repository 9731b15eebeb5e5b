"""`uavcv diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands.shared import analysis, console
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app()
_AREA_HELP = "Polygons of the area that {} covers. [default: its image footprints]"


@app.command(
    epilog=opt.format_examples(
        "uavcv detect ortho.tif | uavcv diff trees.geojsonl - -o change.gpkg",
    )
)
def diff(
    before: Annotated[str, Argument(metavar="BEFORE", help="Objects of the earlier survey, or -.")],
    after: Annotated[str, Argument(metavar="AFTER", help="Objects of the later survey, or -.")],
    output: opt.ObjectFile = "-",
    max_shift: Annotated[
        float,
        Option(
            min=0,
            max=1000,
            metavar="METERS",
            help="Maximum offset between the surveys; 0 compares positions as recorded.",
        ),
    ] = 15,
    before_area: Annotated[
        Path | None, Option("--flown-before", metavar="FILE", help=_AREA_HELP.format("BEFORE"))
    ] = None,
    after_area: Annotated[
        Path | None, Option("--flown-after", metavar="FILE", help=_AREA_HELP.format("AFTER"))
    ] = None,
    *,
    reader: opt.Reader,
) -> None:
    """Match the objects of two surveys, and report what changed.

    The offset between the surveys is estimated first. Each object gets a change: matched, added,
    removed, or unobserved if the other survey did not cover its position. A match is the later
    object, with label_before, area_change_m2 and height_change_m.
    """
    from uavcv.analysis.change import SurveyChange
    from uavcv.commands.shared import streams
    from uavcv.labels.filters import read_region

    if before == after == "-":
        raise UsageError("only one of BEFORE and AFTER may be stdin")
    regions = before_area and read_region(before_area), after_area and read_region(after_area)
    surveys = [analysis.read_inventory(argument, reader, output) for argument in (before, after)]
    change = SurveyChange.from_surveys(surveys[0], surveys[1], max_shift, regions, reader.images)
    streams.write_samples(change.iter_samples(), output)
    counts = ", ".join(f"{count} {name}" for name, count in change.counts.items())
    console.log_message("{}; shift {:+.2f} m east, {:+.2f} m north".format(counts, *change.shift_m))
