"""`uavcv fuse`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands.shared import options as opt
from uavcv.commands.shared import parsers
from uavcv.core.errors import UsageError

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv detect ortho.tif -m model.onnx --conf 0.25 | uavcv fuse --table site.lct",
        "uavcv classify ortho.tif -m site.lct -o map.tif",
        "uavcv fuse trees.geojsonl --landcover map.tif -o fused.gpkg",
    )
)
def fuse(
    detections: Annotated[
        str,
        Argument(metavar="DETECTIONS", show_default=False, help="Object file. [default: stdin]"),
    ] = "-",
    table: Annotated[
        Path | None, Option(metavar="FILE", help="Classify each image with this color table.")
    ] = None,
    landcover: Annotated[
        Path | None,
        Option(metavar="OBJECTS", help="Output of classify, in any format, instead of --table."),
    ] = None,
    output: opt.ObjectFileOrDirectory = "-",
    conf: Annotated[
        float | None,
        Option(
            parser=parsers.parse_fraction,
            metavar="C",
            help="Minimum score to accept a detection without land cover support. [default: 0.45]",
        ),
    ] = None,
    min_overlap: Annotated[
        float,
        Option(
            parser=parsers.parse_fraction,
            metavar="FRACTION",
            help="Minimum fraction of an object that a land cover class must cover to apply to it.",
        ),
    ] = 0.3,
    min_reliability: Annotated[
        float | None,
        Option(
            parser=parsers.parse_fraction,
            metavar="R",
            help="Minimum reliability for a land cover class to relabel or add objects."
            " [default: 0.35]",
        ),
    ] = None,
    min_area: Annotated[
        float | None,
        Option(min=0, metavar="PIXELS", help="Minimum area of an added region. [default: 256]"),
    ] = None,
    adapt: Annotated[
        bool,
        Option(help="Let the more accurate input of each class override the default thresholds."),
    ] = True,
    preset: Annotated[
        opt.PaperPreset | None, Option(help="Classify as the YOLO-C3 paper does.")
    ] = None,
    *,
    reader: Annotated[opt.Reader, opt.READER_OPTIONS.exclude_options("split", "label_field")],
    bands: opt.Bands = None,
    white: opt.White = None,
    jobs: opt.Jobs = None,
) -> None:
    """Check detections against land cover, and add what the detector missed.

    Each image is written as soon as its records are complete. Every object has a source: both,
    detector or landcover. Run detect with a lower --conf than this command's, so that land cover
    can confirm low-score detections. For each class, the input that proves more accurate prevails.
    """
    from dataclasses import replace

    from uavcv.commands.shared import streams
    from uavcv.core.jobs import configure_threads
    from uavcv.core.runtime import configure_malloc

    configure_malloc()
    jobs = configure_threads(jobs)
    from uavcv.labels.dataset import merge_sample_parts
    from uavcv.labels.projection import iter_projected_samples, project_dataset
    from uavcv.landcover.fusion import FusionConfig, LandCoverFusion
    from uavcv.landcover.inference import InferenceConfig, LandCoverPredictor
    from uavcv.landcover.model import LandCoverModel
    from uavcv.landcover.sources import PrecomputedLandCover, PredictedLandCover

    if bool(table) == bool(landcover):
        raise UsageError("pass exactly one of --table and --landcover")
    streams.check_output(output, [detections, str(landcover)], allow_directory=True)
    fusion = LandCoverFusion(
        FusionConfig(conf, min_overlap, min_reliability, min_area, adapt), reader.images
    )
    samples = iter_projected_samples(
        merge_sample_parts(reader.read_parts(streams.open_objects(detections))),
        detections,
        reader.images,
    )
    is_live = not streams.get_input_path(detections).is_file()
    if table:
        # From a pipe, each image uses all cores, and the next one fills the time between its steps.
        settings = InferenceConfig(
            preset and preset.value, bands=parsers.parse_bands(bands), white=white
        )
        predictor = LandCoverPredictor(LandCoverModel.load(table), settings, jobs, is_live)
        get_landcover = PredictedLandCover(predictor, reader.images, reader.rename).get_sample
        jobs = min(jobs, 2) if is_live else jobs
    elif landcover:
        precomputed = PrecomputedLandCover(
            project_dataset(
                replace(reader, format=None, polygonize_masks=False).read_dataset(landcover),
                reader.images,
            )
        )
        get_landcover, samples = precomputed.get_sample, precomputed.append_missing_images(samples)
    fused = fusion.fuse_samples(samples, get_landcover, jobs, bool(table) and not is_live)
    streams.write_samples(fused, output)
