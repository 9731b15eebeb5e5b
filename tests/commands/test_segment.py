"""`uavcv segment`. Except in the last test, the model's mask is the bright pixels."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely

import uavcv as api
from tests.support.downloads import download_model
from tests.support.flights import SIZE, CameraPose, to_site_meters
from tests.support.sam import cache_sam_oracle
from tests.support.scenes import (
    make_metadata_record,
    make_record,
    save_photo,
    save_raster,
    save_voc,
    to_json_lines,
)

DISKS = np.array([[150, 60, 40], [50, 120, 25]])


@pytest.fixture(autouse=True, scope="module")
def sam_oracle(cache_directory):
    cache_sam_oracle()


def draw_disks(width, height, disks):
    y, x = np.ogrid[:height, :width]
    pixels = np.full((height, width, 3), 60, "uint8")
    for center_x, center_y, radius in disks:
        pixels[(x + 0.5 - center_x) ** 2 + (y + 0.5 - center_y) ** 2 < radius**2] = 200
    return pixels


def get_boxes(disks):
    return np.hstack([disks[:, :2] - disks[:, 2:], disks[:, :2] + disks[:, 2:]]).tolist()


def make_stream(image, disks):
    records = (make_record(image, box, plot=index) for index, box in enumerate(get_boxes(disks)))
    return to_json_lines(*records, make_metadata_record(image))


def compute_ious(polygons, expected):
    overlaps = shapely.area(shapely.intersection(polygons, expected))
    return overlaps / shapely.area(shapely.union(polygons, expected))


def to_polygons(objects):
    outlines = ({"type": "MultiPolygon", "coordinates": item["outline"]} for item in objects)
    return list(map(shapely.geometry.shape, outlines))


def to_circles(disks):
    return shapely.buffer(shapely.points(disks[:, :2]), disks[:, 2])


def test_raster_objects_of_all_sizes_get_polygons_in_input_order(uavcv):
    rng = np.random.default_rng(0)
    centers = rng.permutation(np.mgrid[30:1500:160, 30:700:160].reshape(2, -1).T)[:20]
    disks = np.vstack([np.column_stack([centers, rng.integers(15, 30, 20)]), [[1950, 400, 380]]])
    save_raster("ortho.tif", draw_disks(2400, 800, disks))
    result = uavcv("segment -j 2", stream := make_stream("ortho.tif", disks))
    assert [item["plot"] for item in result.objects] == list(range(len(disks)))
    assert [item["box"] for item in result.objects] == get_boxes(disks)
    assert compute_ious(to_polygons(result.objects), to_circles(disks)).min() > 0.94
    areas_m2 = [item["area_m2"] for item in result.objects]
    assert areas_m2 == pytest.approx(np.pi * (0.1 * disks[:, 2]) ** 2, rel=0.05)
    assert len(result.features[0]["geometry"]["coordinates"][0]) > 8
    assert uavcv("segment -j 1", stream).stdout == result.stdout


def test_point_gets_the_polygon_around_it(uavcv):
    save_raster("ortho.tif", draw_disks(200, 160, DISKS).astype("uint16") * 257)
    points = (DISKS[:, :2] + 5).tolist()
    records = [{"properties": {"image": "ortho.tif", "label": "tree", "point": p}} for p in points]
    stream = to_json_lines(*({"type": "Feature", "geometry": None} | r for r in records))
    objects = uavcv("segment", stream).objects
    assert [item["point"] for item in objects] == points
    assert compute_ious(to_polygons(objects), to_circles(DISKS)).min() > 0.95
    assert np.allclose([item["box"] for item in objects], get_boxes(DISKS), atol=1)


def test_located_photo_gets_new_geometry(uavcv):
    CameraPose(height=56).save_photo("a.jpg", draw_disks(*SIZE, DISKS))  # 10 cm per pixel.
    result = uavcv("segment", uavcv("locate", make_stream("a.jpg", DISKS)).stdout)
    expected = pytest.approx(np.pi * (0.1 * DISKS[:, 2]) ** 2, rel=0.03)
    assert [to_site_meters(feature).area for feature in result.features[:2]] == expected
    assert [item["area_m2"] for item in result.objects] == expected


def test_outlines_are_kept_and_empty_masks_become_boxes(uavcv):
    save_photo("a.png", draw_disks(200, 160, DISKS))
    triangle = [[[[110, 20], [190, 20], [190, 100], [110, 20]]]]
    boxes = [get_boxes(DISKS)[0], [0, 0, 20, 20], [300, 0, 320, 20]]
    records = [make_record("a.png", boxes[0], outline=triangle)]
    stream = to_json_lines(*records, *(make_record("a.png", box) for box in boxes[1:]))
    result = uavcv("segment", stream)
    outlined, blank, outside = result.objects
    assert outlined["outline"] == triangle and "outline" not in outside
    assert (blank["area_px"], blank["outline_score"]) == (400, 0)
    assert result.has_message("a.png: 1 objects are empty or outside it")
    replaced = uavcv("segment --replace", stream).objects[0]
    assert replaced["area_px"] == pytest.approx(np.pi * 40**2, rel=0.02)


def test_unreadable_image_does_not_stop_later_images(uavcv):
    save_photo("b.png", draw_disks(200, 160, DISKS))
    result = uavcv("segment", make_stream("a.png", DISKS) + make_stream("b.png", DISKS), status=1)
    assert result.has_message("a.png")
    assert [item["status"] for item in result.metadata_records] == ["failed", "ok"]
    assert len(to_polygons(result.objects)) == 2


def test_invalid_model_is_reported_once(uavcv):
    save_photo("a.png", draw_disks(200, 160, DISKS))
    result = uavcv("segment -m ./missing", make_stream("a.png", DISKS) * 2, status=1)
    assert result.has_message("./missing", "config.json")


def test_box_dataset_becomes_polygon_dataset(uavcv):
    save_photo("voc/train/a.png", draw_disks(200, 160, DISKS))
    save_voc("voc/train/a.xml", get_boxes(DISKS), filename="a.png")
    uavcv("segment voc -o coco/")  # VOC cannot store polygons.
    (path,) = Path("coco").rglob("[!.]*.json")
    rings = [item["segmentation"][0] for item in json.loads(path.read_text())["annotations"]]
    polygons = [shapely.Polygon(np.reshape(ring, (-1, 2))) for ring in rings]
    assert compute_ious(polygons, to_circles(DISKS)).min() > 0.95
    uavcv("segment voc --to yolo -o yolo/")
    assert len(Path("yolo/labels/train/a.txt").read_text().split()) > 30
    (sample,) = api.segment_detections(api.load_dataset("voc"))
    assert compute_ious(sample.objects.polygons, polygons).min() > 0.999


@pytest.mark.parametrize("format_name", ["yolo", "cvat", "labelstudio"])
def test_dataset_format_with_a_separate_writer_gets_polygons(uavcv, format_name):
    save_photo("voc/train/a.png", draw_disks(200, 160, DISKS))
    save_voc("voc/train/a.xml", get_boxes(DISKS), filename="a.png")
    uavcv(f"convert voc --to {format_name} -o boxes/")
    uavcv("segment boxes -o polygons/")
    polygons = api.load_dataset("polygons").objects.polygons
    assert compute_ious(polygons, to_circles(DISKS)).min() > 0.95


def test_sam_outlines_real_roofs(uavcv, shared_directory):
    model = download_model("facebook/sam2.1-hiera-tiny")
    paths = sorted((shared_directory / "data/tyrol-roofs-yoloseg/labels/val").iterdir())
    path = next(path for path in paths if path.read_text().count("\n0 ") >= 4)
    rows = (np.array(line.split(), float) for line in path.read_text().splitlines())
    roofs = [shapely.Polygon(640 * row[1:].reshape(-1, 2)) for row in rows if row[0] == 0]
    image = str(path.parents[2] / "images/val" / f"{path.stem}.jpg")
    stream = to_json_lines(*(make_record(image, roof.bounds) for roof in roofs))
    objects = uavcv(f"segment -m {model}", stream).objects
    assert compute_ious(to_polygons(objects), shapely.make_valid(roofs)).mean() > 0.85
