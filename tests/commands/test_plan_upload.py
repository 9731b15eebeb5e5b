"""`plan revisit --upload` against mock autopilots.

Tests of failures call the library, where the protocol's timeouts can be shortened.
"""

import os
import subprocess
from contextlib import closing as closing_context
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import shapely

from tests.support.autopilots import RETURN, SURVEY_ITEM_COUNT, WAYPOINT, ArduCopter, Px4, mavlink
from tests.support.flights import SITE_TO_LONLAT, make_located_record, save_shapes, to_lonlat
from tests.support.scenes import make_metadata_record, to_json_lines
from tests.support.servers import run_in_background, wait_until
from uavcv.core.errors import UavcvError, UavcvWarning
from uavcv.mission import mavlink as mission_mavlink
from uavcv.mission import rerouting, upload
from uavcv.mission.revisit import RevisitPlanner
from uavcv.mission.route import Waypoint

AREA = shapely.box(-10, -10, 100, 100) - shapely.box(30, -20, 40, 60)
COMMAND = "plan revisit --height 20 --within area.geojson --upload"
SET_CURRENT = mavlink.MAV_CMD_DO_SET_MISSION_CURRENT
ALLOWED_MESSAGES = {
    "HEARTBEAT",
    "MISSION_COUNT",
    "MISSION_ITEM_INT",
    "MISSION_REQUEST_LIST",
    "MISSION_REQUEST_INT",
    "MISSION_ACK",
    mavlink.MAV_CMD_REQUEST_MESSAGE,
    mavlink.MAV_CMD_SET_MESSAGE_INTERVAL,
    SET_CURRENT,
}
both_autopilots = pytest.mark.parametrize("autopilot_class", [Px4, ArduCopter])


@pytest.fixture(autouse=True)
def prepare_area_and_timeouts(monkeypatch):
    save_shapes("area.geojson", AREA)
    monkeypatch.setattr(mission_mavlink, "RESPONSE_TIMEOUT_S", 1)
    monkeypatch.setattr(mission_mavlink, "RETRY_INTERVAL_S", 0.05)
    monkeypatch.setattr(mission_mavlink, "DISCOVERY_S", 0)
    monkeypatch.setattr(upload, "FEASIBILITY_DELAY_S", 0.3)
    monkeypatch.setattr(upload, "FEASIBILITY_TIMEOUT_S", 0.1)


def get_waypoints_m(mission, photos_only=False):
    """Return (east, north) of each uploaded waypoint, to 0.1 m."""
    return [
        tuple(
            np.round(
                SITE_TO_LONLAT.transform(item.y / 1e7, item.x / 1e7, direction="INVERSE"), 1
            ).tolist()
        )
        for item, following in pairwise(mission)
        if item.command == WAYPOINT and item.seq and (following.command == 2000 or not photos_only)
    ]


def build_target(east, north, image="a.jpg", error_m=None, label="tree", **fields):
    properties = {"image": image, "label": label, "error_m": error_m}
    return Waypoint(
        tuple(to_lonlat((east, north))[0]), takes_photo=True, properties=properties, **fields
    )


def run_rerouter(autopilot, batches=None, system_id=None, **planner_options):
    """Upload through the library, and return the log and the reported errors."""
    log, errors = [], []
    with (
        autopilot,
        closing_context(
            mission_mavlink.MavlinkConnection(autopilot.connection, system_id)
        ) as connection,
    ):
        uploader, planner = (
            upload.MissionUploader(connection),
            RevisitPlanner(20, **planner_options),
        )
        rerouter = rerouting.Rerouter(uploader, planner, log.append, errors.append)
        list(rerouter.run(batches or [[build_target(5, 5), build_target(20, 5)]]))
    return log, errors


@both_autopilots
def test_upload_over_lossy_link_starts_at_first_item_inside_area(uavcv, autopilot_class):
    objects = (
        make_located_record(0, 5),
        make_located_record(70, 5),
        make_located_record(35, 20),
        make_located_record(9, 9, score=0.3),
    )
    Path("a.geojsonl").write_text(to_json_lines(*objects))
    with autopilot_class(loss_rate=0.05, position_m=(90, 0), home_m=(60, -5)) as autopilot:
        result = uavcv(f"{COMMAND} {autopilot.connection} a.geojsonl", status=1)
    assert "1 objects outside" in result.stderr and "1 objects under --conf" in result.stderr
    mission = autopilot.mission
    assert sorted(get_waypoints_m(mission, photos_only=True)) == [(0, 5), (70, 5)]
    path = shapely.LineString([autopilot.position_m, *get_waypoints_m(mission), autopilot.home_m])
    assert AREA.buffer(0.1).covers(path)
    assert {item.command for item in mission} == {WAYPOINT, RETURN, 178, 205, 2000}
    assert autopilot.current_index == 2 + (autopilot_class is ArduCopter)
    assert not autopilot.has_returned_to_launch
    assert {
        message.command if message.get_type() == "COMMAND_LONG" else message.get_type()
        for message in autopilot.received
    } <= ALLOWED_MESSAGES


