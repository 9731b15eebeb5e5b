"""`uavcv measure`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import options as opt
from uavcv.commands.shared import parsers
from uavcv.core.errors import UsageError

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv detect ortho.tif | uavcv measure --dsm dsm.tif -o heights.gpkg",
        "uavcv measure plots.geojson --raster nir=multispectral.tif#4 -o plots.csv",
    )
)
def measure(
    objects: opt.ObjectSource = "-",
    output: opt.ObjectFile = "-",
    raster: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=FILE",
            help="Add NAME_mean, NAME_min, NAME_max and NAME_std. FILE#N selects band N."
            " May be repeated.",
        ),
    ] = None,
    dsm: Annotated[
        Path | None, Option(metavar="FILE", help="Surface model; adds height_m.")
    ] = None,
    dtm: Annotated[
        Path | None,
        Option(metavar="FILE", help="Terrain model. [default: the ground around each object]"),
    ] = None,
    *,
    reader: opt.Reader,
) -> None:
    """Add raster statistics and heights to objects or zones.

    Rasters may have any CRS and resolution. Each pixel counts by the fraction that the object
    covers. An object over nodata gets null, and a raster that covers no object is an error.
    """
    from uavcv.analysis.measurement import Measurer
    from uavcv.commands.shared import streams
    from uavcv.core.runtime import configure_malloc

    paths = {name: Path(path) for name, path in parsers.parse_pairs("--raster", raster).items()}
    if len(paths) < len(raster or ()):
        raise UsageError("--raster: each NAME may appear once")
    streams.check_output(output, [objects])
    streams.protect_labels(Path(output), reader, objects)
    configure_malloc()
    measurer = Measurer.from_paths(paths, dsm, dtm)
    streams.write_samples(measurer.run(reader.read_parts(streams.open_objects(objects))), output)
