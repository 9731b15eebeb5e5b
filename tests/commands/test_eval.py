"""Detection metrics, checked against known values and pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from rasterio import Affine

from tests.support.scenes import (
    UTM,
    make_metadata_record,
    make_record,
    make_scene,
    make_terrain,
    save_photo,
    save_raster,
    save_voc,
    to_json_lines,
)

BOX = [10, 10, 40, 40]
OTHER_BOX = [60, 60, 90, 90]


def make_random_coco(seed):
    """Generate crowds, mask areas, all sizes, tied scores, empty images and 100+ predictions."""
    rng, annotations, results = np.random.default_rng(seed), [], []
    ids = rng.permutation(50)[:12].tolist()
    for image in ids[:-1]:
        for _ in range(rng.choice([0, 3, 25, 170])):
            box = np.hstack([rng.uniform(0, 400, 2), np.exp(rng.uniform(2, 5.2, 2))]).round()
            ids_fields = {"image_id": image, "category_id": int(rng.choice([1, 1, 1, 13, 95]))}
            extra_fields = {"area": box[2] * box[3] * 0.7, "iscrowd": int(rng.random() < 0.05)}
            annotations.append(
                {"id": len(annotations) + 1, "bbox": box.tolist(), **ids_fields, **extra_fields}
            )
            for _ in range(rng.integers(0, 4)):
                jittered = np.abs(box + rng.normal(0, 0.08, 4) * np.tile(box[2:], 2)).round()
                wrong_class = {"category_id": 7} if rng.random() < 0.1 else {}
                results.append(
                    ids_fields
                    | wrong_class
                    | {"bbox": jittered.tolist(), "score": round(rng.random(), 2)}
                )
    ground_truth = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 600, "height": 600} for n in ids],
        "categories": [{"id": n, "name": f"class {n}"} for n in (1, 7, 13, 95)],
        "annotations": annotations,
    }
    return ground_truth, results


@pytest.mark.parametrize("seed", range(5))
def test_coco_protocol_matches_pycocotools(uavcv, seed):
    for name, content in zip(("truth.json", "found.json"), make_random_coco(seed), strict=True):
        Path(name).write_text(json.dumps(content))
    ground_truth = COCO("truth.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes("found.json"), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    report = uavcv("eval found.json --truth truth.json --protocol coco --json").json
    sizes = report["sizes"].values()
    scores = [report["map"], report["map50"], report["map75"], *(size["map"] for size in sizes)]
    scores += [report["mar"], *(size["mar"] for size in sizes)]
    assert scores == pytest.approx(np.delete(reference.stats, [6, 7]), abs=2e-6)
    by_class = reference.eval["precision"][:, :, 2, 0, 2].mean()
    assert report["classes"]["class 13"]["map"] == pytest.approx(by_class, abs=2e-6)


def test_perfect_predictions_score_1_and_report_protocol(uavcv):
    save_voc("a.xml", [BOX], "Tree")
    stream = to_json_lines(make_record("photos/a.JPG", BOX))
    report = uavcv("eval --truth a.xml --json --tag fold=2", stream).json
    assert {
        report[key] for key in ("map50", "map75", "map", "mar", "precision", "recall", "f1")
    } == {1}
    assert (report["protocol"], report["tags"]) == ("dense", {"fold": "2"})
    assert "dense" in uavcv("eval --truth a.xml", stream).stdout


def test_only_coco_protocol_caps_detections(uavcv):
    boxes = [[x, y, x + 9, y + 9] for x in range(0, 150, 10) for y in range(0, 100, 10)]
    save_voc("a.xml", boxes)
    stream = to_json_lines(*(make_record("a.jpg", box) for box in boxes))
    assert uavcv("eval --truth a.xml --json", stream).json["map"] == 1
    capped = uavcv("eval --truth a.xml --json --protocol coco", stream)
    assert capped.json["map"] == pytest.approx(0.663, abs=5e-4)
    assert capped.has_message("100", "--protocol dense")


def test_counts_use_model_threshold(uavcv):
    save_voc("a.xml", [BOX, OTHER_BOX, [200, 200, 220, 220]])
    records = [make_record("a.jpg", BOX, score=0.9), make_record("a.jpg", OTHER_BOX, score=0.2)]
    records += [
        make_record("a.jpg", [300, 0, 310, 10], score=0.5),
        make_metadata_record("a.jpg", threshold=0.5, cutoff=0.1),
    ]
    result = uavcv("eval --truth a.xml --json", to_json_lines(*records))
    assert result.has_message("0.1", "--conf")
    keys = ("precision", "recall", "f1", "count_error", "count_mae", "best_conf")
    assert [result.json[key] for key in keys] == pytest.approx(
        [0.5, 1 / 3, 0.4, -1, 1, 0.2], abs=1e-5
    )
    assert (
        uavcv("eval --truth a.xml --json --conf 0.2", to_json_lines(*records)).json["count_error"]
        == 0
    )


def test_iou_option_affects_f1_but_not_ap(uavcv):
    save_voc("a.xml", [[0, 0, 100, 100]])
    report = uavcv(
        "eval --truth a.xml --json --iou 0.4", to_json_lines(make_record("a.jpg", [0, 0, 45, 100]))
    ).json
    assert (report["f1"], report["map50"]) == (1, 0)


def test_report_has_confusion_matrix_and_plots(uavcv):
    save_voc("t/a.xml", [BOX, OTHER_BOX], "car")
    save_voc("t/b.xml", [BOX], r"$\bus{$")
    records = [
        make_record("a.jpg", BOX, "car"),
        make_record("b.jpg", BOX, "car"),
        make_record("b.jpg", OTHER_BOX, "car"),
    ]
    report = uavcv("eval --truth t --json --plots plots", to_json_lines(*records)).json
    assert report["confusion"] == {
        "labels": [r"$\bus{$", "car", "background"],
        "matrix": [[0, 1, 0], [0, 1, 1], [0, 1, 0]],
    }
    assert report["f1"] == pytest.approx(0.2)
    plots = list(Path("plots").glob("*.png"))
    assert len(plots) == 4
    assert all(np.asarray(Image.open(plot)).std() > 10 for plot in plots)


def test_disjoint_images_or_classes_are_rejected(uavcv):
    save_voc("a.xml", [BOX], "tree-top")
    assert uavcv("eval --truth a.xml", to_json_lines(make_record("b.jpg", BOX)), 1).has_message(
        "b.jpg", "a.jpg"
    )
    stream = to_json_lines(make_record("a.jpg", BOX, "crown"))
    assert uavcv("eval --truth a.xml", stream, 1).has_message("crown", "tree-top", "--rename")
    assert uavcv("eval --truth a.xml --json --rename Tree-Top=crown", stream).json["f1"] == 1


def test_no_predictions_score_0(uavcv):
    save_voc("a.xml", [BOX])
    stream = to_json_lines(make_metadata_record("a.jpg", classes=["tree"]))
    assert uavcv("eval --truth a.xml --json", stream).json["map50"] == 0


def test_empty_stdin_is_an_error(uavcv):
    save_voc("a.xml", [BOX])
    assert uavcv("eval --truth a.xml -o scores.json", "", 1).has_message("stdin")
    assert not Path("scores.json").exists()


def test_images_without_a_result_need_only_run(uavcv):
    save_voc("t/a.xml", [BOX])
    save_voc("t/b.xml", [BOX])
    stream = to_json_lines(make_record("a.jpg", BOX), make_metadata_record("a.jpg"))
    assert uavcv("eval --truth t --require precision=1", stream, 1).has_message(
        "b.jpg", "--only-run"
    )
    assert (
        uavcv("eval --truth t --json", to_json_lines(make_record("a.jpg", BOX))).json["recall"]
        == 0.5
    )
    assert uavcv("eval --truth t --json --only-run", stream).json["recall"] == 1
    failed = uavcv(
        "eval --truth t -o r.json",
        stream + to_json_lines(make_metadata_record("b.jpg", "failed")),
        1,
    )
    assert failed.has_message("b.jpg")
    assert [path.name for path in Path().glob("r.*")] == ["r.json.partial"]


def test_duplicate_names_match_by_directory_or_fail(uavcv):
    save_voc("t/north/1.xml", [BOX])
    save_voc("t/south/1.xml", [OTHER_BOX])
    stream = to_json_lines(
        make_record("x/south/1.png", OTHER_BOX), make_record("C:\\x\\north\\1.png", BOX)
    )
    assert uavcv("eval --truth t --json", stream).json["f1"] == 1
    assert uavcv("eval --truth t", to_json_lines(make_record("1.png", BOX)), 1).has_message(
        "north", "south"
    )


def test_multiple_splits_require_split_option(uavcv):
    save_voc("t/train/a.xml", [BOX])
    save_voc("t/valid/b.xml", [BOX])
    stream = to_json_lines(make_record("b.jpg", BOX))
    assert uavcv("eval --truth t", stream, 1).has_message("train, val", "--split")
    assert uavcv("eval --truth t --split test", stream, 1).has_message("train, val")
    assert uavcv("eval --truth t --split valid --json", stream).json["f1"] == 1


def test_unmet_requirement_exits_3(uavcv):
    save_voc("a.xml", [BOX, OTHER_BOX])
    stream = to_json_lines(make_record("a.jpg", BOX))
    uavcv("eval --truth a.xml --require precision=1", stream)
    assert uavcv("eval --truth a.xml --require map50=0.8", stream, 3).has_message("map50", "0.8")
    assert uavcv("eval --truth a.xml --require speed=1", stream, 2).has_message("speed")


@pytest.mark.parametrize("difference", ["pixels", "capture times", "georeferences"])
def test_different_images_with_one_name_are_rejected(uavcv, difference):
    suffix = "tif" if difference == "georeferences" else "jpg"
    for index, directory in enumerate(("may", "june")):
        pixels = make_terrain(99, 99, index * (difference == "pixels"))
        if suffix == "tif":
            transform = UTM["transform"] * Affine.translation(500 * index, 0)
            save_raster(f"{directory}/a.tif", pixels, transform=transform)
            continue
        exif = Image.Exif()
        if difference == "capture times":
            exif[ExifTags.Base.Make] = "DJI"
            time = f"2026:0{5 + index}:01 12:00:00"
            exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
        save_photo(f"{directory}/a.jpg", pixels, exif=exif)
    save_voc("may/a.xml", [BOX])
    stream = to_json_lines(make_record(f"june/a.{suffix}", BOX))
    assert uavcv("eval --truth may", stream, 1).has_message("june/a", "may/a", difference)
    assert uavcv("draw --truth may -o out.png", stream, 1).has_message("may/a", difference)
    both = uavcv(
        "eval --truth may --json", stream + to_json_lines(make_record(f"may/a.{suffix}", BOX))
    )
    assert both.json["predicted"] == 1 and both.has_message("no ground truth for june/a")


def test_copied_converted_and_moved_images_still_pair(uavcv):
    save_photo("truth/a.png", pixels := make_terrain(99, 99))
    save_voc("truth/a.xml", [BOX])
    save_photo("copy/a.png", pixels)
    save_photo("darker/a.jpg", pixels // 2)
    for image in ("copy/a.png", "darker/a.jpg", "moved/a.png"):
        assert not uavcv(
            "eval --truth truth --require f1=1", to_json_lines(make_record(image, BOX))
        ).stderr


def test_other_sizes_and_repeated_images_are_rejected(uavcv):
    save_photo("t/a.png", make_scene(99, 99, []))
    save_voc("t/a.xml", [BOX])
    larger = to_json_lines(make_metadata_record("a.png", width=500, height=500))
    assert uavcv("eval --truth t", larger, 1).has_message("500 x 500", "99 x 99")
    assert uavcv("eval --truth t", to_json_lines(make_metadata_record("a.png")) * 2, 1).has_message(
        "more than once"
    )


def test_unmatched_objects_count_against_label_accuracy(uavcv):
    save_voc("a.xml", [BOX, OTHER_BOX])
    command, stream = (
        "eval --truth a.xml --task labels --json",
        to_json_lines(make_record("a.jpg", BOX)),
    )
    assert uavcv(f"{command} --require accuracy=0.9", stream, 3).json["accuracy"] == 0.5
    assert uavcv(f"{command} --only-matched", stream).json["accuracy"] == 1


def test_mask_task_requires_polygons(uavcv):
    save_voc("a.xml", [BOX])
    result = uavcv("eval --truth a.xml --task masks", to_json_lines(make_record("a.jpg", BOX)), 1)
    assert result.has_message("no polygons", "--task boxes")


def test_coco_results_match_directory_of_splits(uavcv):
    ground_truth, results = make_random_coco(0)
    for split in ("train", "val"):
        Path(f"d/{split}").mkdir(parents=True)
        Path(f"d/{split}/_annotations.coco.json").write_text(json.dumps(ground_truth))
    Path("r.json").write_text(json.dumps(results))
    from_directory, from_file = (
        uavcv(f"eval r.json --split val --json --truth {name}").json["map"]
        for name in ("d", "d/val/_annotations.coco.json")
    )
    assert from_directory == from_file > 0
