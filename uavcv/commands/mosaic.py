"""`uavcv mosaic`."""

from typing import Annotated

from typer import Option

from uavcv.commands.shared import analysis, console, parsers, pose_options
from uavcv.commands.shared import options as opt

app = opt.create_app()


@app.command(epilog=opt.format_examples("uavcv mosaic flown --gsd 0.1 -o map.tif"))
def mosaic(
    images: opt.ImagePaths,
    output: analysis.GeotiffFile,
    gsd: Annotated[
        float | None,
        Option(
            parser=parsers.parse_positive,
            metavar="METERS",
            help="Pixel size. [default: that of the photos, up to 8192 pixels on a side]",
        ),
    ] = None,
    register: Annotated[
        bool, Option(help="Correct the photos' recorded poses by feature matching first.")
    ] = True,
    every: opt.Every = None,
    *,
    locator: pose_options.Locator,
    jobs: opt.Jobs = None,
) -> None:
    """Write a quick mosaic of a flight's photos, as a GeoTIFF in UTM.

    Each pixel comes from the photo whose center is nearest, projected onto a plane. This is not a
    true orthophoto: tall objects lean, and may be cut or doubled at the seams. Count objects in the
    photos, with locate and dedupe.
    """
    from uavcv.commands.shared import streams
    from uavcv.core.jobs import configure_threads
    from uavcv.core.output import check_format, write_atomically
    from uavcv.imagery.encoders import TIFF_SUFFIXES
    from uavcv.render.photo_mosaic import PhotoMosaic

    check_format(output, TIFF_SUFFIXES)
    jobs = configure_threads(jobs)
    names = (source.name for source in streams.find_image_sources(images, None, str(output), every))
    with (
        write_atomically(output, lambda: not console.state.failed) as path,
        console.show_progress(" steps") as advance,
    ):
        arguments = (locator, register, jobs, console.report_repeated_error, advance)
        PhotoMosaic.from_photos(names, *arguments).save(path, gsd, jobs, advance)
    if console.state.failed:
        console.log_message(f"the incomplete mosaic is in {output}.partial")
    else:
        console.print_path(output)
