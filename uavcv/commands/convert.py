"""`uavcv convert`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console, gis_options
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv convert dataset --to coco -o coco/",
        "uavcv convert dataset ortho.xml --to coco -o merged/",
        "uavcv convert plots.geojson --images ortho.tif --to masks -o masks/",
        "uavcv convert ortho.xml -o crowns.gpkg",
        "uavcv detect photos | uavcv convert --to cvat -o to-correct/",
    )
)
def convert(
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Output DIRECTORY/ for labels and images, or a file for labels only: .json (COCO),"
            f" .geojsonl, {gis_options.FORMATS}; .xml with --to cvat; .json with --to labelstudio.",
        ),
    ],
    sources: opt.DatasetSources = None,
    to: opt.ToFormat = None,
    boxes: Annotated[bool, Option("--boxes", help="Reduce polygons to bounding boxes.")] = False,
    *,
    reader: opt.Reader,
    link: opt.Link = False,
    force: opt.Force = False,
    as_json: opt.AsJson = False,
    jobs: opt.Jobs = None,
) -> None:
    """Convert labels between formats, and merge datasets.

    Splits, negatives, class names, polygons and flags are preserved. Anything the output format
    cannot represent is counted on stderr. Images are copied, never moved or re-encoded.
    """
    from uavcv.commands.shared import datasets, streams
    from uavcv.core.jobs import configure_threads
    from uavcv.core.output import PARTIAL_SUFFIX
    from uavcv.datasets import store

    if output == "-":
        raise UsageError("-o -: convert writes files; uavcv filter prints objects")
    jobs, target = configure_threads(jobs), Path(output)
    suffix = store.select_label_suffix(output, to)
    sources = sources or ["-"]
    for source in sources:
        streams.protect_labels(target, reader, source)
        if len(sources) > 1 and source != "-" and not suffix:
            store.check_outside_output(Path(source), target)
    georeferenced = store.needs_georef(suffix, to)
    dataset = datasets.read_merged_dataset(reader, sources, target, jobs, georeferenced)
    dataset = dataset.drop_polygons() if boxes else dataset
    with console.show_progress(" images") as on_progress:
        losses = store.save_dataset(
            dataset,
            output,
            format_name=to,
            source=sources[0],
            force=force,
            link=link,
            jobs=jobs,
            is_complete=not console.state.failed,
            geometry=gis_options.get_output_geometry(output),
            on_progress=on_progress,
        )
    datasets.log_losses(losses, target.name if suffix else store.select_format(dataset, to))
    if suffix and console.state.failed:
        console.log_message(f"the other results are in {output}{PARTIAL_SUFFIX}")
    if as_json:
        console.print_json(datasets.summarize_dataset(dataset) | {"losses": losses})
