"""Tests of `dedupe` on rendered flights and the Brighton photos."""

import json

import cv2
import numpy as np
import pytest
import rasterio
from scipy.spatial import KDTree

from tests.support.flights import (
    CameraPose,
    compute_centroids,
    make_ground_texture,
    make_located_record,
    make_orchard,
    simulate_flight,
)
from tests.support.scenes import make_metadata_record, make_record, to_json_lines
from uavcv.imagery.georef import get_transformer


@pytest.mark.parametrize(
    "flight",
    [
        {},
        {"miss_rate": 0.2, "seed": 1},
        {"gps_m": 7, "yaw_deg": 20, "seed": 2},
        {"height": 5, "seed": 3},
        {"size": 0.3, "spacing": 1.5, "strip_count": 2, "photos_per_strip": 3, "seed": 4},
    ],
    ids=str,
)
def test_objects_count_once_despite_pose_errors(uavcv, flight):
    settings = {"strip_count": 2, "photos_per_strip": 5} | flight
    objects = make_orchard(settings.pop("spacing", 4), height=settings.pop("height", 0))
    stream, expected = simulate_flight("flight", objects, **settings)
    result = uavcv("dedupe", uavcv("locate", stream).stdout)
    assert len(result.objects) == pytest.approx(len(expected), rel=0.02) and not result.stderr
    assert sum(item["views"] for item in result.objects) == stream.count('"label"')
    assert all(item["registered"] for item in result.metadata_records)
    if not flight:  # The error from metadata alone is about 5 m.
        assert np.median(KDTree(expected[:, :2]).query(compute_centroids(result.features))[0]) < 1.8
        assert uavcv("dedupe -j 1", uavcv("locate", stream).stdout).stdout == result.stdout
        assert [item["views"] for item in uavcv("dedupe", result.stdout).objects] == [
            item["views"] for item in result.objects
        ]


def test_points_on_tall_objects_count_once(uavcv):
    stream, expected = simulate_flight("flight", make_orchard(height=5), 2, 3, seed=1)
    features = list(map(json.loads, stream.splitlines()))
    for properties in (feature["properties"] for feature in features):
        if box := properties.pop("box", None):
            properties["point"] = np.reshape(box, (2, 2)).mean(axis=0).tolist()
    result = uavcv("dedupe", uavcv("locate", to_json_lines(*features)).stdout)
    assert len(result.objects) == pytest.approx(len(expected), rel=0.1)


def test_input_without_metadata_records_is_registered(uavcv):
    stream, expected = simulate_flight("flight", make_orchard(), 1, 3)
    uavcv("locate -o placed.gpkg", stream)
    assert len(uavcv("dedupe placed.gpkg").objects) == pytest.approx(len(expected), abs=1)


def test_featureless_photos_match_by_metadata_with_warning(uavcv):
    blank = np.zeros_like(make_ground_texture())
    stream, expected = simulate_flight(
        "flight", make_orchard(13), 1, 3, gps_m=1, yaw_deg=2, texture=blank
    )
    result = uavcv("dedupe", uavcv("locate", stream).stdout)
    assert len(result.objects) == len(expected) and result.has_message("metadata")


def test_objects_of_same_image_or_different_class_do_not_merge(uavcv):
    stream = to_json_lines(
        *(make_located_record(x, 0, 2, image="a.tif") for x in (0, 0.1, 5)),
        make_located_record(0.05, 0, 2, image="b.tif"),
        make_located_record(5, 0, 2, "bush", image="b.tif"),
        make_located_record(7, 0, 2, image="b.tif"),
        make_record("b.tif", [0, 0, 9, 9], unplaced="sky"),
    )
    assert sorted(item.get("views", 0) for item in uavcv("dedupe", stream).objects) == [
        0,
        1,
        1,
        1,
        1,
        2,
    ]
    assert len(uavcv("dedupe --across-classes", stream).objects) == 5
    assert uavcv("dedupe").stdout == ""
    unlocated = to_json_lines(make_record(CameraPose().save_photo("a.jpg"), [0, 0, 9, 9]))
    assert uavcv("dedupe", unlocated, status=1).has_message("uavcv locate")


def test_brighton_patches_count_once_and_align_with_orthophoto(uavcv, shared_directory):
    """The recorded yaw of the second strip is wrong by 180 degrees."""
    photos = sorted((shared_directory / "data/flight-brighton-dji/images").iterdir())[2:8]
    grayscale = [cv2.imread(str(path), cv2.IMREAD_REDUCED_GRAYSCALE_4) for path in photos]
    # Locate patches of the fifth photo in its neighbors by template matching.
    points, keypoints = np.mgrid[100:1000:130, 60:540:110].reshape(2, -1).T, {}
    for index in (3, 5):
        patches = (grayscale[4][y - 30 : y + 30, x - 30 : x + 30] for x, y in points)
        peaks = [
            cv2.minMaxLoc(cv2.matchTemplate(grayscale[index], item, cv2.TM_CCOEFF_NORMED))
            for item in patches
        ]
        offsets, is_match = (
            np.array([p[3] for p in peaks]) + 30 - points,
            np.array([p[1] > 0.85 for p in peaks]),
        )
        is_match &= (
            np.abs(offsets - np.median(offsets[is_match], axis=0)).max(axis=1) < 50
        )  # Reject false matches along the road.
        keypoints[index] = (points + offsets)[is_match]
        keypoints[4] = np.unique([*keypoints.get(4, ()), *points[is_match]], axis=0)
    features = []
    for index, path in enumerate(map(str, photos)):
        boxes = (
            np.tile(4 * np.reshape(keypoints.get(index, ()), (-1, 2)), 2)
            + np.array([-60, -60, 60, 60])
        ).tolist()
        features += [*(make_record(path, box) for box in boxes), make_metadata_record(path)]
    result = uavcv("dedupe", uavcv("locate --no-check-yaw", to_json_lines(*features)).stdout)
    assert len(result.objects) == len(keypoints[4]) > 5 and all(
        item["views"] > 1 for item in result.objects
    )
    assert result.has_message("DJI_0024", "yaw")

    with rasterio.open(shared_directory / "data/orthomosaics/brighton_odm_rgba.tif") as file:
        ortho, to_pixels, crs = (
            file.read((1, 2, 3)).mean(axis=0, dtype="f4"),
            ~file.transform,
            file.crs,
        )
    for item, gray in list(zip(result.metadata_records, grayscale, strict=True))[3:]:
        ring = np.array(item["footprint"]["coordinates"][0][:4])
        corners = np.array(
            to_pixels @ get_transformer("OGC:CRS84", crs.to_wkt()).transform(*ring.T)
        ).T
        matrix = cv2.findHomography(
            np.array([[0, 0], [0, 1], [1, 1], [1, 0]]) * [125.0, 70], corners
        )[0]
        warped = cv2.warpPerspective(
            cv2.resize(gray, (125, 70), interpolation=cv2.INTER_AREA), matrix, ortho.shape
        )
        x, y = corners.mean(axis=0).astype(int) - 25
        _, best_score, _, location = cv2.minMaxLoc(
            cv2.matchTemplate(
                ortho, warped[y : y + 50, x : x + 50].astype("f4"), cv2.TM_CCOEFF_NORMED
            )
        )
        assert best_score > 0.6 and np.hypot(*np.subtract(location, (x, y))) * 0.5 < 3
