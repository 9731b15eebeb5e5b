"""`uavcv plan`: `survey` and `revisit`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from uavcv.commands import plan_revisit
from uavcv.commands.shared import console, mission_options, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UavcvError, UsageError

app = opt.create_app(name="plan", no_args_is_help=True)
_SURVEY_EXAMPLE = "uavcv plan survey field.geojson --camera mavic-3e --height 60 -o survey.kmz"


def _parse_percent(text: str) -> float:
    if not ((value := parsers.parse_number(str(text).removesuffix("%"))) == 0 or 1 <= value <= 95):
        raise BadParameter(f"expected a percentage of 0, or from 1 to 95, got {text!r}")
    return value


@app.callback(epilog=opt.format_examples(_SURVEY_EXAMPLE, plan_revisit.EXAMPLES[0]))
def plan() -> None:
    """Plan a flight. Review the mission in your ground station before you fly it."""


@app.command(
    epilog=opt.format_examples(
        _SURVEY_EXAMPLE,
        "uavcv plan survey field.geojson --camera flown/0.jpg --gsd 0.05 --drones 2 -o fleet.plan",
    )
)
def survey(
    area: Annotated[Path, Argument(metavar="AREA", help="Polygons in a GIS file, in any CRS.")],
    camera: Annotated[
        str,
        Option(metavar="PHOTO|NAME", help="A photo from the camera, or a name such as mavic-3e."),
    ],
    output: mission_options.Output = "-",
    height: Annotated[float | None, mission_options.HEIGHT] = None,
    gsd: Annotated[
        float | None,
        Option(
            parser=parsers.parse_positive,
            metavar="M",
            help="Ground resolution, instead of --height.",
        ),
    ] = None,
    front_overlap: Annotated[
        float,
        Option(parser=_parse_percent, metavar="%", help="Overlap between photos along a line."),
    ] = 80,
    side_overlap: Annotated[
        float, Option(parser=_parse_percent, metavar="%", help="Overlap between adjacent lines.")
    ] = 70,
    drones: Annotated[
        int, Option(min=1, max=1000, metavar="N", help="Divide the lines evenly among N drones.")
    ] = 1,
    bearing: Annotated[
        float | None,
        Option(
            parser=parsers.parse_number,
            metavar="DEGREES",
            help="Bearing of the lines. [default: the one with the fewest lines]",
        ),
    ] = None,
    speed: Annotated[
        float | None,
        Option(
            parser=parsers.parse_positive,
            metavar="M/S",
            help="Ground speed. [default: 5, or less if the camera's photo rate requires it]",
        ),
    ] = None,
    home: mission_options.Home = None,
    aircraft: mission_options.AircraftOption = None,
    max_items: mission_options.MaxItems = None,
) -> None:
    """Plan survey lines that cover an area.

    The lines stay inside the area and avoid its holes, as do the legs from and to home.
    """
    from uavcv.labels.filters import read_region
    from uavcv.mission.cameras import load_camera_spec
    from uavcv.mission.survey import SurveyPlanner

    if (height is None) == (gsd is None):
        raise UsageError("pass exactly one of --height METERS and --gsd METERS")
    optics = load_camera_spec(camera)
    height = height or round((gsd or 0) * optics.focal_px, 2)
    mission_options.validate_options(
        output, [str(area)], height, speed or mission_options.DEFAULT_SPEED_M_S
    )
    dji_model = mission_options.resolve_dji_model(output, optics.model, aircraft)
    planner = SurveyPlanner(
        optics,
        height,
        front_overlap / 100,
        side_overlap / 100,
        drone_count=drones,
        bearing=bearing,
        home=parsers.parse_lat_lon(home)[::-1] if home else None,
        max_items=mission_options.resolve_max_items(max_items, output),
    )
    max_speed = max(math.floor(100 * planner.trigger_distance_m / optics.min_interval_s), 1) / 100
    planner = replace(planner, speed_m_s=speed or min(mission_options.DEFAULT_SPEED_M_S, max_speed))
    region = read_region(area)
    try:
        routes = planner.plan_routes(region)
    except UavcvError as error:
        raise UavcvError(f"{area}: {error}") from error
    console.log_message(
        f"{100 * planner.gsd_m:.2f} cm per pixel; lines {planner.spacing_m:.1f} m apart;"
        f" a photo every {planner.trigger_distance_m:.1f} m at {planner.speed_m_s:g} m/s"
    )
    if speed and speed > max_speed:
        console.log_message(
            f"--speed {speed:g} needs a photo every {planner.trigger_distance_m / speed:.1f} s;"
            " reduce it if the camera is slower"
        )
    if not home:
        mission_options.log_assumed_homes(routes, region)
    mission_options.write_mission(routes, output, dji_model)


app.command("revisit", epilog=opt.format_examples(*plan_revisit.EXAMPLES))(
    plan_revisit.plan_revisit
)
