"""`uavcv fetch`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        'uavcv fetch --at 37.5021,15.0873 --zoom 21 --source "$TILES" -o grove.tif',
        'uavcv fetch --bbox 15.087,37.502,15.088,37.503 --zoom 18 --source "$TILES" -o area.tif',
        'echo 37.5021,15.0873 | uavcv fetch --at - --size 512 --source "$TILES" -o sites/',
    )
)
def fetch(
    source: Annotated[
        str,
        Option(
            metavar="URL",
            envvar="UAVCV_SOURCE",
            help="Tile URL template, such as https://HOST/{z}/{x}/{y}.jpg. Also supports {-y}, {q}"
            " and {s}.",
        ),
    ],
    output: Annotated[
        str,
        Option(
            "--output", "-o", metavar="OUT", help="Output DIRECTORY/, or a .tif for one location."
        ),
    ],
    at: Annotated[
        list[str] | None,
        Option(
            metavar="LAT,LON",
            help="Image center. May be repeated; - reads one per line from stdin.",
        ),
    ] = None,
    bbox: Annotated[
        str | None,
        Option(metavar="W,S,E,N", help="Bounding box in degrees: west, south, east, north."),
    ] = None,
    zoom: Annotated[int, Option(min=0, max=26, metavar="Z", help="Zoom level.")] = 21,
    size: Annotated[int, Option(min=1, metavar="N", help="Image size in pixels for --at.")] = 1024,
    attribution: Annotated[
        str | None, Option(metavar="TEXT", help="Attribution to store. [default: the host name]")
    ] = None,
    rate: Annotated[
        float,
        Option(parser=parsers.parse_positive, metavar="N", help="Maximum requests per second."),
    ] = 10.0,
    retries: Annotated[int, Option(min=0, max=20, metavar="N", help="Retries per tile.")] = 4,
    max_tiles: Annotated[int, Option(min=1, metavar="N", help="Maximum tiles per image.")] = 10_000,
    refresh: Annotated[bool, Option("--refresh", help="Request cached tiles again.")] = False,
    preset: Annotated[
        opt.PaperPreset | None, Option(help="Use the paper's settings, which are the defaults.")
    ] = None,
    force: opt.Force = False,
) -> None:
    """Fetch georeferenced imagery from an XYZ tile service.

    No service is built in: use one whose terms allow downloading. Tiles are cached for 30 days and
    mosaicked without resampling into a GeoTIFF that stores the attribution.
    """
    from uavcv.commands.shared import streams
    from uavcv.core.output import check_format, write_atomically
    from uavcv.core.output_directory import OutputDirectory
    from uavcv.fetch.client import TileClient
    from uavcv.fetch.coordinates import parse_areas
    from uavcv.fetch.mosaic import MosaicFetcher

    areas = parse_areas(at or [], size, bbox, lambda: sys.stdin.buffer.read())
    directory = (
        OutputDirectory(Path(output), force)
        if streams.is_directory(output) or not Path(output).suffix
        else None
    )
    if not (at or bbox) or (not directory and len(areas) != 1):
        raise UsageError("pass one --at or --bbox for a file, or any number for a DIRECTORY/")
    if not directory:
        check_format(Path(output), (".tif", ".tiff"))
    client = TileClient(source, rate, retries, refresh)
    fetcher = MosaicFetcher(client, zoom, attribution or f"Imagery from {client.host}", max_tiles)
    console.log_message(f"fetching from {client.host}; credit: {fetcher.attribution}")
    with console.show_progress(" tiles") as on_progress:
        if directory:
            for path in fetcher.write_directory(
                areas, directory, console.report_error, on_progress
            ):
                console.print_path(path)
        else:
            with write_atomically(Path(output)) as temporary_path:
                fetcher.save_mosaic(areas[0], temporary_path, on_progress)
            console.print_path(Path(output))
