import os
from pathlib import Path

import numpy as np
import pytest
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
    write_text,
)


@pytest.fixture
def defective_dataset():
    rows = [
        "0 .4 .4 .4 .4",
        "0 .4 .4 .4 .401",  # A duplicate.
        "1 .4 .4 .4 .4",  # The same box in another class.
        "0 .95 .5 .2 .2",  # Over the edge.
        "0 1.3 .5 .2 .2",  # Outside.
        "0 .5 .5 0 .2",
        "0 .1 .8 -.1 .2",
        "0 .1 nan .1 .1",
        "7 .5 .5 .1 .1",
        "car",
        "1 .7 0 .9 .4 .9 0 .7 .4",  # Self-intersecting.
    ]
    for name in ("a", "cut", "bare"):
        save_photo(f"d/images/{name}.jpg", make_terrain(100, 50, len(name)))
        write_text(f"d/labels/{name}.txt", "")
    os.truncate("d/images/cut.jpg", 1500)
    write_text("d/labels/a.txt", "\n".join(rows))
    write_text("d/labels/gone.txt", rows[0])
    write_text("d/classes.txt", "car\nbus")


def test_clean_repairs_drops_and_reports_changes(uavcv, defective_dataset):
    before = read_tree("d")
    report = uavcv("clean d --drop-unrecognized --to coco --json -o out/").json
    single_actions = (
        "missing",
        "unreadable",
        "flipped",
        "crossed",
        "overhang",
        "outside",
        "flat",
        "duplicate",
        "conflict",
    )
    assert report["counts"] == dict.fromkeys(single_actions, 1) | {"invalid": 2, "unrecognized": 1}
    assert any("a.txt: line 9" in change["detail"] for change in report["changes"])
    result = uavcv("filter out")
    assert result.boxes == [
        [5, 35, 15, 45],
        *[[20, 10, 60, 30]] * 2,
        [70, 0, 90, 20],
        [85, 20, 100, 30],
    ]
    assert (result.objects[-1]["area_px"], len(result.metadata_records)) == (200, 2)
    assert uavcv("clean out --json -o again/").json["counts"] == {"conflict": 1}
    assert "a.txt: line 8" in uavcv("clean d --drop-unrecognized -o table/").stdout
    assert read_tree("d") == before


def test_paper_rules_require_preset(uavcv):
    rings = [
        [0, 0, 200, 0, 200, 200, 0, 200],
        [0, 0, 99, 0, 99, 99, 50, 120, 0, 99],
        [0, 0, 150, 0, 150, 150, 50, 180, 0, 150],
    ]
    save_photo("d/a.png", make_scene(200, 200, []))
    save_coco(
        "d/labels.json", {"a.png": [{"segmentation": [ring]} for ring in rings]}, size=(200, 200)
    )
    assert uavcv("clean d --json -o a/").json["counts"] == {}
    assert uavcv("clean d --preset yolo-c3 --json -o b/").json["counts"] == {
        "points": 1,
        "small": 1,
    }
    assert uavcv("filter b").boxes == [[0, 0, 150, 180]]
    assert uavcv("clean d --preset yolo-c3 --min-area 0px --json -o c/").json["counts"] == {
        "points": 1
    }


def test_distinct_polygons_with_equal_boxes_are_kept(uavcv):
    rows = [{"segmentation": [ring]} for ring in ([0, 0, 9, 0, 9, 9], [0, 0, 0, 9, 9, 9])]
    save_photo("d/a.png", make_scene(100, 50, []))
    save_coco("d/labels.json", {"a.png": rows})
    assert uavcv("clean d --json -o out/").json["objects"] == 2


def test_audit_reports_same_defects_as_clean(uavcv, defective_dataset):
    save_photo("d/images/twin.jpg", make_terrain(100, 50, 1))
    write_text("d/labels/twin.txt", "")
    audit = uavcv("stats d --json").json["audit"]
    counts = {
        "duplicate_pictures": 1,
        "duplicate_labels": 1,
        "missing": 1,
        "unreadable": 1,
        "invalid": 3,
        "faulty": 6,
    }
    assert {name: len(entries) for name, entries in audit.items() if entries} == counts
    assert "missing images" in uavcv("stats d --strict", status=3).stderr


def test_stats_reports_counts_sizes_and_imbalance(uavcv):
    save_photo("d/train/a.png", make_scene(200, 200, []))
    save_photo("d/val/b.png", make_scene(200, 100, []))
    save_voc("d/train/a.xml", [[n * 15, 0, n * 15 + 10, 20] for n in range(11)], "car")
    save_voc("d/val/b.xml", [[0, 0, 100, 100]], "$bus$")
    save_photo("d/val/bare.png", make_scene(9, 9, []))
    report = uavcv("stats d --json --plots plots/").json
    assert report["splits"]["val"] == {
        "pictures": 2,
        "negatives": 1,
        "objects": 1,
        "classes": {"$bus$": 1, "car": 0},
    }
    assert [report["sizes"][size] for size in ("small", "medium", "large")] == [11, 0, 1]
    assert report["class_sizes"]["car"]["height_px"] == {"min": 20, "median": 20, "max": 20}
    assert "$bus$ has 11 times fewer objects than car" in report["audit"]["imbalance"]
    assert len([Image.open(path).size for path in Path("plots").glob("*.png")]) == 5


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
def test_channel_statistics_exclude_nodata(uavcv, dtype, white):
    rng, valid_values = np.random.default_rng(0), []
    for index, size in enumerate((30, 70)):
        pixels = (rng.uniform(0.1, [0.4, 0.6 + index / 4, 1], (size, size, 3)) * white).astype(
            dtype
        )
        pixels[:10] = 0
        valid_values.append(pixels[10:].reshape(-1, 3) / np.float64(white))
        save_raster(f"d/{index}.tif", pixels, nodata=0)
        save_voc(f"d/{index}.xml", [])
    channels = uavcv("stats d --json").json["channels"]
    assert np.allclose(
        [channels["mean"], channels["std"]],
        [np.vstack(valid_values).mean(0), np.vstack(valid_values).std(0)],
        atol=2e-6,
    )


def test_empty_input_is_valid(uavcv):
    assert uavcv("stats --json --plots plots/").json["pictures"] == 0
    assert uavcv("convert --to yolo --json -o a/").json["pictures"] == 0
    assert uavcv("clean --json -o b/").json["pictures"] == 0


def test_repeated_names_across_splits_are_not_leaks(uavcv):
    save_yolo(Path("d"), {"train": 3, "val": 3})
    assert "no problems found" in uavcv("stats d --strict").stdout
