"""Options and output shared by `plan survey` and `plan revisit`."""

import math
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from uavcv.commands.shared import console, parsers
from uavcv.core.errors import UsageError

if TYPE_CHECKING:
    from uavcv.mission.route import Route
    from uavcv.mission.wpml import DjiModel

DEFAULT_CEILING_M, _MAX_HEIGHT_M, _MAX_SPEED_M_S = 120, 1500, 15
DEFAULT_SPEED_M_S = 5
_DEFAULT_MAX_ITEMS = 500  # The default storage of PX4, which is less than ArduCopter's.


class Aircraft(StrEnum):
    m3e = "m3e"
    m3t = "m3t"
    m3m = "m3m"
    m30 = "m30"
    m30t = "m30t"
    m300 = "m300"
    m350 = "m350"


Output = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="FILE",
        show_default=False,
        help="Output file: .plan, .waypoints, .kmz or .geojson. Multiple flights are written to"
        " FILE-1, FILE-2 and so on. [default: GeoJSON lines on stdout]",
    ),
]
Speed = Annotated[float, Option(parser=parsers.parse_positive, metavar="M/S", help="Ground speed.")]
Home = Annotated[
    str | None, Option(metavar="LAT,LON", help="Take-off point. [default: the first waypoint]")
]
AircraftOption = Annotated[
    Aircraft | None,
    Option(help="DJI aircraft for .kmz output. [default: from --camera; m3e without it]"),
]
MaxItems = Annotated[
    int | None,
    Option(
        min=10,
        max=65_535,
        metavar="N",
        help="Split into flights of at most N MAVLink mission items."
        f" [default: {_DEFAULT_MAX_ITEMS} for .plan, .waypoints and uploads]",
    ),
]
HEIGHT = Option(
    parser=parsers.parse_positive,
    metavar="M",
    help="Height above the take-off point. Terrain is not followed.",
)


def validate_options(output: str, sources: list[str], height: float, speed: float) -> None:
    from uavcv.commands.shared import streams
    from uavcv.core.output import check_distinct_files, check_format
    from uavcv.mission.export import SUFFIXES

    if output != "-":
        check_format(Path(output), SUFFIXES)
        for source in sources:
            check_distinct_files(Path(output), streams.get_input_path(source))
    if not 1 <= height <= _MAX_HEIGHT_M or speed > _MAX_SPEED_M_S:
        raise UsageError(
            f"height {height:g} m at {speed:g} m/s: expected a height of 1 to {_MAX_HEIGHT_M} m"
            f" and a speed of up to {_MAX_SPEED_M_S} m/s"
        )
    if height > DEFAULT_CEILING_M:
        console.log_message(
            f"{height:g} m is above the {DEFAULT_CEILING_M} m that many countries allow"
        )


def resolve_max_items(max_items: int | None, output: str, is_upload: bool = False) -> float:
    from uavcv.core.output import get_format_suffix
    from uavcv.mission.export import MAVLINK_SUFFIXES

    is_mavlink = is_upload or get_format_suffix(Path(output)) in MAVLINK_SUFFIXES
    return max_items or (_DEFAULT_MAX_ITEMS if is_mavlink else math.inf)


def resolve_dji_model(
    output: str, camera_model: str | None, aircraft: Aircraft | None
) -> DjiModel | None:
    """Return the aircraft and payload if `output` is a .kmz."""
    from uavcv.core.output import get_format_suffix
    from uavcv.mission.wpml import select_model

    if get_format_suffix(Path(output)) != ".kmz":
        return None
    return select_model(camera_model, aircraft.value if aircraft else None)


def log_assumed_homes(routes: Sequence[Route], area: Any) -> None:
    """Log the take-off points assumed, without --home, for routing around the holes of `area`."""
    from uavcv.mission.detours import fill_holes

    if not fill_holes(area).is_empty:
        for longitude, latitude in dict.fromkeys(route.home for route in routes):
            console.log_message(
                f"the route avoids the area's holes for a take-off at {latitude},{longitude};"
                " pass --home for another"
            )


def write_mission(
    routes: Sequence[Route], output: str, dji_model: DjiModel | None, is_complete: bool = True
) -> None:
    from uavcv.commands.shared import streams
    from uavcv.core.output import PARTIAL_SUFFIX
    from uavcv.mission.export import iter_route_features, write_routes

    paths = [] if output == "-" else write_routes(routes, Path(output), dji_model, is_complete)
    for flight_number, route in enumerate(routes, 1):
        length_m = sum(route.leg_lengths_m)
        console.log_message(
            f"flight {flight_number}: {route.photo_count:,} photos, {length_m:,.0f} m,"
            f" at least {length_m / route.speed_m_s / 60:.1f} minutes"
        )
    if not routes:
        console.log_message("there are no targets to visit")
    if output == "-":
        streams.write_features(iter_route_features(routes), output)
    for path in paths:
        if is_complete:
            console.print_path(path)
        else:
            console.log_message(f"the route over the other objects is in {path}{PARTIAL_SUFFIX}")
