"""`eval --group`, `--class-agnostic` and `--errors`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyogrio
import pytest

from tests.support.scenes import (
    make_class_map,
    make_scene,
    save_landcover_dataset,
    save_raster,
    save_voc,
)
from tests.support.stands import CLASSES, save_stands

MATRIX = np.array([[6, 1, 1], [2, 3, 5], [4, 0, 0]])
EVAL = "eval a.geojsonl --truth a-truth.geojsonl"


def read_errors():
    records = map(json.loads, Path("errors.geojsonl").read_text().splitlines())
    return [record["properties"] for record in records if "label" in record["properties"]]


@pytest.mark.parametrize("options", ["", "--task points", "--task labels", "--class-agnostic"])
def test_group_scores_equal_those_of_a_separate_run(uavcv, options):
    images = {"A_1.jpg": MATRIX, "B_1.jpg": MATRIX.T, "A_2.jpg": MATRIX + np.diag([3, 0, 0])}
    save_stands("a", images)
    report = uavcv(f"{EVAL} --group '^(.)_' --json {options}").json
    groups = report.pop("groups")
    assert report == uavcv(f"{EVAL} --json {options}").json and list(groups) == ["A", "B"]
    save_stands("a", {name: matrix for name, matrix in images.items() if name[0] == "A"})
    assert groups["A"] | {"tags": {}} == uavcv(f"{EVAL} --json {options}").json


def test_group_without_ground_truth_has_undefined_scores(uavcv):
    save_stands("a", {"1.jpg": MATRIX, "2.jpg": MATRIX * [[0], [0], [1]]})
    result = uavcv(f"{EVAL} --group image")
    assert result.stdout.splitlines()[-1].split() == ["2.jpg", "0", "4", "-", "-", "-", "-"]
    assert not result.stderr


def test_label_scores_omit_a_group_without_ground_truth(uavcv):
    save_stands("a", {"1.jpg": MATRIX, "2.jpg": 0 * MATRIX})
    assert list(uavcv(f"{EVAL} --task labels --group image --json").json["groups"]) == ["1.jpg"]


def test_pixel_groups_partition_the_confusion_matrix(uavcv):
    save_landcover_dataset("land", [make_class_map(120, 80, seed) for seed in range(2)])
    report = uavcv("eval land --truth land --task pixels --group image --json").json
    matrices = [group["confusion"]["matrix"] for group in report["groups"].values()]
    assert len(matrices) == 2 and np.sum(matrices, 0).tolist() == report["confusion"]["matrix"]
    assert uavcv("eval land --truth land --task pixels --errors e.csv", status=2).has_message()


def test_class_agnostic_needs_no_shared_class(uavcv):
    save_stands("a", {"1.jpg": MATRIX})
    stream = Path("a.geojsonl").read_text().replace("healthy", "tree").replace("damaged", "bush")
    assert uavcv("eval --truth a-truth.geojsonl", stream, status=1).has_message("--class-agnostic")
    command = "eval --truth a-truth.geojsonl --class-agnostic --json --errors errors.geojsonl"
    report = uavcv(command, stream).json
    assert report["confusion"]["matrix"] == [[12, 6], [4, 0]]
    assert report["class_recall"] == {"healthy": 7 / 8, "damaged": 0.5}
    assert Counter((e["error"], e["label"]) for e in read_errors()) == {
        ("miss", "healthy"): 1,
        ("miss", "damaged"): 5,
        ("false_positive", "tree"): 4,
    }


@pytest.mark.parametrize("task", ["boxes", "labels"])
def test_errors_are_the_off_diagonal_of_the_confusion_matrix(uavcv, task):
    matrices = np.random.default_rng(0).integers(0, 4, (6, 3, 3))
    matrices[:, 2, 0 if task == "labels" else 2 :] = 0
    save_stands("a", {f"{index}.jpg": matrix for index, matrix in enumerate(matrices)})
    uavcv(f"{EVAL} --task {task} --errors errors.geojsonl")
    counts = np.zeros_like(matrices)
    for error in read_errors():
        true_id = 2 if error["error"] == "false_positive" else CLASSES.index(error["true_label"])
        predicted_id = 2 if error["error"] == "miss" else CLASSES.index(error["label"])
        counts[int(error["image"][0]), true_id, predicted_id] += 1
    assert counts.tolist() == (matrices * (1 - np.eye(3, dtype=int))).tolist()


def test_errors_on_a_raster_have_geometries_and_replace_no_input(uavcv, run_detect):
    run_detect(f"{save_raster('a.tif', make_scene(99, 99, [[9, 9, 30, 30]]))} -o a.geojsonl")
    save_voc("a.xml", [[50, 50, 80, 80]])
    uavcv("eval a.geojsonl --truth a.xml --errors errors.gpkg")
    widths = np.diff(pyogrio.read_bounds("errors.gpkg")[1][::2], axis=0)[0]
    assert widths[1] / widths[0] == pytest.approx(30 / 21, rel=0.02)
    assert uavcv("eval a.geojsonl --truth a.xml --errors a.geojsonl", status=2).has_message("input")
