"""Label Studio's exports, and the tasks that `convert --to labelstudio` writes for it to import."""

import csv
import json
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support.scenes import make_record, make_scene, save_photo, to_json_lines, write_text

BOX = [20, 10, 60, 30]
SIZE = {"original_width": 100, "original_height": 50}
RECTANGLE = {"x": 20, "y": 20, "width": 40, "height": 40, "rotation": 0}
URL = "/data/upload/1/3f9a1c07-a.jpg"


@pytest.fixture(autouse=True)
def save_image():
    save_photo("d/a.jpg", make_scene(100, 50, []))


def read_results(uavcv, *results):
    task = {"data": {"image": URL}, "annotations": [{"result": [SIZE | r for r in results]}]}
    write_text("d/export.json", json.dumps([task]))
    return uavcv("filter d").objects


@pytest.mark.parametrize("suffix", ["json", "csv", "tsv"])
def test_flat_export_uses_latest_annotation_and_joins_labels(uavcv, suffix):
    common = {"image": URL, "id": 1, "annotator": 1, "lead_time": 2.5}
    shape = RECTANGLE | SIZE
    records = [
        common | {"annotation_id": 9, "box": [shape], "tag": [shape | {"labels": ["car"]}]},
        common | {"annotation_id": 2, "box": [shape | {"x": 0}]},
        common | {"image": "/data/upload/1/b27e55d0-unlabeled.jpg", "id": 2, "annotation_id": None},
    ]
    if suffix == "json":
        write_text("d/export.json", json.dumps(records))
    else:
        with Path(f"d/export.{suffix}").open("w") as file:
            delimiter = {"csv": ",", "tsv": "\t"}[suffix]
            writer = csv.DictWriter(file, sorted(records[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(
                {k: json.dumps(v) if isinstance(v, list) else v for k, v in record.items()}
                for record in records
            )
    for source in ("d", f"d/export.{suffix}"):
        result = uavcv(f"filter {source}")
        assert [(o["image"], o["label"], o["box"]) for o in result.objects] == [
            ("d/a.jpg", "car", BOX)
        ]
        assert result.has_message("unlabeled.jpg")


def test_cloud_storage_export_merges_annotation_files(uavcv):
    task = {"id": 1, "data": {"image": "s3://bucket/flight/a.jpg"}}
    for index, x in ((9, 0), (10, 20)):
        result = SIZE | {"value": RECTANGLE | {"x": x, "rectanglelabels": ["car"]}}
        write_text(f"d/{index}.json", json.dumps({"id": index, "result": [result], "task": task}))
    assert uavcv("filter d").boxes == [BOX]


def encode_brush(values):
    """Encode as @thi.ng/rle-pack does, with a repeated value in each run."""
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    for value, run in groupby(values):
        bits += f"111{len(list(run)) - 1:016b}{value:08b}"
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def test_brush_point_and_attribute_results_are_read(uavcv):
    pixels = np.zeros((50, 100, 4), np.uint8)
    pixels[10:30, 20:60] = (200, 0, 30, 255)
    pixels[15:20, 30:40, 3] = 0
    brush = {"format": "rle", "rle": encode_brush(pixels.ravel().tolist()), "brushlabels": ["roof"]}
    point = {"x": 10, "y": 50, "width": 0.3}
    roof, stem = read_results(
        uavcv,
        {"id": "a", "value": brush},
        {"id": "b", "value": point | {"keypointlabels": ["stem"]}, "score": 0.4},
        {"id": "b", "from_name": "health", "value": point | {"choices": ["dead"]}},
    )
    assert (roof["label"], roof["box"], roof["area_px"]) == ("roof", BOX, 750)
    assert (stem["point"], stem["health"], stem.get("score")) == ([10, 25], "dead", None)


def test_predictions_are_written_for_import_and_are_not_labels_in_an_export(uavcv):
    corners = [[50, 10], [50, 30], [40, 30], [40, 10]]
    records = make_record("d/a.jpg", BOX, "a&b"), make_record("d/a.jpg", BOX, oriented_box=corners)
    uavcv("convert --to labelstudio -o out/", to_json_lines(*records))
    (task,) = json.loads(Path("out/tasks.json").read_text())
    assert task["data"] == {"image": "/data/local-files/?d=images/a.jpg"}
    box, rotated = task["predictions"][0]["result"]
    assert (box["value"], box["score"]) == (RECTANGLE | {"rectanglelabels": ["a&b"]}, 0.9)
    expected = {"x": 50, "y": 20, "width": 20, "height": 20, "rotation": 90}
    assert {key: rotated["value"][key] for key in expected} == pytest.approx(expected)
    control = ElementTree.parse("out/label_config.xml").find("RectangleLabels")
    assert control.get("name") == box["from_name"]
    assert [label.get("value") for label in control] == ["a&b", "tree"]
    write_text("out/tasks.json", json.dumps([task | {"annotations": []}]))
    assert not uavcv("filter out", status=1).objects
