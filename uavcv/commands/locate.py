"""`uavcv locate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from uavcv.commands.shared import console, pose_options
from uavcv.commands.shared import options as opt

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv detect flown -m model.onnx | uavcv locate -o placed.gpkg",
        "uavcv detect flown.mp4 -m model.onnx --every 2 | uavcv locate --pitch -90 --yaw course",
    )
)
def locate(
    objects: opt.ObjectSource = "-",
    output: opt.ObjectFileOrDirectory = "-",
    *,
    locator: pose_options.Locator,
    reader: Annotated[opt.Reader, opt.READER_OPTIONS.exclude_options("legend", "label_field")],
) -> None:
    """Geolocate the objects in photos and video frames.

    Position, rotation and lens come from each photo's metadata, unless --poses or other options
    override them. A yaw that overlapping photos contradict is corrected. Each object gets a
    geometry, an area and error_m. An object that cannot be located is kept, with a null geometry
    and the reason in unplaced. Objects from georeferenced rasters pass through.
    """
    from uavcv.commands.shared import streams
    from uavcv.core.runtime import configure_malloc

    configure_malloc()
    streams.check_output(output, [objects], allow_directory=True)
    locator = replace(locator, image_directory=reader.images)
    streams.protect_labels(Path(output), reader, objects)
    parts = reader.read_parts(streams.open_objects(objects))
    is_incremental = output == "-" or streams.is_directory(output)
    is_live = is_incremental and not streams.get_input_path(objects).is_file()
    streams.write_samples(locator.run(parts, console.report_repeated_error, is_live), output)
