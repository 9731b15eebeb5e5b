"""Oriented boxes in label formats, and through the commands that move labels."""

import json
import math
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import shapely
from PIL import Image

from tests.support.oriented import (
    compute_corners,
    compute_polygon_iou,
    compute_red_fraction,
    make_oriented_scene,
    make_shape_record,
)
from tests.support.scenes import save_coco, save_photo, save_raster, to_json_lines, write_text

CORNERS = compute_corners(100, 50, 50, 20, 30)
OVERHANGING_CORNERS = compute_corners(12, 20, 40, 14, 140)
FLAT_CORNERS = CORNERS.ravel().tolist()
FORMATS = ("dota", "yolo-obb", "coco", "voc", "geojson", "cvat", "labelstudio", "labelme", "csv")
RADIANS = math.radians(30)


@pytest.fixture
def stream():
    boxes = (CORNERS, OVERHANGING_CORNERS)
    save_raster("a.tif", make_oriented_scene(200, 100, boxes))
    return to_json_lines(
        *(make_shape_record("a.tif", "small car", oriented_box=c.tolist()) for c in boxes)
    )


def assert_oriented_boxes(objects, *expected_boxes):
    for record, corners in zip(objects, expected_boxes, strict=True):
        actual = np.array(record["oriented_box"])
        assert compute_polygon_iou(actual, corners) > 0.999
        assert record["box"] == pytest.approx([*actual.min(axis=0), *actual.max(axis=0)])


@pytest.mark.parametrize("output", [*(f"out/ --to {name}" for name in FORMATS), "out.gpkg"])
def test_round_trip_keeps_corners_and_class(uavcv, stream, output):
    uavcv(f"convert -o {output}", stream)
    objects = uavcv(f"filter {output.split()[0]}").objects
    assert_oriented_boxes(objects, CORNERS, OVERHANGING_CORNERS)
    assert {record["label"] for record in objects} == {"small car"}


@pytest.mark.parametrize(
    "text",
    [
        "imagesource:GoogleEarth\r\ngsd:null\r\n{} {} {} {} {} {} {} {} car 0\r\n",
        "\ufeff{}, {}, {}, {}, {}, {}, {}, {}, car\n\n",
    ],
)
def test_dota_variants(uavcv, text):
    save_photo("d/train/images/a.png", make_oriented_scene(200, 100, []))
    write_text("d/train/labelTxt/a.txt", text.format(*FLAT_CORNERS))
    write_text("d/data.yaml", "train: train/images\nnames: [car]")  # As Roboflow exports it.
    assert_oriented_boxes(uavcv("filter d").objects, CORNERS)


def test_dota_difficult_is_ignored_and_bad_row_names_its_line(uavcv):
    write_text("d/labelTxt/a.txt", "0 0 9 0 9 9 0 9 car 1\n")
    assert uavcv("filter d").objects[0]["ignore"]
    write_text("d/labelTxt/a.txt", "0 0 9 0 9 9 0 9 car 1\n0 0 9 0 9 9 0 car 1\n")
    assert uavcv("filter d", status=1).has_message("a.txt: line 2")


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [100, 50, 50, 20, RADIANS]},
        {"bbox": [100, 50, 50, 20, -30], "bbox_mode": 4},
        {"bbox": [75, 40, 50, 20, -RADIANS], "segmentation": [FLAT_CORNERS]},
        {"bbox": [75, 40, 50, 20], "attributes": {"rotation": 30}},
        {"bbox": [0, 0, 1, 1], "rbox": [100, 50, 50, 20, RADIANS]},
        {"rbox": [100, 50, 50, 20, RADIANS], "poly": FLAT_CORNERS},
    ],
)
def test_coco_variants(uavcv, annotation):
    save_coco("a.json", {"a.jpg": [annotation]}, size=(200, 100))
    assert_oriented_boxes(uavcv("filter a.json").objects, CORNERS)


def test_coco_angle_in_degrees_needs_its_convention(uavcv):
    save_coco("a.json", {"a.jpg": [{"bbox": [100, 50, 50, 20, 30]}]})
    assert uavcv("filter a.json", status=1).has_message("annotation 1", "bbox_mode")


