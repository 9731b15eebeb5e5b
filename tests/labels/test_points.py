"""Points in label formats, and through the commands that move and count labels."""

import numpy as np
import pytest
import shapely
from PIL import Image

from tests.support.flights import CameraPose, compute_centroids
from tests.support.oriented import make_shape_record, save_stem_map
from tests.support.scenes import make_record, make_scene, save_raster, to_json_lines

FORMATS = ("coco", "geojson", "cvat", "labelstudio", "labelme", "csv")
POINTS = [[20.0, 30.0], [64.0, 64.0], [100.0, 90.0]]


@pytest.fixture
def stream():
    squares = [[int(x) - 2, int(y) - 2, int(x) + 2, int(y) + 2] for x, y in POINTS]
    save_raster("a.tif", make_scene(128, 128, squares))
    return to_json_lines(*(make_shape_record("a.tif", "tree", point=point) for point in POINTS))


def get_points(result):
    return np.array([record["point"] for record in result.objects])


@pytest.mark.parametrize(
    "output", [*(f"out/ --to {name}" for name in FORMATS), "out.json", "out.gpkg"]
)
def test_round_trip(uavcv, stream, output):
    uavcv(f"convert -o {output}", stream)
    result = uavcv(f"filter {output.split()[0]}")
    assert get_points(result) == pytest.approx(np.array(POINTS)) and not result.stderr


def test_stem_map_is_projected_and_keeps_its_attributes(uavcv, stream):
    shapes = [shapely.Point(*POINTS[0], 31), shapely.MultiPoint([*POINTS[1:], [500, 500]])]
    save_stem_map("stems.gpkg", shapes, point=["P1", "P2"])
    uavcv("convert stems.gpkg --images a.tif -o out.geojsonl")
    result = uavcv("filter out.geojsonl")
    assert get_points(result) == pytest.approx(np.array(POINTS), abs=0.02)
    assert [record["point_name"] for record in result.objects] == ["P1", "P2", "P2"]
    assert result.features[0]["geometry"]["type"] == "Point"


def test_format_without_points_refuses_to_make_them_background(uavcv, stream):
    assert uavcv("convert --to yolo -o out/", stream, status=1).has_message("3 objects", "points")
    car = to_json_lines(make_record("a.tif", [1, 1, 9, 9], "car"))
    assert "omitted" in uavcv("convert --to voc -o out/", stream + car).stderr
    assert uavcv("filter out").boxes == [[1, 1, 9, 9]]


@pytest.mark.parametrize(
    ("command", "count"),
    [("tile --size 64", 3), ("augment --steps flip,rotate --times 3", 9), ("clean", 3)],
)
def test_points_follow_the_pixels(uavcv, stream, command, count):
    uavcv("convert -o in/", stream)
    uavcv(f"{command} in -o out/")
    objects = uavcv("filter out").objects
    assert len(objects) == count == uavcv("stats out --json").json["points"]
    for record in objects:
        assert Image.open(record["image"]).getpixel(tuple(map(int, record["point"])))[0] > 200


def test_assess_counts_points(uavcv, stream):
    uavcv("convert -o points.gpkg", stream)
    cells = uavcv("assess points.gpkg --grid 100").features
    assert sum(cell["properties"]["count"] for cell in cells) == 3


def test_locate_gives_point_geometry(uavcv):
    pose, ground_point = CameraPose(), np.array([[3.0, 4, 0]])
    pose.save_photo("a.jpg")
    record = make_shape_record("a.jpg", point=pose.project_points(ground_point)[0].tolist())
    feature = uavcv("locate", to_json_lines(record)).features[0]
    assert feature["geometry"]["type"] == "Point"
    assert compute_centroids([feature]) == pytest.approx(ground_point[:, :2], abs=0.02)


def test_draw_marks_points(uavcv, stream):
    uavcv("draw -o out.png --no-captions --line-width 1", stream)
    is_drawn = (np.asarray(Image.open("out.png")) != np.asarray(Image.open("a.tif"))).any(axis=2)
    offsets = np.argwhere(is_drawn)[:, None, ::-1] - np.array(POINTS)
    is_near = np.linalg.norm(offsets, axis=2) < 6
    assert is_near.any(axis=1).all() and (is_near.sum(axis=0) > 40).all()
