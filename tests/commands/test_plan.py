"""Tests of `plan`: coverage, route lengths and file format compatibility."""

import json
import zipfile
from itertools import pairwise, permutations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from pymavlink import mavutil
from pymavlink.mavwp import MAVWPLoader
from shapely.affinity import rotate

from tests.support.flights import (
    FOCAL_PX,
    SIZE,
    CameraPose,
    make_located_record,
    save_shapes,
    to_site_meters,
)
from tests.support.scenes import to_json_lines
from uavcv.mission.revisit import solve_tour

COMB = (
    shapely.box(0, 0, 300, 220)
    - shapely.box(60, 70, 110, 300)
    - shapely.box(116, 90, 230, 300)
    - shapely.Point(200, 45).buffer(20)
)
STAR = shapely.Polygon(
    [(r * np.cos(n * np.pi / 5), r * np.sin(n * np.pi / 5)) for n, r in enumerate([200, 50] * 5)]
)
DISJOINT = shapely.MultiPolygon([shapely.box(0, 0, 90, 60), shapely.box(150, 10, 200, 160)])


def group_waypoints_by_flight(result):
    """Return each flight's waypoints as (position in meters, properties) pairs."""
    points = [f for f in result.features if f["properties"]["kind"] == "waypoint"]
    flight_numbers = sorted({f["properties"]["flight"] for f in points})
    return [
        [
            (np.array(to_site_meters(f).coords[0]), f["properties"])
            for f in points
            if f["properties"]["flight"] == n
        ]
        for n in flight_numbers
    ]


@pytest.mark.parametrize(
    ("area", "drone_count"), [(rotate(COMB, 25), 1), (COMB, 3), (STAR, 2), (DISJOINT, 1)]
)
def test_survey_covers_area_from_inside_with_balanced_flights(uavcv, area, drone_count):
    save_shapes("area.geojson", area)
    options = f"--gsd 0.06 --side-overlap 30 --front-overlap 70% --drones {drone_count}"
    flights = group_waypoints_by_flight(
        uavcv(f"plan survey area.geojson --camera {CameraPose().save_photo('a.jpg')} {options}")
    )
    photos, lengths = [], []
    for flight in flights:
        path = shapely.LineString([point for point, _ in flight])
        lengths.append(path.length)
        assert area is DISJOINT or area.covers(path)
        for (start, properties), (end, _) in pairwise(flight):
            assert properties["height_m"] == pytest.approx(0.06 * FOCAL_PX)
            if step := properties["photo_every_m"]:
                assert step == pytest.approx(0.3 * 0.06 * SIZE[1])
                direction = (end - start) / (compute_length := np.hypot(*(end - start)))
                for point in start + np.arange(0, compute_length, step)[:, None] * direction:
                    centerline = shapely.LineString(
                        [point - direction * 0.03 * SIZE[1], point + direction * 0.03 * SIZE[1]]
                    )
                    photos.append(centerline.buffer(0.03 * SIZE[0], cap_style="flat"))
    assert area.difference(shapely.union_all(photos)).area < 0.001 * area.area
    assert len(flights) == drone_count and max(lengths) < 1.15 * min(lengths)
    assert sum(lengths) < 2.2 * area.area / (0.7 * 0.06 * SIZE[0])


def test_height_is_required_and_options_are_validated(uavcv):
    save_shapes("area.geojson", COMB)
    assert uavcv("plan survey area.geojson --camera mavic-3e", status=2).has_message("--height")
    assert uavcv("plan revisit", status=2).has_message("--height")
    assert uavcv("plan survey area.geojson --camera brownie --height 50", status=2).has_message(
        "mavic-3e"
    )
    assert uavcv(
        "plan survey area.geojson --camera mini-2 --height 50 --side-overlap 0.7", status=2
    ).has_message("percent")


def test_tour_is_within_10_percent_of_optimum():
    def compute_length(points):
        return np.hypot(*np.diff(np.pad(points, ((1, 1), (0, 0))), axis=0).T).sum()

    for points in np.random.default_rng(0).uniform(-1, 1, (5, 6, 2)):
        assert compute_length(points[solve_tour(points)]) < 1.1 * min(
            map(compute_length, permutations(points))
        )


