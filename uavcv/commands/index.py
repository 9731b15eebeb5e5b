"""`uavcv index`."""

import re
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands.shared import analysis, console, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError

app = opt.create_app()


class Index(StrEnum):
    ndvi = "ndvi"
    ndre = "ndre"
    gndvi = "gndvi"
    savi = "savi"
    exg = "exg"
    vari = "vari"
    gli = "gli"


@app.command(
    epilog=opt.format_examples(
        "uavcv index multispectral.tif --index ndvi --bands red=3,nir=4 -o ndvi.tif",
        "uavcv index ortho.tif --index vari -o vari.tif",
    )
)
def index(
    raster: Annotated[Path, Argument(metavar="RASTER", help="An orthomosaic or a photo.")],
    output: analysis.GeotiffFile,
    name: Annotated[
        Index,
        Option("--index", case_sensitive=False, help="The index. exg, vari and gli need only RGB."),
    ] = Index.ndvi,
    bands: Annotated[
        str | None,
        Option(
            metavar="NAME=N,...",
            help="Numbers, from 1, of the bands blue, green, red, rededge and nir."
            " [default: by description or wavelength]",
        ),
    ] = None,
    white: opt.White = None,
    jobs: opt.Jobs = None,
) -> None:
    """Compute a vegetation index, as a float32 Cloud Optimized GeoTIFF.

    Each band's scale and offset are applied. Nodata in any band, and division by zero, give NaN.
    savi needs reflectance from 0 to 1, or --white.
    """
    from uavcv.core.jobs import configure_threads
    from uavcv.core.output import check_format, write_atomically
    from uavcv.imagery.encoders import TIFF_SUFFIXES
    from uavcv.imagery.indices import VegetationIndex

    check_format(output, TIFF_SUFFIXES)
    source = VegetationIndex.from_file(raster, name.value, _parse_band_numbers(bands), white)
    with write_atomically(output) as path, console.show_progress(" windows") as advance:
        source.save(path, configure_threads(jobs), partial(advance, ""))
    console.print_path(output)


def _parse_band_numbers(text: str | None) -> dict[str, int]:
    """Parse NAME=N pairs, or three numbers for red, green and blue, as in other commands."""
    if text and re.fullmatch(r"\d+,\d+,\d+", text):
        return dict(zip(("red", "green", "blue"), parsers.parse_bands(text) or (), strict=True))
    pairs = [pair.partition("=")[::2] for pair in text.lower().split(",")] if text else []
    if not all(number.strip().isdecimal() and int(number) for _, number in pairs):
        raise UsageError(f"--bands {text}: expected names and numbers, such as red=3,nir=4")
    return {re.sub(r"[\W_]", "", name): int(number) for name, number in pairs}
