"""Guards against misleading labels and metrics: partial labeling, mismatched files and copies."""

import os
from pathlib import Path

import numpy as np
import pytest
import shapely
import tifffile

import uavcv as api
from tests.support.dng import save_dng
from tests.support.scenes import (
    make_feature_collection,
    make_scene,
    make_terrain,
    save_photo,
    save_raster,
    write_text,
)
from uavcv.detect.nms import drop_cross_class_duplicates
from uavcv.imagery.files import open_image
from uavcv.models.decoding import Candidates

GRAY = np.full((96, 128, 3), 0.3)
HASH = "0123456789abcdef" * 2


@pytest.fixture
def partial_labels(run_detect):
    """Of 100 objects in a raster, only the 25 at the top left are labeled."""
    corners = np.mgrid[10:400:40, 10:400:40].reshape(2, -1).T
    boxes = np.hstack([corners, corners + 20])
    Path("found.geojsonl").write_text(
        run_detect(save_raster("ortho.tif", make_scene(400, 400, boxes))).stdout
    )
    with open_image(Path("ortho.tif")) as raster:
        rings = raster.georef.project_boxes(np.vstack([[0.0, 0, 200, 200], boxes]))[0].tolist()
    area = shapely.Polygon(rings[0])
    Path("area.geojson").write_text(make_feature_collection(rings[0]))
    inside = (ring for ring in rings[1:] if area.contains(shapely.Polygon(ring)))
    Path("labels.geojson").write_text(make_feature_collection(*inside))


def test_within_limits_tiles_to_labeled_area(uavcv, partial_labels):
    command = "tile ortho.tif --labels labels.geojson --size 80"
    assert uavcv(f"{command} -o all/", status=1).has_message("one part", "--within")
    assert len(uavcv(f"{command} --fully-labelled -o all/").stdout.split()) == 25
    result = uavcv(f"{command} --within area.geojson -o some/")
    assert len(result.stdout.split()) == 4 and result.has_message("21 tiles are not fully within")
    assert len(uavcv("filter some").objects) == 16
    save_photo("photo.png", make_scene(99, 99, []))
    assert uavcv("tile photo.png --within area.geojson -o no/", status=1).has_message(
        "georeference"
    )


def test_within_limits_evaluation_to_labeled_area(uavcv, partial_labels):
    command = "eval found.geojsonl --truth labels.geojson --conf 0.5 --json"
    assert uavcv(command, status=1).has_message("one part", "--within")
    assert uavcv(f"{command} --fully-labelled").json["precision"] == 0.25
    scores = uavcv(f"{command} --within area.geojson").json
    assert (scores["precision"], scores["recall"], scores["truth"]) == (1, 1, 25)


def test_api_limits_evaluation_to_labeled_area(partial_labels):
    inputs = "found.geojsonl", "labels.geojson"
    with pytest.raises(api.UavcvError, match="pass within=AREA, or fully_labelled=True"):
        api.evaluate_predictions(*inputs)
    for options, precision in ({"fully_labelled": True}, 0.25), ({"within": "area.geojson"}, 1):
        scores = api.evaluate_predictions(*inputs, conf=0.5, **options).to_dict()
        assert scores["precision"] == precision


def save_labeled_images(directory, *stems):
    for stem in stems:
        save_photo(f"{directory}/{stem}.jpg", make_scene(128, 96, []))
        write_text(f"{directory}/{stem}.txt", "0 .25 .25 .5 .5")


def are_from_raw(result):
    images = map(tifffile.imread, result.stdout.split())
    return [bool(np.allclose(image / 65535, 0.3, atol=0.002)) for image in images]


