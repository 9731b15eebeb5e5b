"""`plan`: holes, storage limits, DJI models, omitted objects, and files of earlier plans."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from tests.support.flights import SITE_TO_LONLAT, make_located_record, save_shapes, to_lonlat
from tests.support.scenes import make_metadata_record, to_json_lines
from uavcv.mission.cameras import CameraSpec
from uavcv.mission.geofence import Geofence
from uavcv.mission.items import encode_waypoints
from uavcv.mission.revisit import RevisitPlanner
from uavcv.mission.route import Waypoint
from uavcv.mission.survey import SurveyPlanner

SURVEY = "plan survey area.geojson --height 40 --camera"
REVISIT = "plan revisit --height 20"


@pytest.fixture(autouse=True)
def save_area():
    save_shapes("area.geojson", shapely.box(0, 0, 120, 100))


def read_items(path):
    return json.loads(Path(path).read_text())["mission"]["items"]


def read_waylines(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("wpmz/waylines.wpml").decode()


def list_plans():
    return sorted(path.name for path in Path().glob("*.plan"))


def convert_to_meters(locations):
    return np.column_stack(SITE_TO_LONLAT.transform(*np.transpose(locations), direction="INVERSE"))


@pytest.mark.parametrize("seed", range(6))
def test_no_leg_crosses_a_hole_and_flights_fit_their_limits(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(20, 220, (3, 2))
    holes = shapely.union_all(shapely.box(*corners.T, *(corners + rng.uniform(20, 60, 2)).T))
    area = (shapely.box(0, 0, 300, 300) | shapely.box(330, 0, 400, 200)) - holes
    area_lonlat = shapely.transform(area, to_lonlat)
    home = tuple(to_lonlat([(5, 150), (-80, 120), (150, -4)][seed % 3])[0])
    points = rng.uniform(0, 400, (40, 2))
    stops = [
        Waypoint(tuple(location), takes_photo=True)
        for location in to_lonlat(points[shapely.contains_xy(area, *points.T)])
    ]
    revisits = RevisitPlanner(20, 5, 1500, 0.01, home, Geofence(area_lonlat), 30).plan_routes(stops)
    visited = [
        point.location for route in revisits for point in route.waypoints if point.takes_photo
    ]
    assert sorted(visited) == sorted(stop.location for stop in stops)
    assert all(sum(route.leg_lengths_m) <= 1500.01 for route in revisits)
    options = {
        "camera_spec": CameraSpec(4000, 3000, 2800),
        "height_m": 60,
        "home": home,
        "drone_count": 2,
    }
    surveys = SurveyPlanner(**options, max_items=30).plan_routes(area_lonlat)
    unsplit = SurveyPlanner(**options).plan_routes(area_lonlat)
    assert sum(route.photo_count for route in surveys) == sum(
        route.photo_count for route in unsplit
    )
    for route in (*revisits, *surveys):
        assert len(encode_waypoints(route).splitlines()) - 1 <= 30
        path = shapely.LineString(convert_to_meters(route.locations))
        assert not path.intersects(holes.buffer(-0.1))


def test_polygon_inside_a_hole_is_an_error(uavcv):
    ring = shapely.box(0, 0, 200, 200) - shapely.box(50, 50, 150, 150)
    save_shapes("area.geojson", ring, shapely.box(80, 80, 120, 120))
    assert uavcv(f"{SURVEY} mini-2", status=1).has_message("area.geojson", "hole")


def test_survey_that_would_miss_part_of_the_area_is_an_error(uavcv):
    save_shapes("area.geojson", shapely.box(0, 0, 50, 50), shapely.box(200, 0, 300, 0.9))
    assert uavcv(f"{SURVEY} mini-2").features  # A sliver narrower than the margins is ignored.
    teeth = [shapely.box(x, 0, x + 1.5, 90) for x in range(0, 800, 4)]
    save_shapes("area.geojson", shapely.union_all([shapely.box(0, -20, 800, 0), *teeth]))
    assert uavcv(f"{SURVEY} mini-2", status=1).has_message("too narrow")


def test_mavlink_files_are_split_at_500_items(uavcv):
    stream = to_json_lines(
        *(make_located_record(5 * (index % 20), 5 * (index // 20)) for index in range(300))
    )
    missions = list(map(read_items, uavcv(f"{REVISIT} -o a.plan", stream).stdout.split()))
    assert len(missions) == 2 and max(map(len, missions)) <= 500
    assert sum(item["command"] == 2000 for items in missions for item in items) == 300


def test_wired_trigger_uses_digicam_control(uavcv):
    uavcv(f"{REVISIT} --trigger wired -o a.plan", to_json_lines(make_located_record(0, 0)))
    photo_item = read_items("a.plan")[-2]
    assert (photo_item["command"], photo_item["params"]) == (203, [0, 0, 0, 0, 1, 0, 0])


def test_default_survey_speed_respects_photo_interval(uavcv):
    route, *waypoints = uavcv("plan survey area.geojson --camera mini-2 --height 15").features
    interval_s = waypoints[0]["properties"]["photo_every_m"] / route["properties"]["speed_m_s"]
    assert interval_s == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("options", ["", "--home=-33.9,151.2 --range 250"])
def test_every_kmz_has_two_waypoints(uavcv, options):
    stream = to_json_lines(
        make_located_record(100, 0), *[make_located_record(-100, 0)] * bool(options)
    )
    paths = uavcv(f"{REVISIT} {options} -o a.kmz", stream).stdout.split()
    assert len(paths) == 1 + bool(options)
    for waylines in map(read_waylines, paths):
        assert len(set(re.findall("<coordinates>(.*)<", waylines))) == 2
        assert waylines.count("takePhoto") == 1


@pytest.mark.parametrize(
    ("camera", "expected"),
    [("mavic-3m", "77 2 68"), ("zenmuse-p1 --aircraft m350", "89 0 50"), ("m3t.jpg", "77 1 67")],
)
def test_kmz_model_follows_camera(uavcv, camera, expected):
    exif = Image.Exif()
    exif.update({0x010F: "DJI", 0x0110: "M3T", 0x8769: {0xA405: 24}})
    Image.new("RGB", (400, 300)).save("m3t.jpg", exif=exif)
    uavcv(f"{SURVEY} {camera} -o a.kmz")
    values = re.findall(r"(?:drone|droneSub|payload)EnumValue>(\d+)", read_waylines("a.kmz"))
    assert values == expected.split()


@pytest.mark.parametrize("camera", ["mini-2", "zenmuse-p1", "mavic-3m --aircraft m300"])
def test_kmz_without_matching_aircraft_is_an_error(uavcv, camera):
    assert uavcv(f"{SURVEY} {camera} -o a.kmz", status=2).has_message("--aircraft")


def test_new_plan_removes_files_of_earlier_plan(uavcv):
    Path("a-2024.plan").write_text("unrelated")
    for drone_count, expected in [(1, ""), (3, "-1 -2 -3"), (2, "-1 -2"), (1, "")]:
        uavcv(f"{SURVEY} mini-2 --drones {drone_count} -o a.plan")
        assert set(list_plans()) == {f"a{n}.plan" for n in (*expected.split(" "), "-2024")}


@pytest.mark.parametrize("name", ["a-1.plan", "a-3.plan"])
def test_edited_flight_file_is_never_replaced_or_removed(uavcv, name):
    uavcv(f"{SURVEY} mini-2 --drones 3 -o a.plan")
    Path(name).write_text("edited")
    expected = {path: Path(path).read_bytes() for path in list_plans()}
    assert uavcv(f"{SURVEY} mini-2 --drones 2 -o a.plan", status=1).stderr.count(name) == 1
    assert {path: Path(path).read_bytes() for path in list_plans()} == expected


def test_area_file_is_not_removed_as_an_earlier_plan(uavcv):
    with zipfile.ZipFile("a-1.kmz", "w") as archive:
        ring = " ".join(f"{x},{y}" for x, y in to_lonlat([(0, 0), (90, 0), (90, 90), (0, 0)]))
        boundary = f"<outerBoundaryIs><LinearRing><coordinates>{ring}</coordinates></LinearRing>"
        polygon = f"<Polygon>{boundary}</outerBoundaryIs></Polygon>"
        archive.writestr("doc.kml", f"<kml><Placemark>{polygon}</Placemark></kml>")
    command = "plan survey a-1.kmz --height 40 --camera mavic-3e --drones 2 -o a.kmz"
    assert "a-1.kmz: named like a flight" in uavcv(command, status=1).stderr


def test_empty_input_keeps_earlier_plan_but_no_objects_removes_it(uavcv):
    uavcv(f"{REVISIT} -o a.plan", to_json_lines(make_located_record(0, 0)))
    assert uavcv(f"{REVISIT} -o a.plan", status=1).has_message("empty") and list_plans()
    uavcv(f"{REVISIT} -o a.plan", to_json_lines(make_metadata_record("a.jpg")))
    assert not list_plans()


def test_unlocated_objects_make_the_plan_partial(uavcv):
    unlocated = make_located_record(9, 9) | {"geometry": None}
    unlocated["properties"]["unplaced"] = "above the horizon"
    stream = to_json_lines(make_located_record(0, 0), unlocated)
    assert "--skip-unlocated" in uavcv(f"{REVISIT} -o a.plan", stream, status=1).stderr
    assert not list_plans() and Path("a.plan.partial").exists()
    uavcv(f"{REVISIT} --skip-unlocated -o a.plan", stream)
    assert list_plans() == ["a.plan"]
