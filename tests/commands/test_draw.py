"""Overlays."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from tests.support.scenes import (
    BACKGROUND,
    make_feature_collection,
    make_metadata_record,
    make_record,
    make_scene,
    save_photo,
    save_raster,
    save_voc,
    to_json_lines,
)

BOX, YELLOW = [100, 240, 140, 280], [255, 214, 0]


def read_pixels(path):
    return np.asarray(Image.open(path))


def test_draw_changes_only_box_and_caption_pixels(run_detect, uavcv):
    stream = run_detect(save_raster("a.tif", make_scene(300, 400, [BOX]))).stdout
    save_voc("a.xml", [[200, 50, 250, 90]])
    assert uavcv("draw --truth a.xml -o out.png", stream).stdout == "out.png\n"
    overlay = read_pixels("out.png")
    assert overlay[260, 100].tolist() == overlay[279, 120].tolist() == YELLOW
    assert overlay[70, 200].tolist() == [0, 224, 255]
    assert (overlay[228:238, 102:138] != BACKGROUND).any()  # The caption.
    assert (overlay[300:] == BACKGROUND).all()


def test_tiff_keeps_georeference_and_matches_png(run_detect, uavcv):
    stream = run_detect(
        save_raster("a.tif", make_scene(300, 600, [BOX], dtype="uint16") * 16)
    ).stdout
    for options in ("-o out.png", "-o out.tif", "-o half.tif --max-size 300"):
        uavcv(f"draw {options}", stream)
    with rasterio.open("a.tif") as a, rasterio.open("out.tif") as b, rasterio.open("half.tif") as c:
        assert (a.crs, a.bounds) == (b.crs, b.bounds) == (c.crs, c.bounds)
        assert (b.read().transpose(1, 2, 0) == read_pixels("out.png")).all()
        assert c.read()[:, 130, 50].tolist() == YELLOW
    assert read_pixels("out.png")[0, 0].tolist() == pytest.approx(BACKGROUND, abs=1)


def test_map_objects_are_drawn_over_raster(run_detect, uavcv):
    stream = run_detect(save_raster("a.tif", make_scene(300, 400, [BOX])))
    Path("map.geojson").write_text(
        make_feature_collection(stream.features[0]["geometry"]["coordinates"][0])
    )
    assert uavcv("draw map.geojson -o out.png", status=1).has_message("--images")
    uavcv("draw map.geojson --images a.tif -o out.png")
    assert read_pixels("out.png")[260, 100].tolist() != read_pixels("out.png")[260, 110].tolist()


def test_draw_handles_moved_missing_and_resized_images(uavcv):
    save_photo("new/a.png", make_scene(300, 400, []))
    stream = to_json_lines(
        make_record("old/a.png", BOX), make_metadata_record("old/a.png", width=300, height=400)
    )
    assert uavcv("draw -o out.png", stream, 1).has_message("old/a.png", "--images")
    assert uavcv("draw -o out/ --images new", stream).stdout == "out/a.png\n"
    assert uavcv("draw -o x.png --images new", stream.replace("300", "600"), 1).has_message(
        "300 x 400"
    )


def test_multiple_images_require_directory_and_accept_any_order(uavcv):
    save_photo("a.png", make_scene(300, 400, []))
    save_photo("b.png", make_scene(300, 400, []))
    stream = to_json_lines(
        make_record("a.png", BOX), make_record("b.png", BOX), make_record("a.png", [9, 99, 49, 139])
    )
    assert uavcv("draw -o x.png", stream, 2).has_message("directory")
    assert uavcv("draw -o out/", stream).stdout == "out/a.png\nout/b.png\n"
    overlay = read_pixels("out/a.png")
    assert overlay[260, 100].tolist() == overlay[120, 9].tolist() != list(BACKGROUND)


def test_split_selects_ground_truth_and_images(uavcv):
    for split in ("train", "test"):
        save_photo(f"data/{split}/a.png", make_scene(300, 400, []))
        save_voc(f"data/{split}/a.xml", [[200, 50, 250, 90]] if split == "test" else [BOX])
    train_line, test_line = (
        to_json_lines(make_record(f"data/{name}/a.png", BOX)) for name in ("train", "test")
    )
    command = "draw --truth data --split test -o out.png"
    uavcv(command, train_line + test_line)
    assert read_pixels("out.png")[70, 200].tolist() == [0, 224, 255]
    assert uavcv(command, train_line, 1).has_message("shares no image", "test")
    assert uavcv("draw data --truth data --split test -o out/").stdout == "out/test/a.png\n"


@pytest.mark.parametrize(
    ("size", "options", "expected"), [(400, "", 3), (3000, "", 7), (400, "--line-width 8", 9)]
)
def test_line_width_follows_image_size(uavcv, size, options, expected):
    save_photo("a.png", make_scene(size, 300, []))
    stream = to_json_lines(make_record("a.png", [100, 100, 200, 200]))
    uavcv(f"draw -o out.png --no-captions {options}", stream)
    assert (read_pixels("out.png")[150, :150] == YELLOW).all(axis=1).sum() == expected


@pytest.mark.parametrize(
    ("side", "options", "has_dots"),
    [(6, "", True), (6, "--no-centers", False), (16, "", False), (16, "--centers", True)],
)
def test_dense_scene_is_drawn_as_centers(uavcv, side, options, has_dots):
    save_photo("a.png", make_scene(1000, 60, []))
    records = [make_record("a.png", [x, 20, x + side, 20 + side]) for x in range(0, 1000, 20)]
    uavcv(f"draw -o out.png --no-captions {options}", to_json_lines(*records))
    overlay = read_pixels("out.png")
    assert (overlay[20 + side // 2, 100 + side // 2].tolist() == YELLOW) == has_dots
    assert (overlay[20, 100].tolist() == YELLOW) != has_dots