@pytest.mark.parametrize(
    "source", ["shots", "shots/JPG --images shots", "shots/DNG --labels shots/JPG"]
)
@pytest.mark.parametrize("stem", ["a", f"a_JPG.rf.{HASH}"])
def test_raw_pair_is_found_across_directories_and_roboflow_names(uavcv, source, stem):
    save_labeled_images("shots/JPG", stem)
    save_dng("shots/DNG/a.DNG", GRAY)
    assert are_from_raw(uavcv(f"colorspace {source} --to linear -o out/")) == [True]
    assert uavcv("filter out").boxes == [[0, 0, 64, 48]]


def test_images_without_raw_pair_are_reported(uavcv):
    save_labeled_images("shots", "a", "b")
    save_dng("shots/a.DNG", GRAY)
    result = uavcv("colorspace shots --to linear --labels-to coco -o out/")
    assert are_from_raw(result) == [True, False] and result.has_message("no RAW file", "b.jpg")


@pytest.mark.parametrize("source", ["shots", "shots/DNG --labels shots/JPG"])
def test_augmented_labels_are_not_applied_to_raw(uavcv, source):
    save_labeled_images("shots/JPG", f"a_JPG.rf.{HASH}", f"a_JPG.rf.{HASH[::-1]}")
    save_dng("shots/DNG/a.DNG", GRAY)
    assert "augmentation" in uavcv(f"colorspace {source} --to log -o out/", status=1).stderr


def test_raw_pair_is_chosen_by_nearest_directory(uavcv):
    for flight, level in (("one", 1), ("two", 2)):
        save_labeled_images(f"shots/{flight}/JPG", "a")
        save_dng(f"shots/{flight}/DNG/a.DNG", GRAY * level)
    assert are_from_raw(uavcv("colorspace shots --to linear -o out/")) == [True, False]
    os.renames("shots/two/DNG", "shots/one/RAW")
    assert "several RAW files" in uavcv("colorspace shots --to linear -o new/", status=1).stderr


def test_predictions_do_not_match_same_name_in_other_split(uavcv, run_detect):
    for split, box in (("train", "0 .2 .2 .2 .2"), ("val", "0 .7 .7 .2 .2")):
        corner = 10 if split == "train" else 60
        save_photo(
            f"d/images/{split}/a.png", make_scene(100, 100, [[corner] * 2 + [corner + 20] * 2])
        )
        write_text(f"d/labels/{split}/a.txt", box)
        write_text("d/classes.txt", "tree")
    result = uavcv("eval --truth d --split val --json", run_detect("d --conf 0.01").stdout)
    assert result.json["f1"] == 1 and result.has_message("another split")
    command = "eval --truth d --split val"
    assert "no image" in uavcv(command, run_detect("d/images/train").stdout, status=1).stderr


def test_near_duplicates_do_not_inflate_cross_validation(uavcv, backbone):
    for index in range(16):  # The classes are arbitrary, so only a leak can predict them.
        tint = np.random.default_rng(index).uniform(0.4, 1, 3)
        pixels = (make_terrain(200, 200, index) * tint).astype("u1")
        save_photo(f"coin/{'ab'[index % 2]}/{index}.png", pixels)
        save_photo(f"coin/{'ab'[index % 2]}/seen again {index}.png", pixels[4:, 4:])
    uavcv(f"features coin --backbone {backbone} --views 1 -o coin.npz")
    assert np.bincount(np.load("coin.npz")["groups"]).tolist() == [2] * 16
    scores = uavcv("train classifier coin.npz --json --plots plots/ -o coin.clf").json
    assert scores["truth"] == 32 and scores["accuracy"] < 0.8
    assert Path("plots/mistakes.png").exists()


def test_cross_class_duplicates_are_suppressed():
    boxes = np.array([[0, 0, 20, 20], [0, 0, 20, 21], [0, 0, 20, 20], [5, 5, 15, 15]], float)
    candidates = Candidates(boxes, np.array([0.9, 0.6, 0.1, 0.8]), np.array([0, 1, 2, 1]))
    assert drop_cross_class_duplicates(candidates, 0.25).scores.tolist() == [0.9, 0.1, 0.8]
