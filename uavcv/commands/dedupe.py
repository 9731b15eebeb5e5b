"""`uavcv dedupe`."""

from functools import partial
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console
from uavcv.commands.shared import options as opt

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv detect flown -m model.onnx | uavcv locate | uavcv dedupe -o once.gpkg"
    )
)
def dedupe(
    objects: opt.ObjectSource = "-",
    output: opt.ObjectFile = "-",
    register: Annotated[
        bool,
        Option(help="Register the photos by feature matching first. If off, they are not read."),
    ] = True,
    across_classes: Annotated[
        bool, Option("--across-classes", help="Merge views even if their classes differ.")
    ] = False,
    lines: Annotated[
        bool, Option("--lines", help="Write each track as a line, with its times and ground speed.")
    ] = False,
    *,
    reader: Annotated[
        opt.Reader, opt.READER_OPTIONS.exclude_options("format_", "split", "legend", "label_field")
    ],
    jobs: opt.Jobs = None,
) -> None:
    """Merge duplicate objects across overlapping photos, frames or rasters.

    The input is the output of locate. The best view of each object is kept, with its view count
    and a corrected location. Objects in the same image are never merged.
    Objects with a track_id are merged by track instead, and need no location.
    """
    from uavcv.commands.shared import datasets, streams
    from uavcv.core.jobs import configure_threads

    jobs = configure_threads(jobs)
    from uavcv.ground.deduplication import Deduplicator
    from uavcv.ground.track_lines import build_track_lines

    streams.check_output(output, [objects])
    dataset = reader.read_dataset(streams.open_objects(objects))
    if lines:
        dataset = datasets.drop_failed_samples(dataset)
        return streams.write_features(build_track_lines(dataset), output, "tracks")
    with console.show_progress(" photos") as on_progress:
        samples = Deduplicator(reader.images, register, across_classes, jobs).run(
            dataset, partial(on_progress, "")
        )
    streams.write_samples(samples, output)