def test_rolabelimg(uavcv):
    fields = f"<cx>100</cx><cy>50</cy><w>50</w><h>20</h><angle>{RADIANS}</angle>"
    item = f"<object><type>robndbox</type><name>car</name><robndbox>{fields}</robndbox></object>"
    write_text("a.xml", f"<annotation>{item}</annotation>")
    (record,) = uavcv("filter a.xml").objects
    assert_oriented_boxes([record], CORNERS)
    assert "type" not in record


@pytest.mark.parametrize(
    ("other_row", "is_oriented"), [("", True), ("0 0 0 .2 0 .3 .1 .2 .2 0 .2", False)]
)
def test_yolo_rows_are_oriented_if_all_are_rectangles(uavcv, other_row, is_oriented):
    save_photo("d/images/a.png", make_oriented_scene(200, 100, []))
    row = " ".join(map(str, (CORNERS / [200, 100]).ravel()))
    write_text("d/labels/a.txt", f"0 {row}\n{other_row}")
    assert ("oriented_box" in uavcv("filter d").objects[0]) == is_oriented
    assert_oriented_boxes(uavcv("filter d --from yolo-obb").objects[:1], CORNERS)


def test_yolo_obb_clips_only_what_ultralytics_would_reject(uavcv, stream):
    outside = make_shape_record("a.tif", oriented_box=compute_corners(-5, 50, 60, 9, 20).tolist())
    result = uavcv("convert --to yolo-obb -o out/ --json", stream + to_json_lines(outside))
    assert result.json["losses"] == {"overhang": 1}
    corners = np.loadtxt("out/labels/a.txt")[:, 1:].reshape(-1, 4, 2)
    assert ((corners.min(axis=1) + corners.max(axis=1)) > 0).all()


def test_gis_geometry_is_the_rotated_rectangle(uavcv, stream):
    uavcv("convert -o out.gpkg", stream)
    metadata, _, shapes, columns = pyogrio.raw.read("out.gpkg")
    shape = shapely.from_wkb(shapes[0])
    assert shape.area / shape.envelope.area == pytest.approx(0.44, abs=0.02)
    assert columns[list(metadata["fields"]).index("area_m2")][0] == pytest.approx(10, abs=0.05)


@pytest.mark.parametrize("command", ["tile --size 64 --format png", "augment --steps flip,rotate"])
def test_boxes_follow_the_pixels_and_stay_rectangles(uavcv, stream, command):
    uavcv("convert --to yolo-obb -o in/", stream)
    uavcv(f"{command} in -o out/")
    objects = uavcv("filter out").objects
    assert len(objects) > 2
    for record in objects:
        corners = np.array(record["oriented_box"])
        assert compute_red_fraction(np.asarray(Image.open(record["image"])), corners) > 0.95
        first_diagonal, second_diagonal = np.hypot(*(corners[:2] - corners[2:]).T)
        assert first_diagonal == pytest.approx(second_diagonal, abs=0.01)


def test_clean_keeps_a_box_with_one_corner_outside(uavcv, stream):
    uavcv("convert --to dota -o in/", stream)
    uavcv("clean in -o out/")
    assert_oriented_boxes(uavcv("filter out").objects, CORNERS, OVERHANGING_CORNERS)
    assert uavcv("stats out --json").json["oriented_boxes"] == 2


def test_draw_follows_the_rotated_edges(uavcv, stream):
    uavcv("draw -o out.png --no-captions --line-width 1", stream)
    is_drawn = (np.asarray(Image.open("out.png")) != np.asarray(Image.open("a.tif"))).any(axis=2)
    edges = shapely.MultiPolygon([[CORNERS], [OVERHANGING_CORNERS]]).boundary
    distances = shapely.distance(edges, shapely.points(np.argwhere(is_drawn)[:, ::-1] + 0.5))
    assert len(distances) > 150 and distances.max() < 2


@pytest.mark.parametrize("value", [[[0, 0], [1, 1]], [["0", "0"]] * 4, 7])
def test_malformed_oriented_box_is_rejected(uavcv, value):
    Path("a.geojsonl").write_text(json.dumps(make_shape_record("a.tif", oriented_box=value)))
    assert uavcv("filter a.geojsonl", status=1).has_message("a.geojsonl", "oriented_box")
