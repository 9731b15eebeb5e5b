"""The options that override the camera poses of photos, shared by `locate` and `mosaic`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from uavcv.commands.shared import parsers
from uavcv.commands.shared.option_groups import OptionGroup
from uavcv.core.errors import UsageError

if TYPE_CHECKING:
    from uavcv.ground.geolocation import Geolocator


def _create_locator(
    height: Annotated[
        float | None,
        Option(
            parser=parsers.parse_positive,
            metavar="M",
            help="Camera height above the ground, in meters.",
        ),
    ] = None,
    dem: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Elevation raster; FILE#ft if it is in feet but does not"
            " declare that. [default: flat ground]",
        ),
    ] = None,
    takeoff: Annotated[
        str | None,
        Option(
            metavar="LAT,LON|M",
            help="With --dem: the take-off point or its elevation, used instead of altitudes.",
        ),
    ] = None,
    yaw: Annotated[
        str,
        Option(
            metavar="SOURCE",
            help="Yaw source: gimbal, flight, course (a video's direction of travel), or degrees.",
        ),
    ] = "gimbal",
    yaw_offset: Annotated[
        float,
        Option(
            parser=parsers.parse_number,
            metavar="DEGREES",
            help="Offset added to the yaw, such as magnetic declination.",
        ),
    ] = 0,
    check_yaw: Annotated[
        bool, Option(help="Check the gimbal yaw against overlapping photos, and correct it.")
    ] = True,
    pitch: Annotated[
        float | None,
        Option(
            parser=parsers.parse_number,
            metavar="DEGREES",
            help="Camera pitch; -90 is straight down.",
        ),
    ] = None,
    focal: Annotated[
        float | None,
        Option(parser=parsers.parse_positive, metavar="MM", help="Focal length, 35 mm equivalent."),
    ] = None,
    poses: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Use the poses and lens of an OpenDroneMap project directory, or of its"
            " reconstruction.json or shots.geojson.",
        ),
    ] = None,
) -> Geolocator:
    from uavcv.ground.geolocation import Geolocator
    from uavcv.ground.poses import PoseOverrides

    if takeoff and (height or not dem):
        raise UsageError("--takeoff: requires --dem, and cannot be combined with --height")
    takeoff_point = (
        (parsers.parse_lat_lon(takeoff) if "," in takeoff else (parsers.parse_number(takeoff),))
        if takeoff
        else ()
    )
    yaw_source = yaw if yaw in ("gimbal", "flight", "course") else parsers.parse_number(yaw)
    overrides = PoseOverrides(
        height, dem, takeoff_point, yaw_source, yaw_offset, pitch, focal, poses
    )
    overrides.validate()
    return Geolocator(overrides, check_yaw=check_yaw)


Locator = Annotated["Geolocator", OptionGroup(_create_locator)]