def test_unsafe_options_are_rejected_before_connecting(uavcv):
    with Px4() as autopilot:
        command = f"{COMMAND} {autopilot.connection}"
        assert uavcv(f"{command} --height 150", status=2).has_message("--max-height")
        assert uavcv(f"{command} --height 3", status=2).has_message("--min-height")
        assert uavcv(command.replace("--within area.geojson", ""), status=2).has_message("--within")
        assert uavcv(f"{COMMAND} ./program", status=2).has_message("udpin")
    assert not autopilot.received


@pytest.mark.parametrize("vehicle_type", ["FIXED_WING", "VTOL_TILTROTOR", "GROUND_ROVER"])
def test_only_rotorcraft_are_accepted(uavcv, vehicle_type):
    with Px4(vehicle_type=getattr(mavlink, f"MAV_TYPE_{vehicle_type}")) as autopilot:
        result = uavcv(
            f"{COMMAND} {autopilot.connection}", to_json_lines(make_located_record(0, 0)), status=1
        )
    assert result.has_message(vehicle_type, "multirotor") and not autopilot.missions


def test_heartbeats_use_vehicle_system_id():
    run_rerouter(autopilot := ArduCopter())
    last = [message for message in autopilot.received if message.get_type() == "HEARTBEAT"][-1]
    assert (last.get_srcSystem(), last.get_srcComponent()) == (autopilot.system_id, 191)
    assert not autopilot.gcs_heartbeat_count


class RoutedCopter(ArduCopter):
    """Shares its link with a second vehicle, and with a ground station's mission transfer."""

    def update(self):
        other_vehicle = mavlink.MAVLink(self, 8, 1)
        other_vehicle.heartbeat_send(mavlink.MAV_TYPE_QUADROTOR, self.firmware, 0, 0, 4)
        super().update()

    def request_item(self):
        self.mav.mission_ack_send(255, 190, mavlink.MAV_MISSION_NO_SPACE)
        super().request_item()


def test_shared_link_requires_system_id(monkeypatch):
    monkeypatch.setattr(mission_mavlink, "DISCOVERY_S", 0.3)
    with pytest.raises(UavcvError, match=r"7, 8.*--system-id"):
        run_rerouter(autopilot := RoutedCopter())
    assert not autopilot.missions
    run_rerouter(autopilot := RoutedCopter(), system_id=7)
    assert len(autopilot.missions) == 1


@pytest.mark.parametrize("fault", ["disconnect_index", "rejected_index"])
@both_autopilots
def test_interrupted_upload_reports_state_of_mission(autopilot_class, fault):
    autopilot = autopilot_class(**{fault: 3})
    with (
        autopilot,
        closing_context(mission_mavlink.MavlinkConnection(autopilot.connection)) as connection,
    ):
        (route,) = RevisitPlanner(20).plan_routes([build_target(5, 5), build_target(20, 5)])
        with pytest.raises(UavcvError) as error:
            upload.MissionUploader(connection).upload(route)
    is_unchanged = len(autopilot.mission) == SURVEY_ITEM_COUNT
    assert is_unchanged == (autopilot_class is Px4)
    assert ("keeps its previous" if is_unchanged else "partial mission") in str(error.value)


@both_autopilots
def test_retry_after_outage_does_not_mix_missions(autopilot_class):
    def generate_batches():
        yield [build_target(5, 5), build_target(20, 5)]
        autopilot.disconnect_index, autopilot.is_connected = None, True
        yield [build_target(1, 1)]

    autopilot = autopilot_class(disconnect_index=3)
    _, errors = run_rerouter(autopilot, generate_batches())
    assert len(errors) == len(autopilot.missions) == 1
    assert sorted(get_waypoints_m(autopilot.mission)) == [(1, 1), (5, 5), (20, 5)]


@pytest.mark.parametrize(
    "settings",
    [
        {"drop_counts": {SET_CURRENT: 2, "sent MISSION_ACK": 1}},
        {"drop_counts": {"MISSION_SET_CURRENT": 2}, "supports_set_current_command": False},
        {"drop_counts": {mavlink.MAV_CMD_REQUEST_MESSAGE: 1000}},
        {"completes_when_truncated": True},
    ],
)
def test_ardupilot_activation_is_confirmed(settings):
    run_rerouter(autopilot := ArduCopter(**settings))
    assert (autopilot.current_index, autopilot.state) == (3, mavlink.MISSION_STATE_ACTIVE)


def test_unconfirmed_activation_is_an_error():
    with pytest.raises(UavcvError, match="not confirmed"):
        run_rerouter(ArduCopter(drop_counts={SET_CURRENT: 1000}))


