"""`assess --group`, and counts that `--scores` corrects."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely

from tests.support.flights import make_located_record, make_orchard, save_shapes, simulate_flight
from tests.support.scenes import (
    make_metadata_record,
    make_record,
    make_scene,
    save_photo,
    to_json_lines,
)
from tests.support.stands import save_stands

SAMPLE = np.array([[17, 1, 2], [2, 8, 10], [1, 1, 0]])


def assess_rows(uavcv, arguments, stdin=""):
    return [feature["properties"] for feature in uavcv(f"assess {arguments}", stdin).features]


def save_sample(uavcv, options="", matrix=SAMPLE):
    save_stands("sample", {f"A_{n}.jpg": matrix for n in range(5)})
    uavcv(f"eval sample.geojsonl --truth sample-truth.geojsonl -o sample.json {options}")


def test_groups_need_no_location(uavcv):
    save_stands(
        "all",
        {
            "x/B_1.jpg": SAMPLE,
            "x/A_1.jpg": SAMPLE,
            "y/A_2.jpg": 2 * SAMPLE,
            "y/C_1.jpg": 0 * SAMPLE,
        },
    )
    uavcv("assess all.geojsonl --group '^(.)_' --picture-gsd 0.1 -o stands.csv")
    rows = list(csv.DictReader(Path("stands.csv").read_text().splitlines()))
    assert [(row["group"], row["images"], row["count"], row["count_damaged"]) for row in rows] == [
        ("A", "2", "90", "30"),
        ("B", "1", "30", "10"),
        ("C", "1", "0", "0"),
    ]
    assert float(rows[0]["per_ha"]) == 45
    assert float(rows[0]["share_damaged"]) == pytest.approx(1 / 3, abs=1e-5)
    rows = assess_rows(uavcv, "all.geojsonl --group folder")
    assert {row["group"]: row["count"] for row in rows} == {"x": 60, "y": 60}
    assert "per_ha" not in rows[0]
    assert len(assess_rows(uavcv, "all.geojsonl --group image")) == 4
    assert uavcv("assess all.geojsonl --group A_", status=2).has_message("x/B_1.jpg")
    assert uavcv("assess --group image").stdout == ""


def test_overlapping_photos_of_a_group_count_an_object_once(uavcv):
    stream, _ = simulate_flight("flight", make_orchard(9), 1, 2, gps_m=0, yaw_deg=0)
    located = uavcv("locate", stream)
    (row,) = assess_rows(uavcv, "--group folder", located.stdout)
    assert row["count"] == len(uavcv("dedupe", located.stdout).objects) < len(located.objects)
    assert row["per_ha"] == pytest.approx(10_000 / 9**2, rel=0.35)


def test_overlapping_photos_that_were_not_located_cause_a_warning(uavcv):
    stream, _ = simulate_flight("flight", make_orchard(9), 1, 2, gps_m=0, yaw_deg=0)
    assert uavcv("assess --group folder", stream).has_message("flight", "run uavcv locate")
    assert not uavcv("assess --group image", stream).stderr


def test_correction_recovers_a_different_class_mix(uavcv):
    save_sample(uavcv)
    # 40 healthy and 200 damaged trees, with the sample's rates. False positives are 5% and 10%.
    save_stands("all", {"B_1.jpg": np.array([[34, 2, 4], [20, 80, 100], [3, 9, 0]])})
    (row,) = assess_rows(uavcv, "all.geojsonl --group image --scores sample.json")
    assert (row["count_damaged"], row["corrected_damaged"]) == (91, 200)
    assert (row["corrected_healthy"], row["corrected"]) == (40, 240)
    assert row["corrected_low_damaged"] < 200 < row["corrected_high_damaged"] < 300
    assert row["corrected_share_low_damaged"] < 200 / 240 < row["corrected_share_high_damaged"]
    (narrow,) = assess_rows(
        uavcv, "all.geojsonl --group image --scores sample.json --confidence 0.6"
    )
    assert row["corrected_low"] < narrow["corrected_low"] < 240
    merged = "--rename damaged=tree --rename healthy=tree"
    for options, expected in ((merged, 200), ("--label damaged", 100)):
        (row,) = assess_rows(uavcv, f"sample.geojsonl --group A --scores sample.json {options}")
        assert row["corrected"] == expected


def test_group_is_corrected_by_its_own_sample(uavcv):
    perfect = np.diag([20, 20, 0])
    images = {
        f"{stand}_{n}.jpg": m for stand, m in (("A", SAMPLE), ("B", perfect)) for n in range(5)
    }
    save_stands("sample", images)
    uavcv("eval sample.geojsonl --truth sample-truth.geojsonl --group '^.' -o sample.json")
    save_stands("all", images | {"C_1.jpg": SAMPLE})
    rows = assess_rows(uavcv, "all.geojsonl --group '^.' --scores sample.json")
    assert [row["sample"] for row in rows] == ["group", "group", "all"]
    assert [row["corrected_damaged"] for row in rows[:2]] == [100, 100]


def test_zones_are_corrected_at_the_threshold_of_the_evaluation(uavcv):
    save_sample(uavcv, "--class-agnostic --conf 0.5")
    save_shapes("zones.geojson", shapely.box(0, 0, 99, 9), shapely.box(0, 50, 99, 59))
    records = [make_located_record(x + 1, 5, score=0.9 if x < 30 else 0.1) for x in range(60)]
    rows = assess_rows(uavcv, "--zones zones.geojson --scores sample.json", to_json_lines(*records))
    assert [(row["count"], row["corrected"]) for row in rows] == [(30, 40), (None, None)]
    assert "corrected_tree" not in rows[0]


def test_class_that_is_never_detected_has_no_estimate(uavcv):
    save_sample(uavcv, matrix=np.array([[18, 0, 2], [2, 0, 3], [0, 0, 0]]))
    result = uavcv("assess sample.geojsonl --group A --scores sample.json")
    row = result.features[0]["properties"]
    assert result.has_message("damaged", "never detected")
    assert (row["corrected_healthy"], row["corrected"]) == (100, 125)
    assert "corrected_damaged" not in row


@pytest.mark.parametrize(
    ("edit", "label", "message"),
    [
        ({}, "car", "has no class car"),
        ({"conf": 0.2}, "healthy", "run eval with --conf 0.4"),
        ({"task": "pixels"}, "healthy", "--task pixels"),
        ({"confusion_blocks": [[[1, 1, 0], [1, 1, 0], [0, 0, 0]]]}, "healthy", "singular"),
        ({"confusion_blocks": [[[1]]]}, "healthy", "confusion matrix"),
    ],
)
def test_unsuitable_scores_are_rejected(uavcv, edit, label, message):
    confusion = {"labels": ["healthy", "damaged", "background"], "matrix": SAMPLE.tolist()}
    scores = {"task": "boxes", "f1": 0.5, "conf": 0.4, "confusion": confusion}
    Path("sample.json").write_text(json.dumps(scores | edit))
    records = make_record("a.jpg", [0, 0, 9, 9], label), make_metadata_record("a.jpg", cutoff=0.4)
    result = uavcv("assess --group image --scores sample.json", to_json_lines(*records), status=1)
    assert result.has_message("sample.json", message)


def test_loss_and_risk_use_the_corrected_counts(uavcv):
    save_sample(uavcv)
    save_stands("all", {"B_1.jpg": np.array([[34, 2, 4], [20, 80, 100], [3, 9, 0]])})
    arguments = "all.geojsonl --group image --scores sample.json --model"
    (row,) = assess_rows(uavcv, f"{arguments} wildfire --rename damaged=dead")
    assert row["risk"] == pytest.approx(200 / 240, abs=1e-5)
    options = "--fruit-kg 0.5 --label healthy --label damaged"
    (row,) = assess_rows(uavcv, f"{arguments} fruit-loss {options}")
    assert (row["count"], row["loss_kg"]) == (148, 120)


def test_report_marks_class_counts_that_are_not_corrected(uavcv):
    save_sample(uavcv, "--class-agnostic")
    uavcv("assess sample.geojsonl --group image --scores sample.json -o rows.geojson")
    save_photo("A_0.jpg", make_scene(5000, 200, []))
    for index in range(1, 5):
        shutil.copy("A_0.jpg", f"A_{index}.jpg")
    uavcv("report sample.geojsonl --zones rows.geojson -o a.html")
    assert Path("a.html").read_text().count("<small>detected</small>") == 2 * (5 + 1)
