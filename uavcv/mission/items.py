"""MAVLink mission items, and their QGroundControl and Mission Planner file formats."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from uavcv.mission.route import LonLat, Route

NAV_WAYPOINT, NAV_RETURN_TO_LAUNCH, NAV_TAKEOFF, DO_CHANGE_SPEED = 16, 20, 22, 178
DO_DIGICAM_CONTROL, DO_MOUNT_CONTROL, DO_SET_CAM_TRIGG_DIST, IMAGE_START_CAPTURE = (
    203,
    205,
    206,
    2000,
)
FRAME_GLOBAL, FRAME_MISSION, FRAME_GLOBAL_RELATIVE_ALT = 0, 2, 3
FIXED_ITEM_COUNT = 5
"""Maximum number of items besides the waypoints': home, takeoff, speed, gimbal and return."""
_HOLD_S, _MOUNT_MODE_MAVLINK_TARGETING = 1, 2


class MissionItem(NamedTuple):
    command: int
    frame: int
    parameters: tuple[float | None, ...]
    """param1 to param4, latitude, longitude and height. None selects the autopilot's default."""

    @classmethod
    def from_location(
        cls, command: int, location: LonLat, height_m: float, hold_s: float = 0
    ) -> MissionItem:
        return cls(
            command,
            FRAME_GLOBAL_RELATIVE_ALT,
            (hold_s, 0, 0, None, location[1], location[0], height_m),
        )

    @classmethod
    def from_command(cls, command: int, *parameters: float) -> MissionItem:
        return cls(command, FRAME_MISSION, (*parameters, *[0] * 7)[:7])


def iter_flight_items(route: Route) -> Iterator[MissionItem]:
    """Yield the mission items that follow the takeoff."""
    yield MissionItem.from_command(DO_CHANGE_SPEED, 1, route.speed_m_s, -1)
    yield MissionItem.from_command(
        DO_MOUNT_CONTROL, -90, 0, 0, 0, 0, 0, _MOUNT_MODE_MAVLINK_TARGETING
    )
    trigger_distance_m = 0.0
    for waypoint in route.waypoints:
        yield MissionItem.from_location(
            NAV_WAYPOINT, waypoint.location, route.height_m, _HOLD_S * waypoint.takes_photo
        )
        if waypoint.takes_photo and route.uses_digicam:
            yield MissionItem.from_command(DO_DIGICAM_CONTROL, 0, 0, 0, 0, 1)
        elif waypoint.takes_photo:
            yield MissionItem.from_command(IMAGE_START_CAPTURE, 0, 0, 1)
        # param3 = 1 also triggers at both ends of a line.
        if waypoint.trigger_distance_m != trigger_distance_m:
            yield MissionItem.from_command(
                DO_SET_CAM_TRIGG_DIST, trigger_distance_m := waypoint.trigger_distance_m, 0, 1
            )
    yield MissionItem.from_command(NAV_RETURN_TO_LAUNCH)


def build_home_item(route: Route) -> MissionItem:
    """Return item 0, which ArduPilot reserves for its home position and overwrites."""
    return MissionItem.from_location(NAV_WAYPOINT, route.home, 0)._replace(frame=FRAME_GLOBAL)


def _build_mission_items(route: Route) -> list[MissionItem]:
    return [
        MissionItem.from_location(NAV_TAKEOFF, route.home, route.height_m),
        *iter_flight_items(route),
    ]


def encode_plan(route: Route) -> bytes:
    def serialize_item(index: int, item: MissionItem) -> dict[str, Any]:
        height = {"AMSLAltAboveTerrain": None, "Altitude": route.height_m, "AltitudeMode": 1}
        return (height if item.frame == FRAME_GLOBAL_RELATIVE_ALT else {}) | {
            "autoContinue": True,
            "command": item.command,
            "doJumpId": index,
            "frame": item.frame,
            "params": item.parameters,
            "type": "SimpleItem",
        }

    mission = {
        "cruiseSpeed": route.speed_m_s,
        "firmwareType": 12,
        "globalPlanAltitudeMode": 1,
        "hoverSpeed": route.speed_m_s,
        "items": [
            serialize_item(index, item) for index, item in enumerate(_build_mission_items(route), 1)
        ],
        "plannedHomePosition": [route.home[1], route.home[0], 0],
        "vehicleType": 2,
        "version": 2,
    }
    plan = {
        "fileType": "Plan",
        "geoFence": {"circles": [], "polygons": [], "version": 2},
        "groundStation": "uavcv",
        "mission": mission,
        "rallyPoints": {"points": [], "version": 2},
        "version": 1,
    }
    return json.dumps(plan, indent=4).encode() + b"\n"


def encode_waypoints(route: Route) -> bytes:
    rows = []
    for index, item in enumerate([build_home_item(route), *_build_mission_items(route)]):
        parameters = [f"{parameter or 0:.8f}" for parameter in item.parameters]
        rows.append([index, int(not index), item.frame, item.command, *parameters, 1])
    return "".join(["QGC WPL 110\n", *("\t".join(map(str, row)) + "\n" for row in rows)]).encode()
