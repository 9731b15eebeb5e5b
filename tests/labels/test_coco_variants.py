"""COCO files and results lists as their writers spell them."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from tests.support.scenes import make_scene, save_coco, save_photo, write_text

CAR, TRUCK = [10, 5, 20, 15], [60, 25, 30, 20]
EXPECTED = [("car", [10, 5, 30, 20]), ("truck", [60, 25, 90, 45])]


def build_document():
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 50}],
        "categories": [{"id": 1, "name": "car"}, {"id": 2, "name": "truck"}],
        "annotations": [
            {"id": index, "image_id": 1, "category_id": index, "bbox": box}
            for index, box in enumerate((CAR, TRUCK), 1)
        ],
    }


def read_document(uavcv, text):
    save_photo("d/a.jpg", make_scene(100, 50, []))
    write_text("d/labels.json", text)
    return uavcv("filter d").objects


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"file_name"', '"filename"'),
        ('"file_name": "', '"coco_url": "http://images.example/val/'),
        ('"file_name": "', '"file_name": "../../media/upload/1/3f9a1c07-'),
        ('"annotations"', '"annotation"'),
        ('"image_id": 1', '"image_id": "1"'),
        ('{"id": 1,', '{"id": "1",'),
        ('"category_id": 2', '"category_id": "2"'),
        ("[60, 25, 30, 20]", '[60, 25, 90, 45], "bbox_mode": 0'),
        ("[60, 25, 30, 20]", '[60, 25, 90, 45], "bbox_mode": "BoxMode.XYXY_ABS"'),
        ('"a.jpg"', '"https://images.example/a.jpg?signature=1.2/x"'),
        ('"image_id": 1', '"image_id": "a"'),
        ('"category_id": 2', '"category_id": "truck"'),
        ('"image_id": 1, "category_id"', '"imageId": 1, "categoryId"'),
        ('{"id": 2, "name"', '{"id": 1, "name": "car"}, {"category_id": 2, "label"'),
        ('"bbox"', '"score": null, "bbox"'),
    ],
)
def test_key_and_id_variants_give_the_same_objects(uavcv, old, new):
    objects = read_document(uavcv, json.dumps(build_document()).replace(old, new))
    assert [(o["label"], o["box"]) for o in objects] == EXPECTED
    assert {o["image"] for o in objects} == {"d/a.jpg"}


def test_datumaro_files_of_other_tasks_are_skipped(uavcv):
    write_text("d/image_info_train.json", json.dumps(build_document() | {"annotations": []}))
    write_text("d/instances_train.json", json.dumps(build_document()))
    assert [(o["label"], o["box"]) for o in uavcv("filter d").objects] == EXPECTED


def test_normalized_boxes_are_rejected(uavcv):
    document = build_document()
    document["annotations"] = [document["annotations"][0] | {"bbox": [0.1, 0.1, 0.2, 0.3]}]
    write_text("labels.json", json.dumps(document))
    assert uavcv("filter labels.json", status=1).has_message("labels.json", "fractions")


def test_only_cvat_masks_lose_iscrowd(uavcv):
    pixels = np.zeros((50, 100), np.uint8, order="F")
    pixels[5:20, 10:30] = 1
    rle = coco_mask.encode(pixels)
    document = build_document()
    for annotation in document["annotations"]:
        annotation.update(iscrowd=1, segmentation=rle | {"counts": rle["counts"].decode()})
    document["annotations"][0].update(attributes={"occluded": False, "track_id": 0}, confidence=0.5)
    mask, crowd = read_document(uavcv, json.dumps(document))
    assert (mask.get("ignore"), mask["track_id"], mask["score"]) == (None, 1, 0.5)
    assert crowd["ignore"]


def save_ground_truth(first_id):
    """Write COCO with category ids from `first_id`, or YOLO if it is None."""
    for name in ("007.jpg", "b.jpg"):
        save_photo(f"truth/{name}", make_scene(100, 50, []))
    if first_id is None:
        write_text("truth/007.txt", "0 .2 .25 .2 .3\n1 .75 .7 .3 .4\n")
        write_text("truth/classes.txt", "car\ntruck\nbus\n")
        return
    annotations = [{"bbox": CAR}, {"bbox": TRUCK, "category_id": first_id + 1}]
    names = dict(enumerate(("car", "truck", "bus"), first_id))
    save_coco("truth/labels.json", {"007.jpg": annotations, "b.jpg": []}, names)


def save_results(first_id, names=(None, None), **keys):
    rows = zip((CAR, TRUCK), names, strict=True)
    results = [
        {"category_id": index, "bbox": box, "score": 0.9, **keys}
        | ({"category_name": name} if name else {})
        for index, (box, name) in enumerate(rows, first_id)
    ]
    write_text("results.json", json.dumps(results))


@pytest.mark.parametrize(
    ("first_truth_id", "first_result_id", "keys"),
    [
        pytest.param(1, 0, {"image_id": 0, "names": ("car", "truck")}, id="sahi"),
        pytest.param(0, 0, {"image_id": "0"}, id="pycocotools"),
        pytest.param(None, 0, {"image_id": 7}, id="yolov5"),
        pytest.param(None, 1, {"image_id": 7, "file_name": "007.jpg"}, id="ultralytics-yolo"),
        pytest.param(0, 1, {"image_id": 7, "file_name": "007.jpg"}, id="ultralytics-coco"),
    ],
)
def test_results_resolve_in_ground_truth(uavcv, first_truth_id, first_result_id, keys):
    save_ground_truth(first_truth_id)
    save_results(first_result_id, **keys)
    assert uavcv("eval results.json --truth truth --json").json["map50"] == pytest.approx(1)


def test_ambiguous_result_ids_need_rename(uavcv):
    save_ground_truth(None)
    save_results(1, image_id=7)
    assert "from 0 or from 1" in uavcv("eval results.json --truth truth", status=1).stderr
    result = uavcv("eval results.json --truth truth --json --rename 1=car --rename 2=truck")
    assert result.json["map50"] == pytest.approx(1)
