from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image

from tests.support.scenes import (
    make_scene,
    make_terrain,
    read_tree,
    save_coco,
    save_photo,
    save_raster,
    save_voc,
    save_yolo,
)


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read().transpose(1, 2, 0)


def compute_mask_bounds(is_set):
    rows, columns = np.nonzero(is_set)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_only_train_split_is_augmented(uavcv):
    save_yolo(Path("d"), {"train": 3, "val": 2, "test": 1})
    assert len(uavcv("augment d -o out/").stdout.split()) == 15
    report = uavcv("stats out --json").json
    assert [split["pictures"] for split in report["splits"].values()] == [18, 2, 1]
    assert report["audit"]["duplicate_pictures"] == report["audit"]["leaks"] == []
    assert sorted(read_tree("out/images/val").values()) == sorted(
        read_tree("d/images/val").values()
    )
    uavcv("augment d -j 1 -o same/")
    uavcv("augment d --seed 1 -o other/")
    assert read_tree("out") == read_tree("same") != read_tree("other")


def test_many_images_give_the_same_tree_for_any_job_count(uavcv):
    save_yolo(Path("d"), {"train": 100, "val": 1})
    uavcv("augment d --times 2 -j 1 -o same/")
    uavcv("augment d --times 3 -j 2 -o out/")
    for _ in ("removes the second copies", "skips every copy"):
        assert len(uavcv("augment d --times 2 -j 2 -o out/").stdout.split()) == 100
        assert read_tree("out") == read_tree("same")


def test_boxes_fit_rotated_polygons(uavcv):
    ring = np.array([[40, 30], [75, 38], [52, 66]])
    pixels = cv2.fillPoly(
        make_scene(120, 90, []), [(ring * 16 - 8).astype(np.int32)], (240, 40, 40), shift=4
    )
    save_photo("d/a.png", pixels)
    save_coco(
        "d/labels.json", {"a.png": [{"segmentation": [ring.ravel().tolist()]}]}, size=(120, 90)
    )
    uavcv("augment d --times 11 --steps rotate,flip -o out/")
    records = uavcv("filter out").objects
    for record in records:
        assert np.allclose(
            record["box"],
            compute_mask_bounds(np.asarray(Image.open(record["image"]))[..., 0] > 150),
            atol=2,
        )
        assert record["area_px"] == pytest.approx(shapely.Polygon(ring).area, abs=0.02)
    assert len({Path(record["image"]).read_bytes() for record in records}) == 11


@pytest.mark.parametrize("box", [[50, 30, 80, 50], [0, 20, 30, 70]])
def test_box_bounds_transformed_object(uavcv, box):
    save_photo("d/a.png", make_scene(120, 90, [box]))
    save_voc("d/a.xml", [box])
    uavcv("augment d --times 5 --steps rotate,flip -o out/")
    for record in (records := uavcv("filter out").objects):
        assert np.allclose(
            record["box"],
            compute_mask_bounds(np.asarray(Image.open(record["image"]))[..., 0] > 150),
            atol=1.6,
        )
    assert len(records) == 5


def test_round_keeps_box_size(uavcv):
    save_photo("d/a.png", make_scene(90, 90, []))
    save_voc("d/a.xml", [[35, 35, 55, 55]])
    uavcv("augment d --times 2 --round -o out/")
    assert np.allclose(uavcv("filter out").boxes, [[35, 35, 55, 55]] * 2)


@pytest.mark.parametrize(
    ("dtype", "count", "max_value"), [("uint16", 3, 65535), ("uint16", 5, 4095), ("float32", 3, 1)]
)
def test_copies_keep_dtype_bands_and_nodata(uavcv, dtype, count, max_value):
    ramp = np.linspace(0.2, 0.7, 80 * 80).reshape(80, 80, 1) * np.linspace(1, 0.5, count)
    pixels = (ramp * max_value).astype(dtype)
    pixels[:8] = 0
    save_raster("d/a.tif", pixels, nodata=0, photometric="rgb")
    save_voc("d/a.xml", [[30, 30, 50, 50]])
    for path in (paths := uavcv("augment d -o out/").stdout.split()):
        copy = read_raster(path)
        assert (copy.dtype, copy.shape) == (pixels.dtype, pixels.shape) and (copy != pixels).any()
        assert len(np.unique(copy[..., 0])) > 1000 and copy.max() <= max_value
        assert "rotate" in path or ((copy == 0).all(axis=2) == (np.arange(80) < 8)[:, None]).all()
    assert len(paths) == 5


def test_steps_have_documented_effects(uavcv):
    save_photo("d/a.png", pixels := make_terrain(200, 200))
    save_voc("d/a.xml", [])
    _, flip, blur, noise, hsv = (
        np.asarray(Image.open(path)) for path in uavcv("augment d -o out/").stdout.split()
    )
    assert (flip == pixels[:, ::-1]).all()
    assert cv2.Laplacian(blur, cv2.CV_32F).std() < 0.7 * cv2.Laplacian(pixels, cv2.CV_32F).std()
    noise_pixels = noise[(noise != pixels).any(axis=2)]
    assert set(noise_pixels.ravel()) == {0, 255} and 0.009 < len(noise_pixels) / 200**2 <= 0.02
    before, after = (
        cv2.cvtColor(image / np.float32(255), cv2.COLOR_RGB2HSV) for image in (pixels, hsv)
    )
    assert 3 < abs(np.median((after[..., 0] - before[..., 0] + 180) % 360 - 180)) < 10.5


def test_rotated_copy_keeps_location(uavcv):
    save_raster("d/a.tif", make_scene(90, 90, [[50, 30, 60, 40]]))
    save_voc("d/a.xml", [[50, 30, 60, 40]])
    uavcv("augment d --times 3 -o out/")
    centroids = [
        shapely.geometry.shape(feature["geometry"]).centroid
        for feature in uavcv("filter out").features
        if feature["geometry"]
    ]
    assert (
        len(centroids) == 3
        and max(centroids[0].distance(centroid) for centroid in centroids) < 1e-7
    )


def test_invalid_arguments_are_rejected(uavcv):
    save_yolo(Path("d"), {"val": 1})
    assert uavcv("augment d -o out/", status=1).has_message("no split 'train'", "val")
    assert uavcv("augment d --steps shear -o out/", status=2).has_message("shear")
    assert uavcv("augment d --set angle=wide -o out/", status=2).has_message("angle")
