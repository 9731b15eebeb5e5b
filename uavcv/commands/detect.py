"""`uavcv detect`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import options as opt
from uavcv.commands.shared import parsers
from uavcv.commands.shared.live_input import LiveOptions
from uavcv.core.errors import UsageError

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv detect ortho.tif -o trees.geojson",
        "uavcv detect photos -m model.onnx --conf 0.4 -o found/",
        "find photos -name '*.jpg' | uavcv detect - --picture-gsd 0.05 > trees.geojsonl",
    )
)
def detect(
    image_paths: opt.ImagePaths,
    output: opt.ObjectFileOrDirectory = "-",
    model: Annotated[
        Path | None,
        Option(
            "--model",
            "-m",
            metavar="NAME|FILE",
            help="A bundled model, an .onnx or .pt file, or an exported directory."
            " [default: tree-crowns]",
        ),
    ] = None,
    classes: Annotated[
        str | None,
        Option(
            metavar="A,B|FILE",
            help="The model's class names in index order, or a file with one on each line."
            " [default: the model's]",
        ),
    ] = None,
    conf: Annotated[
        float | None,
        Option(
            parser=parsers.parse_fraction,
            metavar="C",
            help="Minimum confidence score. [default: the model's]",
        ),
    ] = None,
    iou: Annotated[
        float | None,
        Option(
            parser=parsers.parse_fraction,
            metavar="T",
            help="Apply Ultralytics-style non-maximum suppression at this IoU threshold.",
        ),
    ] = None,
    tile: Annotated[
        int | None,
        Option(
            min=32,
            max=8192,
            metavar="N",
            help="Maximum window size in pixels. It does not rescale the image.",
        ),
    ] = None,
    overlap: Annotated[
        int | None, Option(min=8, metavar="N", help="Minimum overlap between windows, in pixels.")
    ] = None,
    gsd: opt.RunGsd = None,
    image_gsd: opt.ImageGsd = None,
    whole: Annotated[
        bool, Option("--whole", help="Resize each image to the model's input, as Ultralytics does.")
    ] = False,
    bands: opt.Bands = None,
    white: opt.White = None,
    device: opt.DeviceOption = opt.Device.auto,
    precision: opt.PrecisionOption = opt.Precision.auto,
    root: opt.Root = None,
    force: opt.Force = False,
    every: opt.Every = None,
    *,
    live: LiveOptions,
    jobs: opt.Jobs = None,
    cluster: opt.Cluster = None,
) -> None:
    """Detect objects, as boxes or polygons, in photos and rasters of any size.

    Each image is resampled to the model's ground resolution and processed in windows. Empty windows
    are skipped, objects on window boundaries are merged, and the object count is not limited.

    An rtsp:// or udp:// URL is a live stream: the newest frame is processed, others are skipped,
    and a lost connection is restored. Credentials in the URL are never written.
    """
    from uavcv.commands.shared import image_batches, streams
    from uavcv.core.jobs import configure_executor
    from uavcv.detect.detector import Detector, Settings
    from uavcv.models.loading import BUNDLED_MODEL_PATH
    from uavcv.models.network import Network

    if whole and (gsd or image_gsd):
        raise UsageError(
            "--whole: resizes each image to the model's input, so it takes no resolution"
        )
    url = live.select_url(image_paths, output)
    if not streams.is_directory(output):
        streams.check_output(output, image_paths)
    settings = Settings(
        conf=conf,
        iou=iou,
        tile_px=tile,
        overlap_px=overlap,
        gsd_m=parsers.parse_gsd(gsd),
        image_gsd_m=image_gsd,
        whole=whole,
        bands=parsers.parse_bands(bands),
        white=white,
    )
    jobs = configure_executor(cluster, jobs)
    network = Network.open(
        model or BUNDLED_MODEL_PATH,
        device.value,
        jobs,
        precision.forces_float32,
        parsers.parse_class_names(classes),
    )
    detector = Detector(network, settings, jobs)
    if url:
        return live.run(url, detector, every, output)
    sources = streams.find_image_sources(image_paths, root, output, every)
    is_live = "-" in image_paths
    with image_batches.track_window_progress(sources, is_live) as (sources, on_progress):
        predict = partial(detector.run_images, on_progress=on_progress)
        if streams.is_directory(output):
            parameters = (network.model.digest, settings, precision)
            image_batches.write_streams(sources, predict, output, parameters, force)
        else:
            streams.write_samples(predict(source.name for source in sources), output)
