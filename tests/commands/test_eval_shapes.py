"""`eval --task oriented` and `--task points`."""

from pathlib import Path

import numpy as np
import pytest
import shapely

from tests.support.oriented import (
    compute_corners,
    compute_polygon_iou,
    make_shape_record,
    save_stem_map,
)
from tests.support.scenes import make_record, make_scene, save_raster, to_json_lines


@pytest.fixture(autouse=True)
def raster():
    save_raster("a.tif", make_scene(200, 200, []))


def compute_reference_ap(predictions, targets, threshold):
    """COCO's AP for one class, with `predictions` in descending order of score."""
    unmatched, matches = list(targets), []
    for corners in predictions:
        ious = [compute_polygon_iou(corners, target) for target in unmatched]
        matches.append(max(ious, default=0) >= threshold)
        if matches[-1]:
            del unmatched[np.argmax(ious)]
    true_positives = np.cumsum(matches)
    precision, recall = (
        true_positives / np.arange(1, len(matches) + 1),
        true_positives / len(targets),
    )
    return np.mean([precision[recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)])


def test_oriented_ap_equals_a_direct_computation(uavcv):
    rng = np.random.default_rng(0)
    rows = rng.uniform([20, 20, 30, 8, 0], [180, 180, 50, 16, 180], (30, 5))
    targets = [compute_corners(*row) for row in rows]
    noisy_rows = np.tile(rows, (2, 1)) + rng.normal(0, [1, 1, 2, 1, 12], (60, 5))
    predictions = [compute_corners(*row) for row in noisy_rows]
    Path("truth.geojsonl").write_text(
        to_json_lines(*(make_shape_record("a.tif", oriented_box=c.tolist()) for c in targets))
    )
    stream = to_json_lines(
        *(
            make_shape_record("a.tif", oriented_box=corners.tolist(), score=1 - index / 100)
            for index, corners in enumerate(predictions)
        )
    )
    report = uavcv("eval --truth truth.geojsonl --json", stream).json
    expected = [compute_reference_ap(predictions, targets, t) for t in np.linspace(0.5, 0.95, 10)]
    assert report["task"] == "oriented" and 0.1 < report["map"] < 0.7
    assert [report["map50"], report["map"]] == pytest.approx([expected[0], np.mean(expected)], 1e-5)


def test_crossed_boxes_match_only_by_their_bounds(uavcv):
    truth, crossed = (
        to_json_lines(
            make_shape_record("a.tif", oriented_box=compute_corners(90, 90, 80, 9, angle).tolist())
        )
        for angle in (45, -45)
    )
    Path("truth.geojsonl").write_text(truth)
    for task, expected in (("oriented", 0), ("boxes", 1)):
        assert (
            uavcv(f"eval --truth truth.geojsonl --task {task} --json", crossed).json["f1"]
            == expected
        )


def test_crown_matches_one_stem_inside_it(uavcv):
    save_stem_map("stems.gpkg", shapely.points([[20, 20], [38, 38], [100, 100], [150, 150]]))
    boxes = ([0, 0, 40, 40], [90, 90, 130, 130], [152, 152, 170, 170])
    stream = to_json_lines(*(make_record("a.tif", box) for box in boxes))
    report = uavcv("eval --truth stems.gpkg --json --plots plots/ -q", stream).stdout
    assert '"task": "points"' in report and "map50" not in report
    report = uavcv("eval --truth stems.gpkg --task points --json", stream).json
    assert [report["recall"], report["precision"]] == pytest.approx([2 / 4, 2 / 3], abs=1e-6)
    assert "contains" in uavcv("eval --truth stems.gpkg", stream).stdout
    # The centers are 0, 1.41 and 1.56 m from their nearest stems.
    assert uavcv("eval --truth stems.gpkg --max-distance 1.5m --json", stream).json["recall"] == 0.5
    assert (
        uavcv("eval --truth stems.gpkg --max-distance 16px --json", stream).json["recall"] == 0.75
    )
    assert uavcv("eval --truth stems.gpkg --task boxes", stream, 1).has_message("--task points")


def test_points_without_scores_match_nearest_first(uavcv):
    truth, stream = (
        to_json_lines(*(make_shape_record("a.tif", point=[x, 50]) for x in columns))
        for columns in ((50, 62), (55, 49, 150))
    )
    Path("truth.geojsonl").write_text(truth)
    report = uavcv("eval --truth truth.geojsonl --json", stream).json
    assert (report["recall"], report["predicted"], report["max_distance"]) == (1, 3, "10px")


def test_predicted_points_match_the_boxes_that_contain_them(uavcv):
    boxes = ([0, 0, 60, 60], [100, 100, 110, 110])
    Path("truth.geojsonl").write_text(to_json_lines(*(make_record("a.tif", b) for b in boxes)))
    stream = to_json_lines(*(make_shape_record("a.tif", "tree", point=[x, x]) for x in (2, 111)))
    assert uavcv("eval --truth truth.geojsonl --json", stream).json["f1"] == 0.5
