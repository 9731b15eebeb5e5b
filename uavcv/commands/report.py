"""`uavcv report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv detect ortho.tif | uavcv report -o trees.html",
        "uavcv assess trees.geojsonl --zones plots.geojson -o counts.geojson",
        "uavcv report trees.geojsonl --zones counts.geojson --title 'North field' -o field.html",
        "uavcv report trees.geojsonl --notes 'Flown at 60 m.' --date 2026-05-14 --color tree=lime"
        " -o client.html",
        "uavcv report trees.geojsonl --color-by area_m2 -o sizes.html",
    )
)
def report(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Output .html file.")],
    objects: opt.ObjectSource = "-",
    zones: Annotated[
        Path | None,
        Option(metavar="FILE", help="Output of assess, or polygons in which to count."),
    ] = None,
    scores: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Output of eval --json. May be repeated.")
    ] = None,
    errors: Annotated[
        Path | None, Option(metavar="FILE", help="Output of eval --errors, shown as a gallery.")
    ] = None,
    title: Annotated[
        str | None, Option(metavar="TEXT", help="Page title. [default: the output file name]")
    ] = None,
    notes: Annotated[
        list[str] | None,
        Option(
            "--notes",
            "--note",
            metavar="TEXT",
            help="A paragraph for the summary. May be repeated.",
        ),
    ] = None,
    date: Annotated[
        str | None, Option(metavar="TEXT", help="Survey date. [default: that of the photos]")
    ] = None,
    color: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=COLOR", help="A class's color: #RRGGBB or a CSS name. May be repeated."
        ),
    ] = None,
    color_by: Annotated[
        str | None,
        Option(metavar="PROPERTY", help="Color the map by this property. [default: label]"),
    ] = None,
    *,
    reader: opt.Reader,
    jobs: opt.Jobs = None,
) -> None:
    """Write an HTML report for a client: a summary by class and zone, a map, and scores.

    The page is self-contained, works offline, prints, and names no local directory. Objects can be
    filtered by class and score, and colored by any property.
    """
    from uavcv.commands.shared import streams
    from uavcv.core.jobs import configure_threads
    from uavcv.core.output import check_format, write_atomically
    from uavcv.labels.read import LabelReader
    from uavcv.render.report.page import Report
    from uavcv.render.report.scores import read_score_tables
    from uavcv.render.report.survey import SampledSurvey
    from uavcv.render.report.zone_table import read_zones

    check_format(output, (".html", ".htm"))
    page = Report(
        title=title or output.stem,
        zones=read_zones(zones) if zones else None,
        scores=[table for path in scores or () for table in read_score_tables(path)],
        errors=LabelReader(images=reader.images).read_dataset(errors) if errors else None,
        notes=notes or (),
        date=date,
        colors=parsers.parse_pairs("--color", color),
        color_by=color_by,
        legend=reader.legend,
        images=reader.images,
        jobs=configure_threads(jobs),
    )
    parts = streams.report_failures(reader.read_parts(streams.open_objects(objects)))
    survey = SampledSurvey.from_parts(
        parts, "stdin" if objects == "-" else objects, reader.images, page.jobs
    )
    with write_atomically(output, lambda: not console.state.failed) as temporary_path:
        temporary_path.write_text(page.render_html(survey), "utf-8")
    if console.state.failed:
        console.log_message(f"the incomplete report is in {output}.partial")
    else:
        console.print_path(output)
