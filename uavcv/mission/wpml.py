"""Export of a route as DJI WPML in a .kmz file."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from uavcv.core.errors import UavcvError, UsageError
from uavcv.mission.route import Route

MIN_WAYPOINTS, MAX_WAYPOINTS = 2, 65_535


class DjiModel(NamedTuple):
    """The values of droneEnumValue, droneSubEnumValue and payloadEnumValue."""

    drone_type: int
    drone_subtype: int
    payload_type: int


AIRCRAFT = {
    "m3e": DjiModel(77, 0, 66),
    "m3t": DjiModel(77, 1, 67),
    "m3m": DjiModel(77, 2, 68),
    "m30": DjiModel(67, 0, 52),
    "m30t": DjiModel(67, 1, 53),
    "m300": DjiModel(60, 0, 42),
    "m350": DjiModel(89, 0, 42),
}
# Cameras are keyed by their EXIF model. A built-in camera has the name of its aircraft.
_GIMBAL_PAYLOAD_TYPES = {"zh20": 42, "zh20t": 43, "zenmusep1": 50, "zh20n": 61}
_GIMBAL_AIRCRAFT = ("m300", "m350")
_EXIF_MODELS = {"mavic3e": "m3e", "mavic3m": "m3m"}
_NAMESPACES = {
    "xmlns": "http://www.opengis.net/kml/2.2",
    "xmlns:wpml": "http://www.dji.com/wpmz/1.0.6",
}
_KML_ELEMENTS = ("Document", "Folder", "Placemark", "Point", "coordinates")
_TURN_MODE = "toPointAndStopWithDiscontinuityCurvature"
_HEADING = {
    "waypointHeadingMode": "followWayline",
    "waypointHeadingAngle": 0,
    "waypointPoiPoint": "0.000000,0.000000,0.000000",
    "waypointHeadingPoiIndex": 0,
}
_NADIR_GIMBAL_PARAMETERS = {
    "gimbalHeadingYawBase": "north",
    "gimbalRotateMode": "absoluteAngle",
    "gimbalPitchRotateEnable": 1,
    "gimbalPitchRotateAngle": -90,
    **{f"gimbal{axis}Rotate{part}": 0 for axis in ("Roll", "Yaw") for part in ("Enable", "Angle")},
    "gimbalRotateTimeEnable": 0,
    "gimbalRotateTime": 0,
}
XmlTree = dict[str, Any]
"""XML elements by tag name. A list value repeats the element."""


def select_model(camera_model: str | None, aircraft: str | None) -> DjiModel:
    """Derive the aircraft and payload from a camera's name or EXIF model, and `--aircraft`.

    >>> select_model("DJI ZenmuseP1", "m350")
    DjiModel(drone_type=89, drone_subtype=0, payload_type=50)
    """
    if camera_model is None:
        return AIRCRAFT[aircraft or "m3e"]
    key = "".join(filter(str.isalnum, camera_model.lower())).removeprefix("dji")
    key = _EXIF_MODELS.get(key, key)
    if key in _GIMBAL_PAYLOAD_TYPES:
        if aircraft is None or aircraft not in _GIMBAL_AIRCRAFT:
            raise UsageError(f"--camera {camera_model}: a .kmz needs --aircraft m300 or m350")
        return AIRCRAFT[aircraft]._replace(payload_type=_GIMBAL_PAYLOAD_TYPES[key])
    if key in AIRCRAFT:
        if aircraft not in (None, key):
            raise UsageError(f"--camera {camera_model}: is on an {key}, not --aircraft {aircraft}")
        return AIRCRAFT[key]
    if aircraft is None:
        raise UsageError(
            f"--camera {camera_model}: matches no aircraft that flies a DJI Pilot 2 .kmz; write"
            f" another format, or pass --aircraft with one of {', '.join(AIRCRAFT)}"
        )
    return AIRCRAFT[aircraft]


def encode_kmz(route: Route, model: DjiModel) -> bytes:
    if not MIN_WAYPOINTS <= len(route.waypoints) <= MAX_WAYPOINTS:
        raise UavcvError(
            f"a .kmz needs {MIN_WAYPOINTS} to {MAX_WAYPOINTS:,} waypoints, and a flight has"
            f" {len(route.waypoints):,}; change the area or --max-items"
        )
    config, content = _build_config(route, model), io.BytesIO()
    # The dates are fixed, so that the same route gives the same bytes.
    documents = {
        "template.kml": {
            "createTime": 0,
            "updateTime": 0,
            "missionConfig": config,
            "Folder": _build_template(route),
        },
        "waylines.wpml": {"missionConfig": config, "Folder": _build_waylines(route)},
    }
    with zipfile.ZipFile(content, "w") as archive:
        for name, document in documents.items():
            _append_elements(
                root := ElementTree.Element("kml", _NAMESPACES), {"Document": document}
            )
            ElementTree.indent(root)
            text = ElementTree.tostring(root, "UTF-8", xml_declaration=True)
            archive.writestr(zipfile.ZipInfo(f"wpmz/{name}"), text, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _append_elements(parent: ElementTree.Element, tree: XmlTree) -> None:
    for name, values in tree.items():
        for value in values if isinstance(values, list) else [values]:
            element = ElementTree.SubElement(
                parent, name if name in _KML_ELEMENTS else f"wpml:{name}"
            )
            if isinstance(value, dict):
                _append_elements(element, value)
            else:
                element.text = str(value)


def _build_config(route: Route, model: DjiModel) -> XmlTree:
    drone, variant, camera = model
    return {
        "flyToWaylineMode": "safely",
        "finishAction": "goHome",
        "exitOnRCLost": "executeLostAction",
        "executeRCLostAction": "goBack",
        "takeOffSecurityHeight": max(route.height_m, 1.2),
        "globalTransitionalSpeed": route.speed_m_s,
        "globalRTHHeight": max(route.height_m, 20),
        "droneInfo": {"droneEnumValue": drone, "droneSubEnumValue": variant},
        "payloadInfo": {
            "payloadEnumValue": camera,
            "payloadSubEnumValue": 0,
            "payloadPositionIndex": 0,
        },
    }


def _build_template(route: Route) -> XmlTree:
    waypoint_fields = {"ellipsoidHeight": route.height_m, "height": route.height_m}
    waypoint_fields |= {
        f"useGlobal{part}": 1 for part in ("Height", "Speed", "HeadingParam", "TurnParam")
    }
    return {
        "templateType": "waypoint",
        "templateId": 0,
        "waylineCoordinateSysParam": {
            "coordinateMode": "WGS84",
            "heightMode": "relativeToStartPoint",
            "positioningType": "GPS",
        },
        "autoFlightSpeed": route.speed_m_s,
        "globalHeight": route.height_m,
        "caliFlightEnable": 0,
        "gimbalPitchMode": "usePointSetting",
        "globalWaypointHeadingParam": _HEADING,
        "globalWaypointTurnMode": _TURN_MODE,
        "globalUseStraightLine": 1,
        "Placemark": list(_iter_placemarks(route, waypoint_fields | {"gimbalPitchAngle": -90})),
        "payloadParam": {"payloadPositionIndex": 0},
    }


def _build_waylines(route: Route) -> XmlTree:
    waypoint_fields = {
        "executeHeight": route.height_m,
        "waypointSpeed": route.speed_m_s,
        "waypointHeadingParam": _HEADING
        | {"waypointHeadingAngleEnable": 0, "waypointHeadingPathMode": "followBadArc"},
        "waypointTurnParam": {"waypointTurnMode": _TURN_MODE, "waypointTurnDampingDist": 0},
        "waypointGimbalHeadingParam": {
            "waypointGimbalPitchAngle": -90,
            "waypointGimbalYawAngle": 0,
        },
        "waypointWorkType": 0,
    }
    return {
        "templateId": 0,
        "executeHeightMode": "relativeToStartPoint",
        "waylineId": 0,
        "distance": round(length_m := sum(route.leg_lengths_m[1:-1]), 2),
        "duration": round(length_m / route.speed_m_s, 2),
        "autoFlightSpeed": route.speed_m_s,
        "Placemark": list(_iter_placemarks(route, waypoint_fields)),
    }


def _iter_placemarks(route: Route, waypoint_fields: XmlTree) -> Iterator[XmlTree]:
    group_count, was_triggering = 0, False
    for index, waypoint in enumerate(route.waypoints):
        point_actions = [] if index else [("gimbalRotate", _NADIR_GIMBAL_PARAMETERS)]
        point_actions += [("takePhoto", {})] * bool(
            waypoint.takes_photo or waypoint.trigger_distance_m or was_triggering
        )
        actions = []
        if point_actions:
            on_arrival = {"actionTriggerType": "reachPoint"}
            actions = [_build_action_group(group_count, index, index, on_arrival, point_actions)]
        if was_triggering := bool(waypoint.trigger_distance_m):
            trigger = {
                "actionTriggerType": "multipleDistance",
                "actionTriggerParam": waypoint.trigger_distance_m,
            }
            actions.append(
                _build_action_group(
                    group_count + len(actions), index, index + 1, trigger, [("takePhoto", {})]
                )
            )
        group_count += len(actions)
        point = {
            "Point": {"coordinates": "{:.8f},{:.8f}".format(*waypoint.location)},
            "index": index,
        }
        yield point | waypoint_fields | {"useStraightLine": 1, "actionGroup": actions, "isRisky": 0}


def _build_action_group(
    group_id: int, start: int, end: int, trigger: XmlTree, actions: list[tuple[str, Any]]
) -> XmlTree:
    return {
        "actionGroupId": group_id,
        "actionGroupStartIndex": start,
        "actionGroupEndIndex": end,
        "actionGroupMode": "sequence",
        "actionTrigger": trigger,
        "action": [
            {
                "actionId": n,
                "actionActuatorFunc": name,
                "actionActuatorFuncParam": parameters | {"payloadPositionIndex": 0},
            }
            for n, (name, parameters) in enumerate(actions)
        ],
    }
