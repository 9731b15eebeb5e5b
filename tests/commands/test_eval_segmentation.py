"""Pixel and polygon metrics, checked against independent counts and pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.scenes import (
    LEGEND,
    make_class_map,
    make_metadata_record,
    make_polygon_record,
    make_record,
    render_class_map,
    save_coco,
    save_landcover_dataset,
    to_json_lines,
    write_text,
)

SIZE = {"width": 100, "height": 50}


@pytest.mark.parametrize("count", [3, 4], ids=["whole", "with background"])
def test_pixel_metrics_match_reference(uavcv, count):
    ground_truth, predictions = (
        np.array([make_class_map(150, 90, seed + n, cell, count) % 4 for n in range(2)])
        for seed, cell in ((0, 20), (5, 13))
    )
    images = list(map(render_class_map, ground_truth))
    save_landcover_dataset("truth", ground_truth, images)
    save_landcover_dataset("found", predictions, images)
    report = uavcv("eval found --truth truth --task pixels --json --plots plots/").json
    order = (1, 2, 3, 0)
    matrix = [[int(((ground_truth == a) & (predictions == b)).sum()) for b in order] for a in order]
    assert report["confusion"] == {"labels": [*LEGEND, "background"], "matrix": matrix}
    pairs = [(ground_truth == n, predictions == n) for n in (1, 2, 3)]
    expected = {
        "accuracy": (ground_truth == predictions).mean(),
        "precision": np.mean([a[b].mean() for a, b in pairs]),
        "recall": np.mean([b[a].mean() for a, b in pairs]),
        "f1": np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]),
        "miou": np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs]),
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert Path("plots/confusion.png").exists()
    regions = uavcv("filter found -q").stdout
    assert uavcv("eval --truth truth --task pixels --json", regions).json == report


def test_external_masks_use_ground_truth_legend(uavcv):
    images = [render_class_map(classes := make_class_map(150, 90))]
    save_landcover_dataset("truth", [classes], images)
    save_landcover_dataset("found", [make_class_map(150, 90, 1)], images)
    expected = uavcv("eval found --truth truth --task pixels --json").json
    Path("found/masks").rename("plain")
    for command in (
        "plain --truth truth --task pixels",
        "plain --truth truth --legend truth/legend.csv",
        "plain/0.png --truth truth/masks/0.png --legend truth/legend.csv",
    ):
        assert uavcv(f"eval {command} --json").json == expected


def test_unknown_colors_in_dense_masks_are_ignored(uavcv):
    save_landcover_dataset("truth", [np.where(np.arange(100) < 5, 0, np.ones((50, 100), int))])
    stream = to_json_lines(make_record("truth/images/0.png", [0, 0, 100, 50], "grass"))
    command = "eval --truth truth --task pixels --json"
    assert uavcv(command, stream).json["precision"] == 1
    assert uavcv(f"{command} --background --require miou=0.96", stream, 3).json["precision"] == 0.95


def test_small_objects_overlay_large_and_low_scores_are_dropped(uavcv):
    labels = [{"bbox": [10, 10, 10, 10], "category_id": 2}, {"bbox": [0, 0, 40, 40]}]
    save_coco("truth.json", {"a.png": labels}, ("roof", "panel"))
    stream = to_json_lines(
        make_record("a.png", [0, 0, 40, 40], "roof"),
        make_record("a.png", [10, 10, 20, 20], "panel", 0.3),
        make_metadata_record("a.png", threshold=0.5, **SIZE),
    )
    command = "eval --truth truth.json --task pixels --json"
    assert uavcv(command, stream).json["confusion"]["matrix"] == [
        [1500, 0, 0],
        [100, 0, 0],
        [0, 0, 3400],
    ]
    assert uavcv(f"{command} --conf 0.3", stream).json["f1"] == 1


def test_mask_task_matches_by_polygon_iou(uavcv):
    save_coco(
        "truth.json", {"a.png": [{"bbox": [0, 0, 40, 40], "segmentation": [[0, 0, 40, 0, 0, 40]]}]}
    )
    opposite_triangle = to_json_lines(
        make_polygon_record("a.png", shapely.Polygon([(40, 40), (40, 0), (0, 40)]))
    )
    for task, f1 in (("boxes", 1), ("masks", 0)):
        assert (
            uavcv(f"eval --truth truth.json --task {task} --json", opposite_triangle).json["f1"]
            == f1
        )


@pytest.mark.parametrize("seed", range(2))
def test_mask_metrics_match_pycocotools(uavcv, seed):
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:200, :200]

    def make_disk(center_x, center_y, radius):
        mask = rle.encode(np.asfortranarray(np.hypot(x - center_x, y - center_y) < radius, "uint8"))
        return {"segmentation": mask | {"counts": mask["counts"].decode()}}, mask

    annotations_by_image, results = {f"{n}.png": [] for n in range(4)}, []
    for image_id, annotations in enumerate(annotations_by_image.values()):
        for circle in rng.uniform([20, 20, 6], [180, 180, 60], (8, 3)):
            (fields, mask), category = make_disk(*circle), {"category_id": int(rng.integers(1, 3))}
            annotations.append(
                fields | category | {"bbox": rle.toBbox(mask).tolist(), "area": int(rle.area(mask))}
            )
            annotations[-1]["iscrowd"] = int(rng.random() < 0.1)
            for _ in range(rng.integers(3)):
                jittered = make_disk(*circle + rng.normal(0, circle[2] / 9, 3))[0]
                results.append(jittered | category | {"image_id": image_id, "score": rng.random()})
    save_coco("truth.json", annotations_by_image, ("a", "b"), (200, 200))
    write_text("found.json", json.dumps(results))
    report = uavcv("eval found.json --truth truth.json --task masks --protocol coco --json").json
    ground_truth = COCO("truth.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes("found.json"), "segm")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    actual = [report[key] for key in ("map", "map50", "map75", "mar")]
    assert actual == pytest.approx(reference.stats[[0, 1, 2, 8]], abs=1e-5)