def test_revisit_selects_low_scores_within_range(uavcv):
    rng = np.random.default_rng(0)
    points, scores = rng.uniform(0, 300, (80, 2)), rng.uniform(0.2, 1, 80)
    stream = to_json_lines(
        *(
            make_located_record(*item, score=score)
            for item, score in zip(points, scores, strict=True)
        )
    )
    command = "plan revisit --height 15 --max-score 0.6 --range 1100 --home=-33.9,151.2"
    flights = group_waypoints_by_flight(uavcv(command, stream + stream))
    visited = np.array(
        [point for flight in flights for point, properties in flight if properties["photo"]]
    )
    assert np.sort(visited, axis=0) == pytest.approx(
        np.sort(points[scores <= 0.6], axis=0), abs=0.01
    )
    assert 1 < len(flights) < 4
    assert all(
        shapely.LineString([(0, 0), *(p for p, _ in item), (0, 0)]).length <= 1100
        for item in flights
    )
    assert uavcv(f"{command} -o a.plan", stream).stdout.split() == [
        f"a-{n + 1}.plan" for n in range(len(flights))
    ]
    assert uavcv(f"{command} --range 300", stream, status=1).has_message("--range 300")


@pytest.fixture
def mission_files(uavcv):
    save_shapes("area.geojson", shapely.box(0, 0, 80, 50))
    for suffix in ("plan", "waypoints", "kmz"):
        uavcv(
            f"plan revisit --height 20 -o r.{suffix}",
            to_json_lines(make_located_record(0, 0), make_located_record(30, 5)),
        )
        uavcv(f"plan survey area.geojson --camera 'DJI Mavic 3E' --height 40 -o s.{suffix}")


def test_waypoints_file_loads_in_pymavlink_and_matches_plan(mission_files, monkeypatch):
    monkeypatch.setenv("MAVLINK20", "1")  # Other tests may have set it since pymavlink loaded.
    mavutil.set_dialect("common")
    for name, commands in {
        "r": [22, 178, 205, 16, 2000, 16, 2000, 20],
        "s": [22, 178, 205, *[16, 206] * 6, 20],
    }.items():
        (loader := MAVWPLoader()).load(f"{name}.waypoints")
        items = json.loads(Path(f"{name}.plan").read_text())["mission"]["items"]
        assert (
            [item.command for item in loader.wpoints[1:]]
            == [item["command"] for item in items]
            == commands
        )
        assert [[item.x, item.y, item.z] for item in loader.wpoints[1:]] == [
            item["params"][4:] for item in items
        ]
        assert [loader.wp(0).x, loader.wp(0).y] == pytest.approx([-33.9, 151.2], abs=1e-3)


def test_plan_and_kmz_match_reference_file_structure(mission_files, shared_directory):
    def list_key_paths(value, path=""):
        children = (
            value.items()
            if isinstance(value, dict)
            else [("", item) for item in value]
            if isinstance(value, list)
            else ()
        )
        return {path}.union(*(list_key_paths(child, f"{path}/{key}") for key, child in children))

    def list_tag_paths(element, path=""):
        return {path}.union(*(list_tag_paths(child, f"{path}/{child.tag}") for child in element))

    directory = shared_directory / "data/telemetry-and-plans"
    reference = zipfile.ZipFile(directory / "wpml/Seed.kmz")
    for name in "rs":
        plan = json.loads(Path(f"{name}.plan").read_text())
        assert list_key_paths(plan) == list_key_paths(
            json.loads((directory / "qgc/qgroundcontrol_sample.plan").read_text())
        )
        archive = zipfile.ZipFile(f"{name}.kmz")
        assert archive.namelist() == reference.namelist()
        for member in reference.namelist():
            root = ElementTree.fromstring(archive.read(member))
            missing_tags = list_tag_paths(
                ElementTree.fromstring(reference.read(member))
            ) - list_tag_paths(root)
            assert all("payloadParam/" in item for item in missing_tags)  # Lidar settings.
            assert root.find(".//{*}coordinates").text.startswith("151.2")
            assert "takePhoto" in [item.text for item in root.iterfind(".//{*}actionActuatorFunc")]
