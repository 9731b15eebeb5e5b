"""Several datasets as the input of one command."""

import shutil
from pathlib import Path

import yaml

from tests.support.scenes import make_terrain, read_tree, save_coco, save_photo, write_text


def save_yolo_images(root, names, rows_by_image):
    write_text(f"{root}/classes.txt", "\n".join(names))
    for name, rows in rows_by_image.items():
        save_photo(f"{root}/images/{name}.png", make_terrain(100, 50, len(root + name)))
        write_text(f"{root}/labels/{name}.txt", rows)


def test_classes_merge_by_name_and_equal_file_names_get_prefixes(uavcv):
    save_yolo_images("north", ["car", "bus"], {"a": "0 .5 .5 .2 .2", "b": "1 .5 .5 .2 .2"})
    save_photo("far/away/south/a.png", make_terrain(100, 50, 1))
    annotations = [{"bbox": [0, 0, 10, 10]}, {"bbox": [0, 0, 20, 10], "category_id": 2}]
    save_coco("far/away/south/labels.json", {"a.png": annotations}, ("van", "CAR"))
    uavcv("convert north far/away/south --to yolo -o out/")
    files = read_tree("out")
    assert yaml.safe_load(files["data.yaml"])["names"] == {0: "car", 1: "bus", 2: "van"}
    class_ids = {
        path.stem: [row[0] for row in path.read_text().splitlines()]
        for path in Path("out/labels").iterdir()
    }
    assert class_ids == {"north_a": ["0"], "b": ["1"], "south_a": ["2", "0"]}
    assert files["images/south_a.png"] == Path("far/away/south/a.png").read_bytes()
    merged, written = (
        uavcv(f"stats {sources} --json --no-pixels").json
        for sources in ("north far/away/south", "out")
    )
    assert merged["classes"] == written["classes"]


def test_dataset_without_splits_joins_train_without_leaking(uavcv):
    save_yolo_images("old", ["car"], {"train/a": "0 .5 .5 .2 .2", "val/b": "0 .5 .5 .2 .2"})
    save_yolo_images("new", ["car"], {"b": "0 .4 .4 .2 .2", "c": "0 .4 .4 .2 .2"})
    shutil.copy("old/images/val/b.png", "new/images")
    result = uavcv("convert old new -o out/ --json")
    assert result.json["splits"] == {"train": 2, "val": 2}
    assert result.has_message("new", "train")


def test_later_labels_of_one_image_replace_those_of_their_classes(uavcv):
    save_yolo_images("d", ["car", "bus"], {"a": "0 .5 .5 .2 .2\n1 .5 .5 .4 .4"})
    save_coco("corrected.json", {"d/images/a.png": [{"bbox": [0, 0, 10, 10]}]}, ("car",))
    assert uavcv("convert d corrected.json -o merged.json").has_message("replaces", "a.png")
    objects = uavcv("filter merged.json").objects
    assert [(o["label"], o["box"][0]) for o in objects] == [("bus", 30), ("car", 0)]


def test_output_cannot_be_one_of_the_inputs(uavcv):
    save_yolo_images("d", ["car"], {"a": "0 .5 .5 .2 .2"})
    uavcv("convert d -o out/")
    before = read_tree("out")
    assert uavcv("convert d out/data.yaml -o out/", status=2).has_message("contains the input")
    assert read_tree("out") == before
