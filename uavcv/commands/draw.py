"""`uavcv draw`."""

from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import options as opt
from uavcv.commands.shared import parsers

app = opt.create_app()
_VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv")


class OverlayFormat(StrEnum):
    png = "png"
    jpg = "jpg"
    webp = "webp"
    tif = "tif"


@app.command(
    epilog=opt.format_examples(
        "uavcv detect ortho.tif | uavcv draw --truth ortho.xml -o overlay.png",
        "uavcv draw dataset --split val -o drawn/",
        "uavcv draw trees.geojsonl --centers -o centers.png",
        "uavcv draw plots.geojson --images ortho.tif -o plots.tif",
        "uavcv detect flown.mp4 -m model.onnx --every 1f | uavcv track | uavcv draw -o ids.mp4",
    )
)
def draw(
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Output DIRECTORY/, image (.png, .jpg, .webp, .tif) or video (.mp4, .mov, .mkv).",
        ),
    ],
    objects: opt.ObjectSource = "-",
    truth: Annotated[
        Path | None, Option(metavar="DATASET", help="Ground truth to draw as well, in cyan.")
    ] = None,
    side_by_side: Annotated[
        bool | None,
        Option(help="Draw the ground truth in a separate panel. [default: only for land cover]"),
    ] = None,
    captions: Annotated[
        bool | None,
        Option(help="Draw every class name and score, or no text. [default: where they fit]"),
    ] = None,
    line_width: Annotated[
        int | None,
        Option(
            min=1,
            max=100,
            metavar="N",
            help="Line width in pixels. [default: by the sizes of the image and its objects]",
        ),
    ] = None,
    centers: Annotated[
        bool | None,
        Option(help="Draw a dot at each object's center. [default: for many tiny objects]"),
    ] = None,
    max_size: Annotated[
        int | None,
        Option(
            min=16, metavar="N", help="Maximum side in pixels. [default: 8192; unlimited for .tif]"
        ),
    ] = None,
    to: Annotated[
        OverlayFormat | None,
        Option(help="Image format in a directory. [default: jpg for JPEGs, else png]"),
    ] = None,
    fps: Annotated[
        float | None,
        Option(
            parser=parsers.parse_positive,
            metavar="N",
            help="Frame rate of an image sequence. [default: that of seqinfo.ini, or 10]",
        ),
    ] = None,
    trail: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Duration of each track's trail in a video.")
    ] = 3,
    *,
    reader: opt.Reader,
    bands: opt.Bands = None,
    white: opt.White = None,
    root: opt.Root = None,
    force: opt.Force = False,
    jobs: opt.Jobs = None,
) -> None:
    """Draw objects or land cover on their images.

    Each path is printed once its file is written. A .tif keeps the georeference.
    A video is H.264, and shows each input frame at its time, with track ids and trails.
    --split and --rename apply to both the objects and the ground truth.
    """
    from uavcv.commands.shared import image_batches, streams
    from uavcv.core.jobs import configure_threads
    from uavcv.core.output import check_format
    from uavcv.labels.sequences import order_frames
    from uavcv.render.draw import DrawJob, read_for_drawing
    from uavcv.render.overlay_writer import SUFFIXES, OverlayWriter

    jobs = configure_threads(jobs)
    suffix = streams.is_directory(output) or check_format(Path(output), SUFFIXES + _VIDEO_SUFFIXES)
    source = streams.open_objects(objects)
    parts, ground_truth = read_for_drawing(replace(reader, polygonize_masks=False), source, truth)
    renderer = DrawJob(
        OverlayWriter(max_size, parsers.parse_bands(bands), white),
        reader.images,
        ground_truth,
        captions,
        side_by_side,
        line_width,
        centers,
    )
    parts = order_frames(parts, source) if suffix in _VIDEO_SUFFIXES else parts
    samples = renderer.iter_samples(parts, "stdin" if objects == "-" else objects)
    if suffix in _VIDEO_SUFFIXES:
        from uavcv.commands.shared.video_output import write_video
        from uavcv.render.video import VideoDrawJob

        write_video(VideoDrawJob(renderer, fps, trail, jobs), samples, Path(output))
    elif streams.is_directory(output):
        base = root or next((p for p in (reader.images, Path(objects)) if p and p.is_dir()), Path())
        write_file = partial(renderer.draw_to_directory, base=base, suffix=to and f".{to}")
        image_batches.write_per_image(samples, write_file, output, force, jobs)
    else:
        image_batches.write_single_image(
            samples, partial(renderer.draw_to_file, target=Path(output)), output
        )
