"""The options `--crs` and `--centroids`, which every command that writes GIS files gains."""

from annotationlib import Format
from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from uavcv.commands.shared import console
from uavcv.core.errors import UsageError
from uavcv.core.output import get_format_suffix

if TYPE_CHECKING:
    from uavcv.labels.output_geometry import OutputGeometry

FORMATS = ".geojson, .gpkg, .shp, .fgb, .parquet, .csv or .kml"


def _set_crs(crs: str | None) -> None:
    console.state.crs = crs


def _set_centroids(is_enabled: bool) -> None:
    console.state.centroids = is_enabled


_Crs = Annotated[
    str | None,
    Option(
        "--crs",
        metavar="CRS",
        callback=_set_crs,
        help="CRS of the output file, such as EPSG:32617, or utm for the local zone."
        " [default: WGS 84]",
    ),
]
_Centroids = Annotated[
    bool, Option("--centroids", callback=_set_centroids, help="Write points instead of polygons.")
]


def list_options(command: Callable[..., Any]) -> list[Parameter]:
    """Return the options to add to `command`: none, unless its `-o` offers a GeoPackage."""
    parameters = signature(command, annotation_format=Format.FORWARDREF).parameters
    output = parameters.get("output") or parameters.get("outputs")
    option = getattr(output and output.annotation, "__metadata__", [None])[-1]
    if ".gpkg" not in (getattr(option, "help", None) or ""):
        return []
    return [
        Parameter("crs", Parameter.KEYWORD_ONLY, default=None, annotation=_Crs),
        Parameter("centroids", Parameter.KEYWORD_ONLY, default=False, annotation=_Centroids),
    ]


def validate_outputs(values: dict[str, Any]) -> None:
    """Reject the options before any work starts, if an output in `values` cannot apply them."""
    if console.state.crs or console.state.centroids:
        for output in values.get("outputs") or [values.get("output") or "-"]:
            get_output_geometry(str(output))


def get_output_geometry(output: str) -> OutputGeometry:
    from uavcv.labels import write
    from uavcv.labels.output_geometry import OutputGeometry

    crs, centroids = console.state.crs, console.state.centroids
    suffix = "" if write.is_directory(output) else get_format_suffix(Path(output))
    if centroids and output != "-" and suffix not in write.SUFFIXES:
        raise UsageError(f"--centroids: expected stdout or a file of {FORMATS}, got -o {output}")
    return OutputGeometry.from_options(crs, centroids, suffix)
