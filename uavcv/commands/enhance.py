"""`uavcv enhance`."""

from typing import Annotated

from typer import Option

from uavcv.commands.shared import options as opt
from uavcv.commands.shared import parsers

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv enhance photos --steps clahe,wb -o enhanced/",
        "uavcv enhance ortho.tif --steps clahe --clip 2 -o contrast.tif",
        "uavcv enhance dataset --steps esrgan,wb --weights upscaler.pth -o large/",
    )
)
def enhance(
    inputs: opt.ImagesOrDataset,
    steps: Annotated[
        str,
        Option(metavar="LIST", help="Comma-separated steps, applied in order: esrgan, clahe, wb."),
    ],
    output: opt.ImageOutput,
    weights: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="Weights for esrgan: x4plus, esrgan or general, which are downloaded on first use;"
            " or a .pth or .safetensors file. [default: x4plus]",
        ),
    ] = None,
    clip: Annotated[
        float, Option(parser=parsers.parse_positive, metavar="N", help="CLAHE clip limit.")
    ] = 3.0,
    grid: Annotated[int, Option(min=1, max=32, metavar="N", help="CLAHE grid cells per side.")] = 8,
    strength: Annotated[
        float, Option(parser=parsers.parse_positive, metavar="N", help="White balance multiplier.")
    ] = 1.2,
    preset: Annotated[
        opt.PaperPreset | None, Option(help="Use the paper's --weights esrgan.")
    ] = None,
    image_format: Annotated[
        opt.ImageFormat | None,
        Option("--format", help="Output image format. [default: the input format]"),
    ] = None,
    quality: opt.Quality = 95,
    compress: opt.Compress = False,
    exposure: opt.Exposure = None,
    ahd: opt.Ahd = False,
    from_: opt.FromSpace = None,
    bands: opt.Bands = None,
    white: opt.White = None,
    device: opt.DeviceOption = opt.Device.auto,
    precision: opt.PrecisionOption = opt.Precision.auto,
    labels: opt.Labels = None,
    no_labels: opt.NoLabels = False,
    labels_to: opt.LabelsTo = None,
    *,
    reader: Annotated[opt.Reader, opt.READER_OPTIONS.exclude_options("format_")],
    root: opt.Root = None,
    force: opt.Force = False,
    every: opt.Every = None,
    jobs: opt.Jobs = None,
    cluster: opt.Cluster = None,
) -> None:
    """Apply ESRGAN super-resolution, CLAHE and white balance to images.

    The steps preserve bit depth and process rasters of any size without seams, using statistics
    from all valid pixels. Metadata, nodata and labels are carried over. A step that was already
    applied to an image is skipped.
    """
    from uavcv.commands.shared import derived_output, transform_output
    from uavcv.core.jobs import configure_executor
    from uavcv.enhance.pipeline import ESRGAN, EnhancementPipeline, ToneCorrection

    jobs = configure_executor(cluster, jobs)
    selected_steps, upscaler = parsers.parse_steps(steps, weights), None
    reader, source = transform_output.parse_source_options(
        reader, from_, bands, white, exposure, ahd
    )
    suffix = transform_output.select_suffix(output, image_format)
    if ESRGAN in selected_steps:
        from uavcv.models.upscaler import (
            DEFAULT_UPSCALER,
            PAPER_UPSCALER,
            Upscaler,
            UpscalerWeights,
        )

        network = UpscalerWeights.open(weights or (PAPER_UPSCALER if preset else DEFAULT_UPSCALER))
        upscaler = Upscaler(network, device.value, jobs, precision.forces_float32)
    enhancement = EnhancementPipeline(
        selected_steps,
        source,
        ToneCorrection(clip, grid, strength),
        upscaler,
        suffix,
        quality,
        compress,
    )
    request = derived_output.OutputRequest(
        inputs, output, reader, labels, no_labels, labels_to, root, force, every, jobs
    )
    transform_output.run_transform(enhancement, request)
