"""`uavcv tile`."""

from enum import StrEnum
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt

app = opt.create_app()


class Edge(StrEnum):
    shift = "shift"
    crop = "crop"
    pad = "pad"


class Preset(StrEnum):
    paper = "paper"
    fallen_fruit = "fallen-fruit"


@app.command(
    epilog=opt.format_examples(
        "uavcv tile ortho.tif --size 128 -o tiles/ | uavcv detect -",
        "uavcv tile ortho.tif --labels plots.geojson --size 128 --overlap 32 --to yolo -o crowns/",
        "uavcv tile dataset --size 64 --empty 0.1 -o small/",
    )
)
def tile(
    inputs: opt.ImagesOrDataset,
    output: opt.OutputDirectory,
    size: Annotated[int, Option(min=8, max=16384, metavar="N", help="Tile size in pixels.")] = 512,
    overlap: Annotated[int, Option(min=0, metavar="N", help="Tile overlap in pixels.")] = 0,
    edge: Annotated[
        Edge | None,
        Option(help="Shift the last tile of a row inward, crop it or pad it. [default: shift]"),
    ] = None,
    min_visible: Annotated[
        float | None,
        Option(
            parser=parsers.parse_fraction,
            metavar="FRACTION",
            help="Drop clipped objects with a smaller visible fraction. [default: drop those below"
            " both 0.25 and 1024 px; none for masks]",
        ),
    ] = None,
    empty: Annotated[
        float,
        Option(
            parser=parsers.parse_fraction,
            metavar="FRACTION",
            help="Fraction of the tiles without objects to keep.",
        ),
    ] = 1.0,
    min_data: Annotated[
        float | None,
        Option(
            parser=parsers.parse_fraction,
            metavar="FRACTION",
            help="Skip tiles without objects that have a smaller fraction of valid pixels."
            " [default: only if all pixels are nodata]",
        ),
    ] = None,
    image_format: Annotated[
        opt.ImageFormat | None,
        Option("--format", help="Tile format. [default: tif for rasters, png for photos]"),
    ] = None,
    quality: opt.Quality = 95,
    compress: opt.Compress = False,
    preset: Annotated[Preset | None, Option(help="Use non-overlapping tiles: --edge pad.")] = None,
    seed: opt.Seed = 0,
    labels: opt.Labels = None,
    within: opt.LabeledArea = None,
    fully_labeled: opt.FullyLabeled = False,
    no_labels: opt.NoLabels = False,
    to: opt.ToFormat = None,
    *,
    reader: opt.Reader,
    root: opt.Root = None,
    force: opt.Force = False,
    every: opt.Every = None,
    jobs: opt.Jobs = None,
    cluster: opt.Cluster = None,
) -> None:
    """Split images of any size, and their labels, into tiles.

    Tiles keep every band, the bit depth and the georeference. With a dataset or --labels, the
    output is a dataset with the same splits. Each path is printed once its tile is written.
    """
    from uavcv.commands.shared import derived_output
    from uavcv.core.jobs import configure_executor
    from uavcv.datasets.tiling import SKIP_REASONS, TileConfig, Tiler, check_fully_labeled
    from uavcv.labels.filters import read_region

    jobs = configure_executor(cluster, jobs)
    request = derived_output.OutputRequest(
        inputs, str(output), reader, labels, no_labels, to, root, force, every, jobs
    )
    plan = request.create_plan()
    mode = (edge or (Edge.pad if preset else Edge.shift)).value
    suffix = image_format and f".{image_format}"
    config = TileConfig(
        size, overlap, mode, min_visible, min_data, empty, seed, suffix, quality, compress
    ).adapt_to_dataset(plan.dataset)
    if plan.dataset is not None and empty and not (within or fully_labeled):
        check_fully_labeled(plan.dataset)
    area = read_region(within) if within else None
    tiler = Tiler(config, plan.directory, plan.get_output_path, jobs, area)
    skipped = derived_output.write_results(plan, tiler.run(plan.jobs), " tiles")
    if messages := [f"{skipped[key]} {text}" for key, text in SKIP_REASONS.items() if skipped[key]]:
        console.log_message(f"skipped: {'; '.join(messages)}")