@both_autopilots
def test_vehicle_in_another_mode_is_not_started(autopilot_class):
    log, _ = run_rerouter(autopilot := autopilot_class(is_in_mission_mode=False))
    assert "not executing" in log[-1]
    commands = [message for message in autopilot.received if message.get_type() == "COMMAND_LONG"]
    assert not any(message.param2 for message in commands if message.command == SET_CURRENT)


@pytest.mark.parametrize("reports_state", [True, False])
def test_infeasible_px4_mission_is_an_error(reports_state):
    with pytest.raises(UavcvError, match=r"will not fly.*Geofence violation"):
        run_rerouter(Px4(is_feasible=False, reports_state=reports_state))


def test_old_px4_is_not_rewound_and_gives_warning():
    with pytest.warns(UavcvWarning, match="mission_state"):
        run_rerouter(autopilot := Px4(reports_state=False, supports_set_current_command=False))
    assert autopilot.current_index == 2 and not autopilot.set_current_count


def test_altered_mission_is_not_activated():
    with pytest.raises(UavcvError, match="differs"):
        run_rerouter(autopilot := ArduCopter(altitude_error_m=-5))
    assert not autopilot.set_current_count


@both_autopilots
def test_oversized_mission_is_not_retried(autopilot_class):
    with pytest.raises(UavcvError, match="--max-items"):
        run_rerouter(autopilot := autopilot_class(capacity=6))
    assert len(autopilot.mission) == SURVEY_ITEM_COUNT


@pytest.mark.parametrize("missing", ["position_m", "home_m"])
def test_upload_requires_position_and_home(missing, monkeypatch):
    monkeypatch.setattr(mission_mavlink, "RESPONSE_TIMEOUT_S", 0.3)
    with pytest.raises(UavcvError, match=f"no {missing.removesuffix('_m')}"):
        run_rerouter(autopilot := ArduCopter(**{missing: None}))
    assert len(autopilot.mission) == SURVEY_ITEM_COUNT


def test_range_includes_return_to_autopilot_home():
    wrong_home = build_target(0, 0).location
    _, errors = run_rerouter(
        autopilot := ArduCopter(home_m=(-2000, 0)), range_m=500, home=wrong_home
    )
    assert "2 of 2 objects" in errors[0] and not autopilot.missions
    targets = [build_target(400, 0), build_target(-100, 50)]
    _, errors = run_rerouter(autopilot := ArduCopter(home_m=(-300, 0)), [targets], range_m=500)
    assert "1 of 2 objects" in errors[0] and get_waypoints_m(autopilot.mission) == [(-100, 50)]


def test_wired_trigger_is_not_scaled_as_a_coordinate():
    run_rerouter(autopilot := Px4(), uses_digicam=True)
    assert [item.x for item in autopilot.mission if item.command == 203] == [1, 1]


def test_known_object_matches_only_one_view_per_image():
    index = rerouting.TargetIndex(1)
    assert index.add_targets([build_target(0, 0, "a.jpg", 5)])
    neighbor, view = build_target(4, 0, "b.jpg", 5), build_target(0, 2, "b.jpg", 5)
    assert index.add_targets([neighbor, view]) == [neighbor]
    assert not index.add_targets([neighbor, view])
    distinct = [
        build_target(-2, 0, "c.jpg", 5, label="person"),
        build_target(0, -2, "d.jpg", 5, is_deduplicated=True),
        build_target(0, 40, "e.jpg", 100),
    ]
    assert index.add_targets(distinct) == distinct


def test_live_pipe_uploads_confident_objects_first_and_skips_reached_ones(environment):
    def send_and_wait(file, *records):
        print(to_json_lines(*records), file=file, flush=True)
        wait_until(lambda: "made current" in plan.stderr.readline())

    os.mkfifo("fused")
    confident, low_score = (
        make_located_record(0, 0, image="a.jpg"),
        make_located_record(10, 10, score=0.3, image="a.jpg"),
    )
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ArduCopter(home_m=(20, 20)) as autopilot:
        command = f"uavcv {COMMAND} {autopilot.connection} --fused fused >/dev/null"
        with (
            run_in_background(f"timeout --foreground 100 {command}", environment, **pipes) as plan,
            os.fdopen(os.open("fused", os.O_RDWR), "w") as fused,  # Does not wait for a reader.
        ):
            send_and_wait(plan.stdin, confident, low_score, make_metadata_record("a.jpg"))
            low_score["properties"]["source"] = "both"
            send_and_wait(fused, confident, low_score, make_metadata_record("a.jpg"))
            autopilot.reach_waypoint()
            objects = (
                make_located_record(0, 0.5, image="b.jpg"),
                make_located_record(20, 80, image="b.jpg"),
            )
            send_and_wait(plan.stdin, *objects, make_metadata_record("b.jpg"))
    assert [sorted(get_waypoints_m(mission)) for mission in autopilot.missions] == [
        [(0, 0)],
        [(0, 0), (10, 10)],
        [(10, 10), (20, 80)],
    ]
