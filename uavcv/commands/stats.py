"""`uavcv stats`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv stats dataset --plots plots/", "uavcv stats dataset --json --strict -o stats.json"
    )
)
def stats(
    sources: opt.DatasetSources = None,
    plots: Annotated[
        Path | None,
        Option(metavar="DIR", help="Directory for class, size, position and channel plots."),
    ] = None,
    pixels: Annotated[
        bool, Option(help="Read pixels, for channel statistics and image similarity.")
    ] = True,
    strict: Annotated[
        bool,
        Option(
            "--strict",
            help="Exit with status 3 on a leak, a missing image, missing labels or an invalid row.",
        ),
    ] = False,
    output: opt.JsonFile = None,
    group: opt.Group = None,
    match: opt.Match = True,
    *,
    reader: opt.Reader,
    bands: opt.Bands = None,
    force: opt.Force = False,
    as_json: opt.AsJson = False,
    jobs: opt.Jobs = None,
) -> None:
    """Report statistics of a dataset, and audit it.

    It reports counts by class and split, object sizes, and each channel's mean and standard
    deviation. The audit lists leaks between splits, duplicates, missing images, invalid labels and
    class imbalance.
    """
    from uavcv.commands.shared import dataset_reports, datasets, score_reports, streams
    from uavcv.core.jobs import configure_threads
    from uavcv.core.runtime import configure_malloc
    from uavcv.datasets.audit import analyze_dataset, check_audit

    configure_malloc()
    sources = sources or ["-"]
    score_reports.check_output(output, list(map(streams.get_input_path, sources)))
    reader = replace(reader, lenient=True)
    if output:
        for name in sources:
            streams.protect_labels(output, reader, name)
    source = datasets.read_merged_dataset(reader, sources, plots, jobs := configure_threads(jobs))
    band_numbers = parsers.parse_bands(bands) if pixels else None
    with console.show_progress(" images") as on_progress:
        report = analyze_dataset(source, band_numbers, pixels, group, match, jobs, on_progress)
    dataset_reports.print_stats(report, as_json)
    if output:
        score_reports.write_json(report, output)
    if plots:
        from uavcv.render.dataset_plots import write_plots

        write_plots(source, report, plots, force)
    if strict:
        check_audit(source.name, report["audit"])
