"""`uavcv colorspace`."""

from enum import StrEnum
from typing import Annotated

from typer import Option

from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app()


class Preset(StrEnum):
    paper = "paper"
    wildfire = "wildfire"


@app.command(
    epilog=opt.format_examples(
        "uavcv colorspace flight --to log --width 1024 -o log/",
        "uavcv colorspace dataset --to srgb,linear,log,xyz,lms,dlog -o spaces/",
        "uavcv colorspace ortho.tif --to xyz --float -o xyz.tif",
        "find flight -name '*.DNG' | uavcv colorspace - --to srgb --exposure auto -o bright/",
    )
)
def colorspace(
    inputs: opt.ImagesOrDataset,
    to: Annotated[
        str,
        Option(
            metavar="SPACES",
            help="Comma-separated color spaces: srgb, linear, log, xyz, lms, dlog.",
        ),
    ],
    output: opt.ImageOutput,
    width: Annotated[
        int | None, Option(min=1, max=10**6, metavar="N", help="Resize to a width of N pixels.")
    ] = None,
    short_edge: Annotated[
        int | None,
        Option(min=1, max=10**6, metavar="N", help="Resize the shorter side to N pixels."),
    ] = None,
    as_float: Annotated[
        bool, Option("--float", help="Write unscaled values as 32-bit floats.")
    ] = False,
    image_format: Annotated[
        opt.ImageFormat | None,
        Option("--format", help="File format for sRGB. [default: png; tif for rasters]"),
    ] = None,
    quality: opt.Quality = 95,
    compress: opt.Compress = False,
    exposure: opt.Exposure = None,
    ahd: opt.Ahd = False,
    preset: Annotated[
        Preset | None,
        Option(help="Use the paper's settings: --exposure auto, width up to 1024 px, sRGB as jpg."),
    ] = None,
    from_: opt.FromSpace = None,
    bands: opt.Bands = None,
    white: opt.White = None,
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
    """Develop camera RAW, or convert images, into color spaces.

    sRGB is 8-bit, and the other spaces are 16-bit TIFF. Multiple spaces are decoded once and
    written to OUT/SPACE/. Resizing is in linear light. RAW uses the camera's white balance, a fixed
    exposure and its DNG corrections. Metadata, nodata and labels are carried over.
    """
    from uavcv.commands.shared import derived_output, transform_output
    from uavcv.core.jobs import configure_executor
    from uavcv.enhance.color import PAPER_WIDTH_PX, ColorSpaceConversion
    from uavcv.imagery.color_spaces import parse_color_space

    if width and short_edge:
        raise UsageError("pass --width or --short-edge, not both")
    spaces = tuple(dict.fromkeys(parse_color_space(name).name for name in to.split(",")))
    reader, source = transform_output.parse_source_options(
        reader, from_, bands, white, exposure or (preset and "auto"), ahd
    )
    uses_paper_width = bool(preset) and not (width or short_edge)
    suffix = transform_output.select_suffix(output, image_format) or (
        ".jpg" if preset and "srgb" in spaces and not as_float else None
    )
    width = PAPER_WIDTH_PX if uses_paper_width else width
    conversion = ColorSpaceConversion(
        spaces, source, width, short_edge, uses_paper_width, as_float, suffix, quality, compress
    )
    parts = [f"{name}/" for name in spaces] if len(spaces) > 1 else [""]
    jobs = configure_executor(cluster, jobs)
    request = derived_output.OutputRequest(
        inputs, output, reader, labels, no_labels, labels_to, root, force, every, jobs
    )
    transform_output.run_transform(conversion, request, parts, prefer_raw=True)
