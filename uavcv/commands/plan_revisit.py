"""`uavcv plan revisit`."""

import math
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from uavcv.commands.shared import console, mission_options, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UsageError, require_extra

if TYPE_CHECKING:
    from uavcv.mission.revisit import RevisitPlanner
    from uavcv.mission.route import Route
    from uavcv.mission.targets import TargetFilter, TargetSource
    from uavcv.mission.wpml import DjiModel

EXAMPLES = (
    "uavcv plan revisit trees.geojsonl --height 25 -o next.plan",
    "uavcv plan revisit trees.geojsonl --max-score 0.95 --height 25 --range 4000 -o b.waypoints",
)


class Trigger(StrEnum):
    mavlink = "mavlink"
    wired = "wired"


def plan_revisit(
    height: Annotated[float, mission_options.HEIGHT],
    objects: opt.ObjectSource = "-",
    output: mission_options.Output = "-",
    min_score: Annotated[
        float | None,
        Option(parser=parsers.parse_fraction, metavar="S", help="Minimum object score."),
    ] = None,
    max_score: Annotated[
        float | None,
        Option(parser=parsers.parse_fraction, metavar="S", help="Maximum object score."),
    ] = None,
    label: Annotated[
        list[str] | None, Option(metavar="L", help="Class to visit. May be repeated.")
    ] = None,
    range_m: Annotated[
        float | None,
        Option(
            "--range",
            parser=parsers.parse_positive,
            metavar="M",
            help="Split the route into flights of at most this length.",
        ),
    ] = None,
    merge_distance_m: Annotated[
        float,
        Option(
            "--apart",
            parser=parsers.parse_positive,
            metavar="M",
            help="Objects closer than this share one photo.",
        ),
    ] = 1,
    speed: mission_options.Speed = 5,
    home: mission_options.Home = None,
    aircraft: mission_options.AircraftOption = None,
    camera: Annotated[
        str | None, Option(metavar="PHOTO|NAME", help="Camera for .kmz output, as in plan survey.")
    ] = None,
    max_items: mission_options.MaxItems = None,
    trigger: Annotated[
        Trigger, Option(help="Camera connection. Use wired for a camera wired to a PX4 controller.")
    ] = Trigger.mavlink,
    skip_unlocated: Annotated[
        bool, Option("--skip-unlocated", help="Omit objects without a location instead of failing.")
    ] = False,
    within: Annotated[
        Path | None, Option(metavar="AREA", help="Survey area. Objects outside it are rejected.")
    ] = None,
    upload: Annotated[
        str | None,
        Option(
            metavar="CONNECTION",
            help="Replace the drone's mission over this MAVLink connection, such as"
            " udpin:127.0.0.1:14550.",
        ),
    ] = None,
    system_id: Annotated[
        int | None,
        Option(
            min=1,
            max=254,
            metavar="N",
            help="MAVLink system ID of the vehicle, if there are several.",
        ),
    ] = None,
    min_height: Annotated[
        float,
        Option(parser=parsers.parse_positive, metavar="M", help="Minimum --height for an upload."),
    ] = 10,
    max_height: Annotated[
        float,
        Option(parser=parsers.parse_positive, metavar="M", help="Maximum --height for an upload."),
    ] = mission_options.DEFAULT_CEILING_M,
    conf: Annotated[
        float,
        Option(
            parser=parsers.parse_fraction,
            metavar="C",
            help="With --upload, objects below this score require confirmation by fuse.",
        ),
    ] = 0.45,
    fused: Annotated[
        str | None,
        Option(metavar="PIPE", help="Second input, from fuse, read concurrently with the first."),
    ] = None,
) -> None:
    """Plan a short route over objects, with one photo at each.

    With --upload, the drone's mission is replaced and read back, and replaced again whenever new
    objects arrive on a pipe. It never arms a drone, takes off or changes the flight mode.
    """
    from uavcv.labels.filters import ObjectFilter, read_region
    from uavcv.mission.cameras import load_camera_spec
    from uavcv.mission.geofence import Geofence
    from uavcv.mission.revisit import RevisitPlanner
    from uavcv.mission.targets import TargetFilter

    if upload and not within:
        raise UsageError("--upload: needs the survey area; pass --within AREA")
    if upload and not min_height <= height <= max_height:
        raise UsageError(
            f"--height {height:g}: expected a value from --min-height {min_height:g}"
            f" to --max-height {max_height:g}"
        )
    mission_options.validate_options(output, [objects, str(within), str(fused)], height, speed)
    geofence = Geofence(read_region(within)) if within else None
    dji_model = mission_options.resolve_dji_model(
        output, camera and load_camera_spec(camera).model, aircraft
    )
    planner = RevisitPlanner(
        height,
        speed,
        range_m or math.inf,
        merge_distance_m,
        parsers.parse_lat_lon(home)[::-1] if home else None,
        geofence,
        mission_options.resolve_max_items(max_items, output, bool(upload)),
        uses_digicam=trigger is Trigger.wired,
    )
    selection = ObjectFilter(min_score, labels=tuple(label or ()), max_score=max_score)
    min_unfused_score = conf if upload and min_score is None and max_score is None else 0
    target_filter = TargetFilter(
        selection, geofence, min_unfused_score, skip_unlocated, console.report_error
    )
    run = _RevisitRun(planner, target_filter, [*filter(None, (objects, fused))], output, dji_model)
    if not upload:
        return run.write_routes()
    run.upload_routes(upload, system_id)
    if (count := target_filter.low_score_count) and not fused:
        console.log_message(f"{count} objects under --conf {conf:g} were omitted")


