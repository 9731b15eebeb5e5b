"""Safety of the output directory of `convert`."""

import json
from pathlib import Path

import pytest

from tests.commands.test_convert import BOX, FORMATS, save_image
from tests.support.scenes import read_tree, save_coco, save_voc, save_yolo, write_text


def test_output_directory_has_one_dataset_and_keeps_user_files(uavcv):
    save_yolo(Path("d"), {"train": 2, "val": 1})
    save_yolo(Path("other"), {"train": 1})
    uavcv("convert d --to voc -o out/")
    write_text("out/notes.md", "mine")
    uavcv("convert d --to coco --split val -o out/")
    assert set(read_tree("out")) == {
        ".uavcv.json",
        "notes.md",
        "val/0.png",
        "val/_annotations.coco.json",
    }
    before = read_tree("out")
    assert uavcv("convert other --to coco -o out/", status=1).has_message(
        "derived from ../d", "--force"
    )
    assert uavcv("convert out --to voc -o out/", status=2).has_message("input")
    write_text(
        "out/val/_annotations.coco.json", before["val/_annotations.coco.json"].decode() + " "
    )
    for label_format in ("coco", "yolo"):
        assert "--force" in uavcv(f"convert d --to {label_format} -o out/", status=1).stderr
    assert Path("out/val/_annotations.coco.json").read_bytes().endswith(b" ")
    uavcv("convert other --to coco --force -o out/")
    assert set(read_tree("out")) == {
        ".uavcv.json",
        "notes.md",
        "train/0.png",
        "train/_annotations.coco.json",
    }


def test_output_is_not_read_as_input(uavcv):
    save_image("d/a.jpg")
    save_voc("d/a.xml", [BOX])
    for _ in range(2):
        assert uavcv("convert d --to coco --json -o d/coco/").json["pictures"] == 1


@pytest.mark.parametrize("label_format", [*FORMATS, "folders"])
def test_dataset_cannot_write_outside_output_directory(uavcv, label_format):
    save_image("top/x.jpg")
    save_image("top/in/d/.a.jpg")
    write_text("top/secret.txt", "private")
    names = ["../../x.jpg", "../../../../gone.jpg", "C:\\..\\y.jpg", "../../secret.txt", "..", "/"]
    save_coco("top/in/d/labels.json", {name: [{"bbox": [1, 1, 9, 9]}] for name in names}, ["../up"])
    document = json.loads(Path("top/in/d/labels.json").read_text())
    document["images"][0]["split"] = "../../escape"
    write_text("top/in/d/labels.json", json.dumps(document))
    write_text("top/in/out/.uavcv.json", '{"version": 1, "files": {"../../x.jpg": {"of": "../d"}}}')
    before = read_tree(".")
    result = uavcv(f"convert top/in/d --to {label_format} --force -o top/in/out/", status=1)
    after = read_tree(".")
    assert "unexpected" not in result.stderr
    assert {n: v for n, v in after.items() if "/out/" not in n} == {
        n: v for n, v in before.items() if "/out/" not in n
    }
    assert list(after.values()).count(b"private") == 1


def test_invalid_outputs_are_rejected(uavcv):
    save_image("d/a.jpg")
    save_coco("d/labels.json", {"a.jpg": [{"bbox": BOX}, {"bbox": BOX, "category_id": 2}]}, "ab")
    assert uavcv("convert d --to yolo -o out.json", status=2).has_message("out.json", "/")
    assert uavcv("convert d/labels.json -o d/labels.json", status=2).has_message("input")
    assert uavcv("convert d --to folders -o out/", status=1).has_message("a.jpg", "a, b")


def test_input_label_file_is_rejected_as_output(uavcv):
    save_image("d/a.jpg")
    save_coco("d/train.json", {"a.jpg": []})
    save_coco("d/val.json", {})
    for command in ("convert d --split val", "filter d", "stats d", "eval --truth d"):
        assert uavcv(f"{command} -o d/train.json", status=2).has_message("train.json", "input")
    for _ in range(2):
        uavcv("convert d -o d/all.json")
    assert len(uavcv("filter d").metadata_records) == 1


def test_nested_outputs_are_excluded_from_dataset(uavcv):
    save_image("d/a.jpg")
    save_voc("d/a.xml", [BOX])
    uavcv("convert d --to coco -o d/coco/")
    uavcv("tile d --size 32 -o d/tiles/")
    save_voc("d/a.xml", [BOX, [1, 2, 3, 4]])
    assert uavcv("filter d").boxes == [[1, 2, 3, 4], BOX]


def test_different_or_empty_stream_does_not_replace_dataset(uavcv):
    for name in "de":
        save_image(f"{name}/a.jpg")
        save_voc(f"{name}/a.xml", [BOX])
    for _ in range(2):
        uavcv("convert --to voc -o out/", uavcv("filter d").stdout)
    before = read_tree("out")
    for stream in ("", uavcv("filter e").stdout):
        assert uavcv("convert --to voc -o out/", stream, status=1).has_message("--force")
    assert read_tree("out") == before
