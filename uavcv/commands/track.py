"""`uavcv track`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv detect flown.mp4 -m model.onnx --every 3f | uavcv track -o tracks.geojsonl",
    )
)
def track(
    objects: opt.ObjectSource = "-",
    output: opt.ObjectFile = "-",
    max_age: Annotated[
        str | None,
        Option(
            metavar="3s|30f",
            help="How long an undetected track lasts, in seconds or processed frames."
            " [default: the longer of 3s and 30f]",
        ),
    ] = None,
    min_hits: Annotated[
        int, Option(min=1, metavar="N", help="Drop a track's detections until it has N of them.")
    ] = 1,
    sort: Annotated[
        bool, Option("--sort", help="Read a stream whole and sort its frames, as for a dataset.")
    ] = False,
    *,
    reader: Annotated[opt.Reader, opt.READER_OPTIONS.exclude_options("legend")],
) -> None:
    """Follow objects through a video or an image sequence, and count each once.

    Each object gets a track_id, frame by frame as the input arrives. The frames are read to
    compensate for camera motion. A sequence is a video, or the consecutive images of one directory.
    The number of distinct objects in each class is printed on stderr.
    """
    from uavcv.commands.shared import streams
    from uavcv.core.jobs import configure_threads

    configure_threads(1)  # Thumbnails are too small for OpenCV's threads.
    from uavcv.imagery.files import FrameInterval
    from uavcv.labels.sequences import order_frames
    from uavcv.tracking.pipeline import TrackingJob

    streams.check_output(output, [objects])
    streams.protect_labels(Path(output), reader, objects)
    age_limit = parsers.parse_frame_step(max_age, "--max-age")
    job = TrackingJob(reader.images, age_limit and FrameInterval(*age_limit), min_hits)
    source = streams.open_objects(objects)
    with console.show_progress(" frames") as on_progress:
        frames = order_frames(reader.read_parts(source), source, sort)
        streams.write_samples(job.run(frames, on_progress), output)
    for label, count in (+job.counter.counts).most_common() or [("objects", 0)]:
        singleton_count = min_hits == 1 and job.counter.count_singletons(label)
        suffix = f" ({singleton_count} in only one frame)" if singleton_count else ""
        console.log_message(f"{label}: {count}{suffix}")