@dataclass(frozen=True)
class _RevisitRun:
    """The inputs and the output of one command line."""

    planner: RevisitPlanner
    target_filter: TargetFilter
    source_names: list[str]
    output: str
    dji_model: DjiModel | None

    def write_routes(self) -> None:
        from uavcv.mission.targets import collect_targets

        routes = self.planner.plan_routes(collect_targets(self._open_sources()))
        routes = list(map(self._adapt_route, routes))
        if self.planner.fence and not self.planner.home:
            mission_options.log_assumed_homes(routes, self.planner.fence.area)
        is_complete = self.target_filter.is_complete
        mission_options.write_mission(routes, self.output, self.dji_model, is_complete)

    def upload_routes(self, address: str, system_id: int | None) -> None:
        """Replace the vehicle's mission whenever targets arrive, and write each uploaded route."""
        require_extra("field", ("pymavlink",), "--upload")
        from uavcv.commands.shared import streams
        from uavcv.mission.export import find_previous_files, iter_route_features, write_routes
        from uavcv.mission.mavlink import MavlinkConnection
        from uavcv.mission.rerouting import Rerouter
        from uavcv.mission.targets import collect_targets, poll_targets
        from uavcv.mission.upload import MissionUploader

        if self.output != "-":
            find_previous_files(Path(self.output), {})  # Raises before the mission changes.
        sources = self._open_sources()
        is_live = not all(streams.get_input_path(name).is_file() for name in self.source_names)
        batches = poll_targets(sources) if is_live else [collect_targets(sources)]
        uploader = MissionUploader(MavlinkConnection(address, system_id))
        rerouter = Rerouter(uploader, self.planner, console.log_message, console.report_error)
        for route in rerouter.run(batches):
            if self.output == "-":
                streams.write_features(iter_route_features([route]), "-")
                sys.stdout.flush()
            else:
                write_routes([self._adapt_route(route)], Path(self.output), self.dji_model)

    def _adapt_route(self, route: Route) -> Route:
        return self.planner.add_approach_waypoint(route) if self.dji_model else route

    def _open_sources(self) -> list[TargetSource]:
        from uavcv.commands.shared import streams
        from uavcv.labels.read import LabelReader

        def read_targets(name: str) -> TargetSource:
            samples = LabelReader().read_parts(streams.open_objects(name))
            yield from self.target_filter.iter_targets(samples, name)

        return list(map(read_targets, self.source_names))
