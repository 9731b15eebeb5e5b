"""`uavcv info`."""

from collections.abc import Sequence
from typing import Any

from uavcv.commands.shared import console
from uavcv.commands.shared import options as opt

app = opt.create_app()
_HEADER = ("image", "size", "depth", "bands", "color", "CRS", "resolution", "location", "camera")
_MAX_BAND_LIST_LENGTH = 60


@app.command(epilog=opt.format_examples("uavcv info ortho.tif photos", "uavcv info photos --json"))
def info(
    image_paths: opt.ImagePaths,
    as_json: opt.AsJson = False,
    every: opt.Every = None,
    jobs: opt.Jobs = None,
) -> None:
    """Show the size, bit depth, bands, location and camera of images.

    With --json, each image is one line. Only the start and the end of each file are read.
    """
    from uavcv.commands.shared import streams
    from uavcv.core.jobs import configure_threads, map_ordered
    from uavcv.imagery.info import describe_image

    rows = []
    names = (source.name for source in streams.find_image_sources(image_paths, every=every))
    for properties in map_ordered(describe_image, names, configure_threads(jobs)):
        if "error" in properties:
            console.report_error(properties["error"])
        elif as_json:
            console.print_json(properties)
        else:
            rows.append(_format_row(properties))
    if rows:
        nonempty_columns = [
            column for column in zip(_HEADER, *rows, strict=True) if any(column[1:])
        ]
        header, *cells = zip(*nonempty_columns, strict=True)
        console.print_table(header, cells, is_numeric=False)


def _format_bands(names: Sequence[str], wavelengths_nm: Sequence[float | None] | None) -> str:
    if len(text := ",".join(names)) <= _MAX_BAND_LIST_LENGTH:
        return text
    known_nm = list(filter(None, wavelengths_nm or ()))
    span = f", {min(known_nm):.0f} to {max(known_nm):.0f} nm" if known_nm else ""
    return f"{len(names)} bands{span}"


def _format_row(properties: dict[str, Any]) -> list[str]:
    camera = properties["camera"] or {}
    pose_templates = {
        "height_m": "{:g} m up",
        "yaw": "yaw {:g}",
        "pitch": "pitch {:g}",
        "roll": "roll {:g}",
    }
    return [
        properties["image"],
        f"{properties['width']} x {properties['height']}",
        properties["dtype"],
        _format_bands(properties["band_names"], properties["wavelengths_nm"]),
        " + ".join(filter(None, (properties["color_space"], *properties["steps"]))),
        properties["crs"] or "",
        f"{properties['gsd_m'] * 100:.3g} cm" if properties["gsd_m"] else "",
        ""
        if properties["latitude"] is None
        else "{latitude:.6f}, {longitude:.6f}".format(**properties),
        ", ".join(
            template.format(camera[key])
            for key, template in ({"model": "{}"} | pose_templates).items()
            if camera.get(key) is not None
        ),
    ]
