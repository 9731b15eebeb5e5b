"""`uavcv classify`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands.shared import gis_options, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app()


class RasterFormat(StrEnum):
    png = "png"
    tif = "tif"


@app.command(
    epilog=opt.format_examples(
        "uavcv classify ortho.tif -m site.lct -o map.tif",
        "uavcv classify photos -m site.lct --preset paper -o maps/",
        "uavcv classify ortho.tif -m site.lct | uavcv filter --min-area 2m2 -o regions.gpkg",
        "uavcv classify photos -m species.clf -o species.csv",
        "uavcv detect ortho.tif -m model.onnx | uavcv classify --objects - -m species.clf",
    )
)
def classify(
    model: Annotated[
        Path,
        Option("--model", "-m", metavar="FILE", help="An .lct color table or a .clf classifier."),
    ],
    image_paths: Annotated[
        list[str] | None,
        Argument(
            metavar="IMAGES...",
            help="Image files, directories, or - for paths on stdin, one per line.",
        ),
    ] = None,
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            show_default=False,
            help="For class rasters: .tif, .png or DIRECTORY/. For objects: .geojsonl,"
            f" {gis_options.FORMATS}. [default: stdout]",
        ),
    ] = "-",
    raster_format: Annotated[
        RasterFormat | None,
        Option(
            "--format", help="Raster format in a directory. [default: png for photos, else tif]"
        ),
    ] = None,
    objects: Annotated[
        str | None,
        Option(metavar="FILE", help="Classifier only: relabel these objects; - reads stdin."),
    ] = None,
    tile: Annotated[
        int | None,
        Option(
            "--tile",
            "--window",
            min=8,
            metavar="N",
            help="Classifier only: classify windows of N x N pixels.",
        ),
    ] = None,
    whole: Annotated[
        bool, Option("--whole", help="Classifier only: one record per image, even an orthomosaic.")
    ] = False,
    preset: Annotated[
        opt.PaperPreset | None, Option(help="Use all steps of the YOLO-C3 paper.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override the paper's parameters: votes=3,9,25, majority=0.5, denoise=75,"
            " noise=0.333, closing=25, rings=2 and closed=0.667.",
        ),
    ] = None,
    gsd: opt.RunGsd = None,
    image_gsd: opt.ImageGsd = None,
    bands: opt.Bands = None,
    white: opt.White = None,
    images: opt.ImageDirectory = None,
    device: opt.DeviceOption = opt.Device.auto,
    precision: opt.PrecisionOption = opt.Precision.auto,
    as_json: Annotated[
        bool, Option("--json", help="Print each raster's path and class areas as JSON.")
    ] = False,
    root: opt.Root = None,
    force: opt.Force = False,
    every: opt.Every = None,
    jobs: opt.Jobs = None,
    cluster: opt.Cluster = None,
) -> None:
    """Map land cover with a color table, or label images and objects with a classifier.

    A table outputs each region as a polygon, scored by the reliability of its class. A classifier
    outputs one record per image, window or object, scored by its probability. Class rasters are
    paletted and keep the georeference. The masks of an input dataset are skipped.
    """
    from uavcv.core.jobs import configure_executor
    from uavcv.core.runtime import configure_malloc

    jobs = configure_executor(cluster, jobs)
    from uavcv.commands.shared import predictors, streams
    from uavcv.core.output import get_format_suffix
    from uavcv.landcover.preprocess import exclude_masks

    is_table, image_paths = get_format_suffix(model) != ".clf", image_paths or []
    table_options = {"--preset": preset, "--set": settings, "--gsd": gsd}
    classifier_options = {"--objects": objects, "--tile": tile, "--whole": whole}
    for flag, value in (classifier_options if is_table else table_options).items():
        if value:
            raise UsageError(f"{flag}: is for {'.clf' if is_table else '.lct'} models, not {model}")
    if bool(image_paths) == bool(objects) or sum(map(bool, classifier_options.values())) > 1:
        raise UsageError("pass either images, with at most one of --tile and --whole, or --objects")
    target = predictors.OutputTarget(
        output, raster_format and f".{raster_format}", model, force, as_json
    )
    target.validate([*image_paths, str(objects)], objects_only=bool(objects))
    sources = exclude_masks(
        streams.find_image_sources(image_paths, root, output, every), image_paths
    )
    configure_malloc()
    input_options = predictors.InputOptions(parsers.parse_bands(bands), white, image_gsd, jobs)
    if is_table:
        predictors.run_color_table(
            sources, image_paths, target, input_options, preset, settings, gsd
        )
    else:
        runtime_options = device.value, precision.forces_float32
        predictors.run_classifier(
            sources, objects, images, target, input_options, whole, tile, *runtime_options
        )
